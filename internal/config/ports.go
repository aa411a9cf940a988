package config

import (
	"fmt"
	"net"
	"strconv"
)

// ForWorker returns the configuration of one of several workers that share c:
// its ports are higher by index. Port 0 stays 0.
func (c Config) ForWorker(index int) (_ Config, err error) {
	c.HTTP, err = shift(c.HTTP, index)
	return c, err
}

func shift(address string, by int) (string, error) {
	host, text, err := net.SplitHostPort(address)
	if err != nil {
		host, text = "", address
	}
	port, _ := strconv.Atoi(text)
	if port == 0 {
		return address, nil
	} else if port+by >= 1<<16 {
		return "", fmt.Errorf("the address %s leaves no room for %d consecutive ports", address, by+1)
	}
	return net.JoinHostPort(host, strconv.Itoa(port+by)), nil
}

package config

import (
	"fmt"
	"net"
	"path/filepath"
	"strconv"
)

// ForWorker returns the configuration of one of several workers that share c:
// its ports are higher by index, but for port 0, and its state is in a folder of its name.
func (c Config) ForWorker(index int) (_ Config, err error) {
	for _, address := range []*string{&c.HTTP, &c.Listen, &c.Advertise} {
		if *address, err = shift(*address, index); err != nil {
			return c, err
		}
	}
	if c.State != "" {
		c.State = filepath.Join(c.State, c.Name)
	}
	return c, nil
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

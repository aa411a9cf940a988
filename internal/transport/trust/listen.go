package trust

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/lobby"
)

// Advertised returns the address at which others reach a listener. The given one
// may be empty, or lack its port.
func Advertised(listener net.Listener, given string) (string, error) {
	host, port, _ := net.SplitHostPort(listener.Addr().String())
	if givenHost, givenPort, err := net.SplitHostPort(given); err == nil {
		host, port = givenHost, givenPort
	} else if given != "" {
		host = strings.Trim(given, "[]")
	} else if net.ParseIP(host).IsUnspecified() {
		host, err = os.Hostname()
		if err != nil {
			return "", err
		}
	}
	address := net.JoinHostPort(host, port)
	if !Dialable(address) {
		return "", fmt.Errorf("%q is not an address that another host can dial", given)
	}
	return address, nil
}

// Dialable reports whether an address is one host and a port.
func Dialable(address string) bool {
	host, port, _ := net.SplitHostPort(address)
	number, err := strconv.ParseUint(port, 10, 16)
	return err == nil && number > 0 && host != "" && !net.ParseIP(host).IsUnspecified() &&
		!strings.ContainsAny(host, ",;/ ")
}

// maxUnadmitted bounds the connections of a port that have yet to be admitted.
const maxUnadmitted = 2048

// Serve accepts connections until ctx ends. Each is closed when serve returns, or when ctx ends.
// Until serve calls admitted, it may also be closed to make room, and admitted then reports false.
func Serve(ctx context.Context, listener net.Listener, running *sync.WaitGroup,
	serve func(_ context.Context, _ net.Conn, admitted func() bool)) {
	unadmitted := lobby.Lobby{Limit: maxUnadmitted}
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // as when no file descriptor is left
			time.Sleep(100 * time.Millisecond)
			continue
		}
		leave := unadmitted.Enter(func(error) { _ = conn.Close() })
		running.Go(func() {
			defer leave()
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			defer func() { _ = conn.Close() }()
			serve(ctx, conn, leave)
		})
	}
}

// InterfaceOf names the network interface that has any of the addresses, if one has.
func InterfaceOf(addresses ...net.IP) string {
	interfaces, _ := net.Interfaces()
	for _, one := range interfaces {
		own, _ := one.Addrs()
		for _, address := range own {
			if prefix, ok := address.(*net.IPNet); ok && slices.ContainsFunc(addresses, prefix.IP.Equal) {
				return one.Name
			}
		}
	}
	return ""
}

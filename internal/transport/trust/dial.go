package trust

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"time"
)

const (
	// lookupTimeout outlasts a resolver whose first two servers are silent.
	lookupTimeout = 15 * time.Second
	// stagger is the head start that each of a host's addresses has over the next.
	stagger = 250 * time.Millisecond
)

// Dial resolves a name afresh, and returns the first connection to any of its addresses whose
// handshake succeeds. One that accepts is not enough: another host may answer there.
func Dial(ctx context.Context, address string, config *tls.Config) (*tls.Conn, error) {
	addresses, err := resolve(ctx, address)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type attempt struct {
		conn *tls.Conn
		err  error
	}
	attempts := make(chan attempt)
	for i, address := range addresses {
		go func() {
			conn, err := dialAfter(ctx, time.Duration(i)*stagger, address, config)
			attempts <- attempt{conn, err}
		}()
	}
	var winner *tls.Conn
	var failures []error
	for range addresses {
		switch a := <-attempts; {
		case a.err != nil:
			failures = append(failures, a.err)
		case winner == nil:
			winner = a.conn
			cancel()
		default:
			_ = a.conn.NetConn().Close()
		}
	}
	if winner == nil {
		return nil, errors.Join(failures...)
	}
	return winner, nil
}

func resolve(ctx context.Context, address string) ([]string, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	hosts, err := net.DefaultResolver.LookupHost(ctx, host)
	if err != nil {
		return nil, err
	}
	if len(hosts) == 0 {
		return nil, fmt.Errorf("%s has no address", host)
	}
	for i := range hosts {
		hosts[i] = net.JoinHostPort(hosts[i], port)
	}
	return hosts, nil
}

func dialAfter(ctx context.Context, delay time.Duration, address string, config *tls.Config) (*tls.Conn, error) {
	select {
	case <-time.After(delay):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	ctx, cancel := context.WithTimeout(ctx, HandshakeTimeout)
	defer cancel()
	conn, err := (&tls.Dialer{Config: config}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return conn.(*tls.Conn), nil
}

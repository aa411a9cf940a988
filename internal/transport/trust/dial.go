package trust

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/internal/wait"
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
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	lookup, endLookup := context.WithTimeout(ctx, lookupTimeout)
	defer endLookup()
	hosts, err := net.DefaultResolver.LookupHost(lookup, host)
	if err != nil {
		return nil, err
	}
	if len(hosts) == 0 {
		return nil, fmt.Errorf("%s has no address", host)
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var attempts sync.WaitGroup
	var winner atomic.Pointer[tls.Conn]
	failures := make([]error, len(hosts))
	for i, host := range hosts {
		attempts.Go(func() {
			conn, err := dialAfter(ctx, time.Duration(i)*stagger, net.JoinHostPort(host, port), config)
			switch {
			case err != nil:
				failures[i] = err
			case winner.CompareAndSwap(nil, conn):
				cancel()
			default:
				_ = conn.NetConn().Close()
			}
		})
	}
	attempts.Wait()
	if conn := winner.Load(); conn != nil {
		return conn, nil
	}
	return nil, errors.Join(failures...)
}

func dialAfter(ctx context.Context, delay time.Duration, address string, config *tls.Config) (*tls.Conn, error) {
	if !wait.Sleep(ctx, delay) {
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

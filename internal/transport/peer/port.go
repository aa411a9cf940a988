package peer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/pebbe/zmq4"

	"github.com/tensorferry/tensorferry/internal/members"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Pool is what a Mesh needs to link with other hosts.
type Pool struct {
	Identity                 *trust.Identity
	Key                      []byte
	CurvePublic, CurveSecret string

	Address string // at which others reach it
	Members func() map[string]*members.Worker
	Beat    func() members.Beat
	Silence time.Duration
	Plain   bool // allow unencrypted bulk data

	// Fabric, unless it is nil, carries the bulk data of peers that have one too.
	Fabric        bulk.Fabric
	FabricDevices string

	// Agent, unless it is nil, serves the connections of those who have CoordinatorKey.
	Agent          func(context.Context, net.Conn)
	CoordinatorKey []byte
}

func (p *Pool) isCoordinator(key []byte) bool {
	return p.Agent != nil && bytes.Equal(key, p.CoordinatorKey)
}

func (p *Pool) find(is func(*members.Worker) bool) *members.Worker {
	for _, w := range p.Members() {
		if is(w) {
			return w
		}
	}
	return nil
}

func (p *Pool) withKey(key []byte) *members.Worker {
	return p.find(func(w *members.Worker) bool { return bytes.Equal(w.Key, key) })
}

// JoinPool serves other hosts on one port, and owns the listener. The first byte
// of a connection tells TLS from ZeroMQ, which is passed on to a CURVE socket.
func (m *Mesh) JoinPool(pool *Pool, listener net.Listener, poller *sock.Poller) (err error) {
	inner := m.dir.PoolSocket(m.name)
	router, err := m.bind("ipc://"+inner, poolDomain, func(s *zmq4.Socket) error {
		return errors.Join(s.SetCurveServer(1), s.SetCurveSecretkey(pool.CurveSecret))
	})
	if err != nil {
		return fmt.Errorf("ZeroMQ CURVE at %s: %w", inner, err)
	}
	m.receiving.Go(func() { m.receive(poller, router, true) })
	m.pool.Store(pool)

	protocols := []string{linkProtocol, dataProtocol, members.AgentProtocol}
	if pool.Plain {
		protocols = append(protocols, plainProtocol)
	}
	if pool.Fabric != nil {
		protocols = append(protocols, ucxProtocol)
	}
	known := func(key []byte) bool { return pool.withKey(key) != nil || pool.isCoordinator(key) }
	config := pool.Identity.Config(known, protocols...)
	m.running.Go(func() {
		trust.Serve(m.closing, listener, &m.running, func(_ context.Context, conn net.Conn, admitted func() bool) {
			m.routeConnection(pool, conn, config, inner, admitted)
		})
	})
	return nil
}

func (m *Mesh) routeConnection(pool *Pool, conn net.Conn, config *tls.Config, inner string, admitted func() bool) {
	const zeroMQ = 0xFF
	conn, first, err := peek(conn)
	if err != nil {
		return
	} else if first == zeroMQ {
		m.forward(conn, inner, admitted)
		return
	}
	under := &bulk.Batched{Conn: conn}
	secure := tls.Server(under, config)
	if secure.Handshake() != nil {
		return
	}
	state := secure.ConnectionState()
	switch member := pool.withKey(trust.KeyOf(state)); {
	case state.NegotiatedProtocol == members.AgentProtocol:
		if pool.isCoordinator(trust.KeyOf(state)) && admitted() {
			pool.Agent(m.closing, secure)
		}
	case member == nil || !admitted():
	case state.NegotiatedProtocol == linkProtocol:
		m.acceptRemote(pool, secure, member)
	case state.NegotiatedProtocol != "":
		m.serveData(pool, secure, under, member)
	}
}

// peeked is a connection whose first byte has been read.
type peeked struct {
	net.Conn
	whole io.Reader
}

func (p peeked) Read(into []byte) (int, error) { return p.whole.Read(into) }

// peek sets the deadline of a handshake and waits for the first byte, which the result reads again.
func peek(conn net.Conn) (net.Conn, byte, error) {
	_ = conn.SetDeadline(time.Now().Add(trust.HandshakeTimeout))
	first := make([]byte, 1)
	_, err := conn.Read(first)
	return peeked{conn, io.MultiReader(bytes.NewReader(first), conn)}, first[0], err
}

// dialAnywhere prefers the runtime directory, where memory can be shared. A
// worker there counts only if it is the pool's member of that name, or there is none.
func (m *Mesh) dialAnywhere(worker string, began time.Time) error {
	if err := sock.CheckSpareFiles(); err != nil {
		return err
	}
	pool := m.pool.Load()
	if pool == nil {
		return m.dial(worker, nil)
	}
	member := cmp.Or(pool.Members()[worker], &members.Worker{Name: worker})
	err := m.dial(worker, member.Key)
	switch {
	case !errors.Is(err, wire.Unreachable):
		return err
	case member.Connected() || member.State == members.Lost: // perhaps only to its coordinator
		return m.dialRemote(pool, member)
	case time.Since(began) < newsTimeout:
		return errBusy
	}
	return wire.Errorf(wire.Unreachable, "%v, nor in the pool", err)
}

// newsTimeout is how long the news that a worker has joined may take.
const newsTimeout = time.Second

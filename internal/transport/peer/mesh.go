// Package peer links workers.
//
// On one host, a link has three parts. Frames travel over ZeroMQ, from a DEALER for each
// peer to the peer's one ROUTER, numbered and kept until acknowledged. A Unix
// socket carries the greeting and the segments' files, and its EOF reports the
// peer's death. And each side gives the other a pipe, which that side shares
// with its consumers: only its EOF proves that nobody reads what was lent.
//
// Between hosts, ZeroMQ uses CURVE, and a TLS connection with heartbeats takes the
// place of the socket and the pipe. Bytes are pulled over further ones.
//
// The ROUTER belongs to the worker's poller. A DEALER is used, under a lock, by
// whichever goroutine has frames for it: handing them to another goroutine would
// add a thread's wake-up to every pass. Sending never blocks.
package peer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pebbe/zmq4"

	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// linger is how long Close waits for peers to acknowledge the last frames.
const linger = 250 * time.Millisecond

// maxSockets bounds the links, each of which has one. ZeroMQ's own default is 1,023.
const maxSockets = 1 << 14

// Worker is what a mesh makes its links for.
type Worker interface {
	// Awaits reports whether a link that was asked for is still wanted.
	Awaits(worker string) bool
	Unreachable(worker string, why error)
	// Up takes a link, and owns the pipe that came with its greeting.
	// One to another host has a puller in place of that.
	Up(hello *wire.PeerHello, out wire.Outbox, pipe *os.File, puller *bulk.Puller) Receiver
}

// Receiver is the worker's end of one link. Down and then Released are its last calls.
type Receiver interface {
	// Handle owns the frames' files. An error ends the link.
	Handle(frames []wire.Received) error
	// OpenShipment returns the bytes of a shipment to another host, which stay until done is called.
	OpenShipment(id uint64) (runs [][]byte, done func(), ok bool)
	Down(cause error)
	// Released says that neither the peer nor any of its consumers reads this worker's arena any more.
	Released()
}

// Mesh is a worker's links to its peers.
type Mesh struct {
	name       string
	generation uint64
	dir        *rundir.Dir
	worker     Worker
	log        *slog.Logger
	zmq        *zmq4.Context

	closing   context.Context
	close     context.CancelFunc
	running   sync.WaitGroup
	receiving sync.WaitGroup // those that own a socket of the context
	pool      atomic.Pointer[Pool]

	dialingRouter sync.Mutex

	mu     sync.Mutex
	byName map[string]*link
	byID   map[uint64]*link
}

// Listen binds the worker's endpoint. The caller must have claimed its name.
func Listen(name string, generation uint64, dir *rundir.Dir, w Worker, poller *sock.Poller,
	log *slog.Logger) (*Mesh, error) {
	m := &Mesh{
		name: name, generation: generation, dir: dir, worker: w, log: log,
		byName: make(map[string]*link),
		byID:   make(map[uint64]*link),
	}
	var err error
	m.zmq, err = zmq4.NewContext()
	if err != nil {
		return nil, fmt.Errorf("start ZeroMQ: %w", err)
	}
	if err := errors.Join(m.zmq.SetMaxSockets(maxSockets), m.startAuthenticator()); err != nil {
		_ = m.zmq.Term()
		return nil, fmt.Errorf("start ZeroMQ: %w", err)
	}
	router, err := m.bind(dir.Endpoint(name), hostDomain, func(*zmq4.Socket) error { return nil })
	if err != nil {
		_ = m.zmq.Term()
		return nil, fmt.Errorf("bind %s: %w", dir.Endpoint(name), err)
	}
	m.closing, m.close = context.WithCancel(context.Background())
	m.receiving.Go(func() { m.receive(poller, router, false) })
	return m, nil
}

func (m *Mesh) socket(kind zmq4.Type) (*zmq4.Socket, error) {
	socket, err := m.zmq.NewSocket(kind)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(socket.SetLinger(0), socket.SetMaxmsgsize(wire.MaxFrame+2*messageSize)); err != nil {
		_ = socket.Close()
		return nil, err
	}
	return socket, nil
}

func (m *Mesh) bind(endpoint, domain string, prepare func(*zmq4.Socket) error) (*zmq4.Socket, error) {
	router, err := m.socket(zmq4.ROUTER)
	if err != nil {
		return nil, err
	}
	err = errors.Join(router.SetRouterMandatory(1), router.SetZapDomain(domain), prepare(router))
	if err == nil {
		err = router.Bind(endpoint)
	}
	if err != nil {
		_ = router.Close()
		return nil, err
	}
	return router, nil
}

// receive lends the ROUTER to the poller until the mesh closes.
func (m *Mesh) receive(poller *sock.Poller, router *zmq4.Socket, secure bool) {
	defer func() { _ = router.Close() }()
	var codec wire.Codec
	// The descriptor tells only of news, so each time the socket is emptied.
	drain := func() {
		for {
			var parts [][]byte
			var about map[string]string
			var err error
			if secure {
				parts, about, err = router.RecvMessageBytesWithMetadata(zmq4.DONTWAIT, "User-Id")
			} else {
				parts, err = router.RecvMessageBytes(zmq4.DONTWAIT)
			}
			if err != nil {
				return
			} else if len(parts) == 2 {
				m.route(&codec, parts[1], secure, about["User-Id"])
			}
		}
	}
	drain()
	fd, err := router.GetFd()
	if err == nil {
		err = poller.Watch(fd, m.closing.Done(), drain)
	}
	if err != nil {
		m.log.Error("cannot receive from peers", "cause", err)
	}
}

// route drops whatever does not name a live link, or if it came from another host, one of its sender's.
func (m *Mesh) route(codec *wire.Codec, message []byte, secure bool, sender string) {
	frame, _, _ := codec.Decode(message)
	if envelope, ok := frame.(*wire.Envelope); ok {
		if l := m.linkByID(envelope.Link); l != nil && (!secure || l.worker == sender) {
			l.receive(message)
		}
	}
}

// Close ends every link. Calls of Accept return; wait for them separately.
func (m *Mesh) Close() error {
	deadline := time.Now().Add(linger)
	for slices.ContainsFunc(m.links(), (*link).unsettled) && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
	m.mu.Lock()
	m.close()
	m.mu.Unlock()
	m.running.Wait()
	err := m.zmq.Term()
	m.receiving.Wait()
	return err
}

func (m *Mesh) linkByID(id uint64) *link {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.byID[id]
}

func (m *Mesh) links() []*link {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.byName))
}

// Drop ends the link to a worker, if there is one.
func (m *Mesh) Drop(worker, cause string) { m.dropIf(worker, cause, func(*link) bool { return true }) }

func (m *Mesh) dropIf(worker, cause string, wanted func(*link) bool) {
	m.mu.Lock()
	l := m.byName[worker]
	m.mu.Unlock()
	if l == nil {
		return
	}
	l.inMu.Lock()
	defer l.inMu.Unlock()
	if l.hangUp != nil && wanted(l) {
		l.failLocked(errors.New(cause))
	}
}

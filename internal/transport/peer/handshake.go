package peer

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Two workers have one link at a time. A greeting is refused as busy while an
// older link has yet to end, or when both dial at once: then the dial of the
// worker whose name sorts first wins. A refused worker tries again.
const (
	busyRetry   = 2 * time.Millisecond
	busyTimeout = 5 * time.Second
)

var errBusy = wire.Errorf(wire.Busy, "another link between the two workers is being made or has yet to end")

// Connect starts dialling a worker, for as long as the core awaits it.
func (m *Mesh) Connect(worker string) {
	if !m.enter() {
		return
	}
	go func() {
		defer m.running.Done()
		began := time.Now()
		// Each pause is about an eighth of the wait so far.
		pauses := backoff.ExponentialBackOff{InitialInterval: busyRetry, Multiplier: 1.125, MaxInterval: busyTimeout}
		for m.closing.Err() == nil && m.worker.Awaits(worker) {
			err := m.dialAnywhere(worker, began)
			if err == nil {
				return
			}
			if !errors.Is(err, wire.Busy) && !errors.Is(err, wire.Unavailable) || time.Since(began) > busyTimeout {
				m.worker.Unreachable(worker, wire.Errorf(wire.Unreachable, "%v", err))
				return
			}
			time.Sleep(pauses.NextBackOff())
		}
	}()
}

// enter counts the caller as running, unless the mesh is closing.
func (m *Mesh) enter() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closing.Err() != nil {
		return false
	}
	m.running.Add(1)
	return true
}

// dial makes a link and serves it. It returns nil when the link has ended. The
// worker must have the key, unless that is nil.
func (m *Mesh) dial(worker string, key []byte) error {
	l := m.register(worker, rand.Uint64()|1, false)
	if l == nil {
		return errBusy
	}
	defer m.unregister(l)
	ours, given, err := os.Pipe()
	if err != nil {
		return err
	}
	conn, hello, files, err := rundir.Greet[*wire.PeerHello](m.closing, m.dir, worker, m.hello(l), given)
	_ = given.Close()
	if err != nil {
		_ = ours.Close()
		return err
	}
	err = m.check(hello, files)
	switch {
	case err != nil:
	case hello.Name != worker || hello.Link != l.id:
		err = wire.Errorf(wire.Invalid, "the socket of worker %q was answered by %q", worker, hello.Name)
	case key != nil && !bytes.Equal(hello.Key, key):
		err = wire.Errorf(wire.Unreachable, "the worker %q in %s is not the pool's", worker, m.dir.Path())
	case !m.confirm(l):
		err = errBusy
	}
	if err != nil {
		conn.Close()
		sock.CloseFiles(append(files, ours))
		return err
	}
	l.run(conn, hello, files[0], ours)
	return nil
}

// Accept serves the link that a greeting opens, until it ends, and owns files. If it
// returns an error, the caller must close the files, and refuse the connection with it.
func (m *Mesh) Accept(conn *sock.Conn, hello *wire.PeerHello, files []*os.File) error {
	if err := cmp.Or(m.check(hello, files), sock.CheckSpareFiles()); err != nil {
		return err
	}
	if !m.enter() {
		return wire.Errorf(wire.Closed, "worker %q is stopping", m.name)
	}
	defer m.running.Done()
	l := m.register(hello.Name, hello.Link, true)
	if l == nil {
		return errBusy
	}
	defer m.unregister(l)
	ours, given, err := os.Pipe()
	if err != nil {
		return err
	}
	conn.Queue(m.hello(l), given)
	conn.Flush()
	_ = given.Close()
	l.run(conn, hello, files[0], ours)
	return nil
}

func (m *Mesh) hello(l *link) *wire.PeerHello {
	hello := &wire.PeerHello{
		Name: m.name, Generation: m.generation, Link: l.id, Brief: true,
		Software: wire.ThisBuild.Software, Version: wire.ThisBuild.Version, MinVersion: wire.ThisBuild.MinVersion,
	}
	if pool := m.pool.Load(); pool != nil {
		hello.Key = pool.Key
	}
	return hello
}

func (m *Mesh) checkBuild(hello *wire.PeerHello) error {
	return wire.CheckBuild(fmt.Sprintf("worker %q", m.name), fmt.Sprintf("worker %.64q", hello.Name), hello.Build())
}

func (m *Mesh) check(hello *wire.PeerHello, files []*os.File) error {
	if err := m.checkBuild(hello); err != nil {
		return err
	}
	if len(files) != 1 || hello.Link == 0 || hello.Name == m.name {
		return wire.Errorf(wire.Invalid, "a peer's greeting needs a pipe, a link id and a name of its own")
	}
	return wire.CheckWorkerName(hello.Name)
}

// register makes the link to a worker, or returns nil if another is in its way.
func (m *Mesh) register(worker string, id uint64, accepted bool) *link {
	m.mu.Lock()
	defer m.mu.Unlock()
	if other := m.byName[worker]; m.byID[id] != nil || other != nil && (other.linked || !accepted || m.name < worker) {
		return nil
	}
	l := &link{mesh: m, worker: worker, id: id, linked: accepted, down: make(chan struct{})}
	m.byName[worker], m.byID[id] = l, l
	return l
}

// confirm marks a dialled link as made, unless an accepted one took its place.
func (m *Mesh) confirm(l *link) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	l.linked = m.byName[l.worker] == l
	return l.linked
}

func (m *Mesh) unregister(l *link) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.byID, l.id)
	if m.byName[l.worker] == l {
		delete(m.byName, l.worker)
	}
}

package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// greetingTimeout is how long a new connection may say nothing.
	greetingTimeout = 10 * time.Second
	// flushTimeout is how long a worker that stops waits for a client to take
	// its last answers.
	flushTimeout = 250 * time.Millisecond
)

// serve takes a connection from the lobby, which leave takes it out of.
func (w *Worker) serve(conn *sock.Conn, leave func() bool) {
	stop := context.AfterFunc(w.closing, func() { hangUp(conn, flushTimeout) })
	defer stop()
	timer := time.AfterFunc(greetingTimeout, func() {
		if leave() {
			refuse(conn, wire.Errorf(wire.Expired, "no greeting came within the limit of %v", greetingTimeout))
		}
	})
	frame, files, err := conn.Read()
	timer.Stop()
	if !leave() {
		// The timer or the lobby is closing the connection. A session would take that for the client's EOF.
		sock.CloseFiles(files)
		conn.Close()
		return
	}
	if _, isPeer := frame.(*wire.PeerHello); !isPeer {
		sock.CloseFiles(files)
	}
	switch hello := frame.(type) {
	case nil:
	case *wire.PeerHello:
		err = w.admit("")
		if err == nil {
			stop() // the mesh ends its links, after their last frames
			err = w.mesh.Accept(conn, hello, files)
		}
		if err != nil {
			sock.CloseFiles(files)
		}
	case *wire.Hello:
		err = w.serveClient(conn, hello)
	case *wire.Control:
		err = w.serveControl(conn, hello)
	case *wire.Subscribe:
		if stop() {
			w.subscribers.Go(func() { w.serveSubscriber(conn, hello) })
			return
		}
	default:
		err = wire.Errorf(wire.Invalid, "a connection must open with a greeting, not a %s frame", wire.Name(frame))
	}
	if err != nil {
		conn.Post(&wire.Bye{Error: wire.AsError(err)})
	}
	conn.Close()
}

// serveClient serves a client until its EOF. It returns an error only to refuse
// the greeting.
func (w *Worker) serveClient(conn *sock.Conn, hello *wire.Hello) error {
	err := errors.Join(wire.CheckVersion("the client", hello.Version), wire.CheckName("client", hello.Name))
	if err != nil {
		return err
	}
	if err := w.admit(hello.Worker); err != nil {
		return err
	}
	if err := w.addClient(); err != nil {
		return err
	}
	defer w.removeClient()
	if err := conn.Detach(); err != nil {
		return err
	}
	welcome := &wire.Welcome{
		Version: wire.Version, Name: w.name, Generation: w.generation, DeviceUUID: w.uuid, Brief: true,
	}
	if !hello.Rings {
		conn.Post(welcome)
	} else if err := conn.OfferRings(welcome); err != nil {
		return err
	}
	name := fmt.Sprintf("client %s (pid %d)", hello.Name, hello.PID)
	session := w.core.Open(name, conn, false)
	if hello.Brief {
		session.Brief = true
		conn.BeBrief()
	}
	imports := &importer{w: w, conn: conn, session: session, open: make(map[uint64]*imported)}
	defer imports.close()
	emitter := w.events.Emitter(name)
	defer emitter.Close()
	frames := &relay{w: w, conn: conn, session: session, imports: imports, emitter: emitter}
	if err := frames.run(); err != io.EOF && w.closing.Err() == nil {
		// It may still be reading and writing the arena, until it closes.
		w.log.Warn("dropped a client", "client", name, "cause", err)
		w.core.Dismiss(session, err)
		conn.CloseWrite()
		conn.Discard()
	}
	// When the worker itself closed the socket, that proves nothing of the client.
	if w.closing.Err() == nil {
		w.core.EOF(session)
	}
	return nil
}

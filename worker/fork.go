package worker

import (
	"context"
	"net"
	"os"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// fork holds a client's deliveries for its forked child too, until the child
// releases them on the socket that came with the frame, or closes that.
func (w *Worker) fork(parent *core.Session, f *wire.Fork, files []*os.File) error {
	conn, err := childsSocket(files)
	if err != nil {
		return err
	}
	child := w.core.Fork(parent, f)
	w.running.Go(func() {
		defer conn.Close()
		defer context.AfterFunc(w.closing, conn.Close)()
		w.serveChild(conn, child)
	})
	return nil
}

func childsSocket(files []*os.File) (*sock.Conn, error) {
	if len(files) == 1 {
		conn, err := net.FileConn(files[0])
		if unix, ok := conn.(*net.UnixConn); ok {
			return sock.New(unix)
		}
		if err == nil {
			_ = conn.Close()
		}
	}
	return nil, wire.Errorf(wire.Invalid, "a Fork frame must come with one Unix socket")
}

func (w *Worker) serveChild(conn *sock.Conn, child *core.Session) {
	var err error
	for err == nil {
		var frame wire.Frame
		var files []*os.File
		frame, files, err = conn.Read()
		switch f := frame.(type) {
		case *wire.Release:
			err = w.core.Handle(child, f)
		case *wire.Fork:
			err = w.fork(child, f, files)
		}
		sock.CloseFiles(files)
	}
	conn.Discard() // whatever went wrong, the child reads its views until it closes
	if w.closing.Err() == nil {
		w.core.EOF(child)
	}
}

package client

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unicode"

	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Dialer holds the options for connecting. The zero value is ready.
type Dialer struct {
	// Dir is the runtime directory. By default it is $TENSORFERRY_DIR, else
	// $XDG_RUNTIME_DIR/tensorferry, else a folder in the temporary directory.
	Dir string
	// Name is how status and errors name this client. By default it is the
	// program's name.
	Name string
	// Wait is how long to wait for a worker that is not running, is not available or
	// does not answer. If it is zero, only the context bounds the wait for an answer.
	Wait time.Duration
	// Log is told, once, why a send or a reservation has waited for 10 s. By
	// default it is slog's default logger.
	Log *slog.Logger
	// Program is the tensorferry program, with which the default worker is started.
	// By default it is $TENSORFERRY_BIN, or else the one on the PATH.
	Program string
}

// Dial is [Dialer.Dial] with the default options.
func Dial(ctx context.Context, worker string) (*Client, error) {
	return Dialer{}.Dial(ctx, worker)
}

// Dial connects to the named worker. The context bounds only this call.
//
// An empty name means $TENSORFERRY_WORKER. If that is not set either, Dial connects
// to the user's default worker, and starts it if need be, however short Wait is.
func (d Dialer) Dial(ctx context.Context, worker string) (*Client, error) {
	if d.Name == "" {
		d.Name = programName()
	} else if err := wire.CheckName("client", d.Name); err != nil {
		return nil, err
	}
	worker = cmp.Or(worker, os.Getenv("TENSORFERRY_WORKER"))
	connect := d.connect
	if worker == "" {
		worker = wire.DefaultWorker
		connect = d.connectOrStart
	}
	conn, err := connect(ctx, worker)
	if err != nil {
		return nil, err
	}
	c := &Client{
		dialer:  d,
		worker:  worker,
		home:    &link{conn: conn, refs: 1},
		sender:  sender.NewSender(worker, conn.Post),
		inboxes: make(map[uint64]*inbox),
		calls:   make(map[uint64]chan answer),
		sources: map[uint64]*source{0: newSource(&wire.Source{}, nil)},
	}
	c.pump = sock.NewPump(conn, c.handle)
	c.sender.Await = c.pump.Await
	c.sender.Log = d.Log
	go c.read()
	return c, nil
}

func (d *Dialer) connect(ctx context.Context, worker string) (*sock.Conn, error) {
	hello := &wire.Hello{
		Version: wire.Version, Name: d.Name, PID: os.Getpid(), Worker: worker, Rings: true, Brief: true,
	}
	conn, welcome, err := greet[*wire.Welcome](ctx, d, worker, hello)
	if err != nil {
		return nil, err
	}
	if err := wire.CheckVersion("worker "+worker, welcome.Version); err != nil {
		conn.Close()
		return nil, err
	}
	if welcome.Brief {
		conn.BeBrief()
	}
	return conn, nil
}

// greet opens a connection with the frame f. It pins d.Dir, so that later dials look in the same
// place whatever becomes of the environment.
func greet[A wire.Frame](ctx context.Context, d *Dialer, worker string, f wire.Frame) (_ *sock.Conn, none A, _ error) {
	dir, err := rundir.Open(d.Dir)
	if err != nil {
		return nil, none, err
	}
	defer dir.Close()
	d.Dir = dir.Path()
	deadline := time.Now().Add(d.Wait)
	bounded, cancel := withGrace(ctx, d.Wait)
	defer cancel()
	for {
		conn, answer, files, err := rundir.Greet[A](bounded, dir, worker, f, nil)
		if len(files) > 0 {
			err = acceptRings(conn, files)
		}
		if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
			return nil, none, wire.Errorf(wire.Unavailable, "worker %q has not answered within %v", worker, d.Wait)
		}
		mayCome := errors.Is(err, wire.Unreachable) || errors.Is(err, wire.Unavailable)
		if !mayCome || !time.Now().Before(deadline) {
			return conn, answer, err
		}
		if !wait.Sleep(ctx, 10*time.Millisecond) {
			return nil, none, because(ctx, err)
		}
	}
}

// acceptRings takes the files that came with a worker's Welcome. If it fails, it closes conn.
func acceptRings(conn *sock.Conn, files []*os.File) error {
	defer sock.CloseFiles(files)
	err := conn.AcceptRings(files[0])
	if err != nil {
		conn.Close()
	}
	return err
}

// withGrace ends a context when a timeout, and the worker's time to answer, have passed. A timeout of zero is none.
func withGrace(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout <= 0 {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, time.Now().Add(timeout).Add(sender.Grace))
}

func programName() string {
	name := strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return '?'
		}
		return r
	}, filepath.Base(os.Args[0]))
	return strings.ToValidUTF8(name[:min(len(name), wire.MaxName)], "")
}

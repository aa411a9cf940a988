package rundir

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Dial connects to the named worker. If none listens, the error is
// wire.Unreachable.
func (d *Dir) Dial(ctx context.Context, worker string) (*sock.Conn, error) {
	if err := wire.CheckWorkerName(worker); err != nil {
		return nil, err
	}
	for {
		conn, err := net.Dial("unix", d.address(worker+socketSuffix))
		switch {
		case err == nil:
			return sock.New(conn.(*net.UnixConn))
		case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ECONNREFUSED):
			return nil, wire.Errorf(wire.Unreachable, "no worker %q is running in %s%s",
				worker, d.path, d.others(worker))
		case errors.Is(err, unix.EAGAIN): // its backlog is full
			if ctx.Err() != nil {
				return nil, fmt.Errorf("worker %q does not answer: %w", worker, ctx.Err())
			}
			time.Sleep(time.Millisecond)
		default:
			return nil, fmt.Errorf("connect to worker %q: %w", worker, err)
		}
	}
}

func (d *Dir) others(worker string) string {
	names := slices.DeleteFunc(d.Workers(), func(name string) bool { return name == worker })
	if len(names) == 0 {
		return ""
	}
	return " (it has " + strings.Join(names[:min(len(names), 16)], ", ") + ")"
}

// Greet connects to the named worker, sends hello with its file, if any, and
// returns the answer, which must be an A. It turns a Bye into an error.
func Greet[A wire.Frame](
	ctx context.Context, d *Dir, worker string, hello wire.Frame, file *os.File,
) (conn *sock.Conn, answer A, files []*os.File, err error) {
	conn, err = d.Dial(ctx, worker)
	if err != nil {
		return nil, answer, nil, err
	}
	conn.Queue(hello, file)
	conn.Flush()
	stop := context.AfterFunc(ctx, conn.Close)
	frame, files, err := conn.Read()
	answer, ok := frame.(A)
	bye, refused := frame.(*wire.Bye)
	switch {
	case !stop():
		err = fmt.Errorf("worker %q does not answer: %w", worker, ctx.Err())
	case err != nil:
		err = wire.Errorf(wire.Unreachable, "worker %q went away before it answered: %v", worker, err)
	case refused:
		err = fmt.Errorf("worker %q refused the connection: %w", worker, bye.Error)
	case !ok:
		err = wire.Errorf(wire.Invalid, "worker %q answered a greeting with a %s frame", worker, wire.Name(frame))
	default:
		return conn, answer, files, nil
	}
	conn.Close()
	sock.CloseFiles(files)
	return nil, answer, nil, err
}

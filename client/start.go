package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// startTimeout bounds the attempts to start a worker and reach it.
const startTimeout = 30 * time.Second

// connectOrStart connects to the default worker. That may exit as idle at any
// moment before it has welcomed this client, so one start may not be enough.
func (d *Dialer) connectOrStart(ctx context.Context, worker string) (*sock.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	once := *d
	once.Wait = 0
	for {
		conn, err := once.connect(ctx, worker)
		d.Dir = once.Dir
		if !errors.Is(err, wire.Unreachable) && !errors.Is(err, wire.Unavailable) {
			return conn, err
		}
		if err := d.start(ctx); err != nil {
			return nil, err
		}
	}
}

// start runs `tensorferry start`, which settles races, and returns once the default worker serves.
func (d *Dialer) start(ctx context.Context) error {
	program := cmp.Or(d.Program, os.Getenv("TENSORFERRY_BIN"), "tensorferry")
	cmd := exec.CommandContext(ctx, program, "start", "--timeout", "0")
	cmd.Env = append(os.Environ(), "TENSORFERRY_DIR="+d.Dir)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // a program that handles Ctrl-C still wants its worker
	_, err := cmd.Output()
	exit, ran := errors.AsType[*exec.ExitError](err)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("the default worker has not started, and its log is in %s: %w", d.Dir, ctx.Err())
	case ran:
		said := strings.TrimPrefix(strings.TrimSpace(string(exit.Stderr)), "tensorferry: ")
		return wire.Errorf(wire.Unavailable, "%s", cmp.Or(said, program+" start: "+exit.Error()))
	}
	return wire.Errorf(wire.Unreachable, "the default worker is not running in %s, and cannot be started: %v; "+
		"put the tensorferry program on the PATH, or set TENSORFERRY_BIN", d.Dir, err)
}

// Package launch starts the worker processes of one host, and keeps them running.
package launch

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/proc/notify"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Fleet is some workers. One that fails is started again; one that is drained
// is not. If one fails before it has ever been ready, all are stopped.
type Fleet struct {
	services    []*proc.Service
	ready, done chan struct{}
	err         error
}

// TokenVariable is how a worker gets its pool's token.
const TokenVariable = "TENSORFERRY_JOIN"

// Environ returns the environment for a child, which must not speak to systemd for us, nor inherit a token.
func Environ(dir *rundir.Dir) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, notify.Variable+"=") || strings.HasPrefix(entry, TokenVariable+"=")
	})
	return append(env, "TENSORFERRY_DIR="+dir.Path())
}

// Start runs this program as each of the workers, with args. The directory must
// stay open until Done.
func Start(dir *rundir.Dir, workers []Worker, args []string, log *slog.Logger) (*Fleet, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	f := &Fleet{ready: make(chan struct{}), done: make(chan struct{})}
	events := make(chan proc.Event)
	for _, w := range workers {
		spec := proc.Spec{
			Path: program, Args: slices.Concat([]string{"worker", "--name=" + w.Name, "--until-eof"}, args, w.Args),
			Env: append(Environ(dir), w.Env...), Stdout: os.Stderr, Stderr: os.Stderr,
		}
		f.services = append(f.services, proc.Run(w.Name, spec, func(ctx context.Context, pid int) bool {
			status, err := admin.Status(ctx, dir, w.Name)
			return err == nil && status.PID == pid && status.State == wire.StateAvailable
		}, events))
	}
	go f.watch(events, log)
	return f, nil
}

func (f *Fleet) watch(events <-chan proc.Event, log *slog.Logger) {
	defer close(f.done)
	ready, proven, announced := make(map[string]bool), make(map[string]bool), false
	for running := len(f.services); running > 0; {
		e := <-events
		delete(ready, e.Name)
		switch e.Kind {
		case proc.Ready:
			if proven[e.Name] {
				log.Info("a worker is ready again", "worker", e.Name, "pid", e.PID)
			}
			ready[e.Name], proven[e.Name] = true, true
			if len(ready) == len(f.services) && !announced {
				announced = true
				close(f.ready)
			}
		case proc.Died:
			log.Warn("a worker died, and will be restarted", "worker", e.Name, "exit", e.Exit.String(), "after", e.Delay.String())
		case proc.Ended:
			running--
			if e.Exit.Status == 0 || e.Stopped {
				break
			}
			cause := cmp.Or(e.Err, fmt.Errorf("%v", e.Exit))
			if proven[e.Name] {
				f.err = cmp.Or(f.err, fmt.Errorf("worker %q did not end cleanly: %w", e.Name, cause))
			} else {
				f.err = cmp.Or(f.err, fmt.Errorf("worker %q did not start: %w", e.Name, cause))
				f.Stop(syscall.SIGINT)
			}
		}
	}
}

// Ready is closed the first time that all the workers are ready.
func (f *Fleet) Ready() <-chan struct{} { return f.ready }

// Done is closed when all the workers have ended for good.
func (f *Fleet) Done() <-chan struct{} { return f.done }

// Wait waits for Done, and returns the first failure.
func (f *Fleet) Wait() error {
	<-f.done
	return f.err
}

// Stop sends the workers a signal, and restarts none from now on.
func (f *Fleet) Stop(signal syscall.Signal) {
	for _, s := range f.services {
		s.Stop(signal)
	}
}

// Reload has the workers read their configuration again.
func (f *Fleet) Reload() {
	for _, s := range f.services {
		s.Hangup()
	}
}

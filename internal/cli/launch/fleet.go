// Package launch is what `up` and `graph run` do: it starts worker processes on this host, and keeps them running.
package launch

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// worker is a worker process to start.
type worker struct {
	name      string
	args, env []string // beyond those that all get
}

// fleet is some workers. One that fails is started again; one that is drained
// is not. If one fails before it has ever been ready, all are stopped.
type fleet struct {
	services []*proc.Service
	ready    chan struct{} // closed the first time that all the workers are ready
	done     chan struct{} // closed when all have ended for good
	err      error
}

// startFleet runs this program as each of the workers, with args. The directory must
// stay open until wait returns.
func startFleet(dir *rundir.Dir, workers []worker, args []string, log *slog.Logger) (*fleet, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	f := &fleet{ready: make(chan struct{}), done: make(chan struct{})}
	events := make(chan proc.Event)
	for _, w := range workers {
		spec := proc.Spec{
			Args: slices.Concat([]string{"worker", "--name=" + w.name, "--until-eof"}, args, w.args),
			Path: program, Env: append(proc.Environ(dir.Path()), w.env...), Stdout: os.Stderr, Stderr: os.Stderr,
		}
		f.services = append(f.services, proc.Run(w.name, spec, func(ctx context.Context, pid int) bool {
			status, err := admin.Status(ctx, dir, w.name)
			return err == nil && status.PID == pid && status.State == wire.StateAvailable
		}, events))
	}
	go f.watch(events, log)
	return f, nil
}

func (f *fleet) watch(events <-chan proc.Event, log *slog.Logger) {
	defer close(f.done)
	ready, proven := make(map[string]bool), make(map[string]bool)
	announce := sync.OnceFunc(func() { close(f.ready) })
	for running := len(f.services); running > 0; {
		e := <-events
		delete(ready, e.Name)
		switch e.Kind {
		case proc.Ready:
			if proven[e.Name] {
				log.Info("a worker is ready again", "worker", e.Name, "pid", e.PID)
			}
			ready[e.Name], proven[e.Name] = true, true
			if len(ready) == len(f.services) {
				announce()
			}
		case proc.Died:
			log.Warn("a worker died, and will be restarted", "worker", e.Name, "exit", e.Exit.String(), "after",
				e.Delay.String())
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
				f.stop(syscall.SIGINT)
			}
		}
	}
}

// wait returns the first failure, once all the workers have ended.
func (f *fleet) wait() error {
	<-f.done
	return f.err
}

// stop sends the workers a signal, and restarts none from now on.
func (f *fleet) stop(signal syscall.Signal) {
	for _, s := range f.services {
		s.Stop(signal)
	}
}

// Package survey asks the workers of a runtime directory about themselves.
//
// Invariants:
//   - All are asked at once, and no worker's silence or error spoils another's
//     answer.
//   - A worker has at most one question open, so watching a stopped one for
//     hours leaves one connection in its backlog.
package survey

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// The states of a worker that gave no status.
const (
	StateUnresponsive = "unresponsive" // its process lives
	StateDead         = "dead"         // only its files are left
)

// Timeout is how long a healthy worker on a busy machine may take to answer.
const Timeout = 2 * time.Second

// StartGrace is how long a command waits for a worker that is not there yet, as
// when a script has only just started it in the background.
const StartGrace = 2 * time.Second

// Grace returns StartGrace, or half of the time that ctx has left if that is less.
func Grace(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(StartGrace, time.Until(deadline)/2)
	}
	return StartGrace
}

// Worker is a worker's status, or else what is known without one.
type Worker struct {
	Name  string `json:"name"`
	PID   int    `json:"pid,omitempty"`
	State string `json:"state"`
	Error string `json:"error,omitempty"` // why Status is nil
	*wire.Status

	At time.Time `json:"-"` // when the answer came
}

// Serving reports whether the worker has a device, an arena and counters to show.
func (w Worker) Serving() bool {
	return w.Status != nil && (w.State == wire.StateAvailable || w.State == wire.StateDraining) &&
		w.Arena.LimitBytes > 0
}

// Trouble says why a worker is not serving.
func (w Worker) Trouble() string {
	switch {
	case w.Status == nil:
		return w.Error
	case w.Fault != "":
		return w.Fault
	case len(w.Missing) > 0:
		return "waiting for " + strings.Join(w.Missing, ", ")
	}
	return ""
}

// StateSpan returns the worker's state in its colour.
func (w Worker) StateSpan() termtext.Span {
	switch w.State {
	case wire.StateAvailable:
		return termtext.Green.Of(w.State)
	case wire.StateBooting, wire.StateDraining:
		return termtext.Yellow.Of(w.State)
	}
	return termtext.Red.Of(w.State)
}

// DeviceName names the device of a worker that is serving, briefly.
func (w Worker) DeviceName() string {
	if w.Device.Kind == "cpu" {
		return w.Device.Kind
	}
	return strings.TrimPrefix(w.Device.Name, "NVIDIA ")
}

// All asks every worker once, and returns them by name. Whoever has not answered
// after Timeout is unresponsive.
func All(ctx context.Context, dir *rundir.Dir) []Worker {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return NewWatcher(dir).Poll(ctx)
}

// One asks one worker. For as long as StartGrace, it waits for one that is not there
// or has only just begun to boot.
func One(ctx context.Context, dir *rundir.Dir, name string) (*wire.Status, error) {
	const pause = 10 * time.Millisecond
	grace := Grace(ctx)
	for start := time.Now(); ; time.Sleep(pause) {
		status, err := admin.Status(ctx, dir, name)
		justBegun := err == nil && status.State == wire.StateBooting && status.UptimeSeconds < grace.Seconds()
		early := justBegun || errors.Is(err, wire.Unreachable)
		if !early || time.Since(start) >= grace || ctx.Err() != nil {
			return status, err
		}
	}
}

// InPool returns a worker that serves and is in a pool, or "". It prefers one
// whose pool has the named member.
func InPool(ctx context.Context, dir *rundir.Dir, member string) (name string) {
	for _, w := range All(ctx, dir) {
		if !w.Serving() || w.Pool == nil {
			continue
		}
		if slices.Contains(w.Pool.Members, member) {
			return w.Name
		}
		name = cmp.Or(name, w.Name)
	}
	return name
}

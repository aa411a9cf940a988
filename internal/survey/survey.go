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
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/admin"
	"github.com/tensorferry/tensorferry/internal/termtext"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/internal/wire/rundir"
)

// The states of a worker that gave no status.
const (
	StateUnresponsive = "unresponsive" // its process lives
	StateDead         = "dead"         // only its files are left
)

// Patience is how long a healthy worker on a busy machine may take to answer.
const Patience = 2 * time.Second

// Worker is a worker's status, or else what is known without one.
type Worker struct {
	Name  string `json:"name"`
	PID   int    `json:"pid,omitempty"`
	State string `json:"state"`
	Error string `json:"error,omitempty"` // why Status is nil
	*wire.Status

	At time.Time `json:"-"` // when the answer came
}

// Answered returns the Worker for a status.
func Answered(s *wire.Status, at time.Time) Worker {
	return Worker{Name: s.Name, PID: s.PID, State: s.State, Status: s, At: at}
}

// Serving reports whether the worker has a device, an arena and counters to show.
func (w Worker) Serving() bool {
	return w.Status != nil && (w.State == wire.StateAvailable || w.State == wire.StateDraining) && w.Arena.LimitBytes > 0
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
// after patience, unless that is zero, is unresponsive.
func All(ctx context.Context, dir *rundir.Dir, patience time.Duration) []Worker {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return NewWatcher(dir).Poll(ctx, patience)
}

// One asks one worker. For as long as grace, it waits for one that is not there
// or has only just begun to boot.
func One(ctx context.Context, dir *rundir.Dir, name string, grace time.Duration) (*wire.Status, error) {
	const pause = 10 * time.Millisecond
	if deadline, ok := ctx.Deadline(); ok {
		grace = min(grace, time.Until(deadline)/2)
	}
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
	for _, w := range All(ctx, dir, Patience) {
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

// Watcher asks again and again. It is for one goroutine.
type Watcher struct {
	dir  *rundir.Dir
	open map[string]*question
}

type question struct {
	asked, answered time.Time
	done            chan struct{}
	status          *wire.Status
	err             error
}

// NewWatcher returns a Watcher of a directory, which must stay open.
func NewWatcher(dir *rundir.Dir) *Watcher { return &Watcher{dir: dir} }

// Poll is All, but does not wait again for a worker that has been silent since
// an earlier call. Questions stay open until ctx ends.
func (w *Watcher) Poll(ctx context.Context, patience time.Duration) []Worker {
	names, questions := w.dir.Workers(), make(map[string]*question)
	var fresh []*question
	for _, name := range names {
		q := w.open[name]
		if q == nil || q.isDone() {
			q = w.ask(ctx, name)
			fresh = append(fresh, q)
		}
		questions[name] = q
	}
	w.open = questions

	waiting := ctx
	if patience > 0 {
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	}
	for _, q := range fresh {
		select {
		case <-q.done:
		case <-waiting.Done():
		}
	}
	workers := make([]Worker, len(names))
	for i, name := range names {
		workers[i] = w.describe(name, questions[name])
	}
	return workers
}

func (w *Watcher) ask(ctx context.Context, name string) *question {
	q := &question{asked: time.Now(), done: make(chan struct{})}
	go func() {
		defer close(q.done)
		q.status, q.err = admin.Status(ctx, w.dir, name)
		q.answered = time.Now()
	}()
	return q
}

func (q *question) isDone() bool {
	select {
	case <-q.done:
		return true
	default:
		return false
	}
}

func (w *Watcher) describe(name string, q *question) Worker {
	done := q.isDone()
	if done && q.err == nil {
		return Answered(q.status, q.answered)
	}
	pid, held := w.dir.Holder(name)
	worker := Worker{Name: name, PID: pid, State: StateUnresponsive}
	switch {
	case !done:
		worker.Error = fmt.Sprintf("pid %d has not answered for %s", pid, termtext.Age(time.Since(q.asked).Seconds()))
	case held:
		worker.Error = q.err.Error()
	default:
		worker.State, worker.Error = StateDead, "it ended without removing its socket"
	}
	return worker
}

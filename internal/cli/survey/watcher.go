package survey

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// Watcher asks again and again. It is for one goroutine.
type Watcher struct {
	dir  *rundir.Dir
	open map[string]*question
}

type question struct {
	asked  time.Time
	done   chan struct{}
	answer atomic.Pointer[Worker] // after a failure, it has only Error
}

// NewWatcher returns a Watcher of a directory, which must stay open.
func NewWatcher(dir *rundir.Dir) *Watcher { return &Watcher{dir: dir} }

// Poll is All, but does not wait again for a worker that has been silent since
// an earlier call. Questions stay open until ctx ends.
func (w *Watcher) Poll(ctx context.Context) []Worker {
	names, questions := w.dir.Workers(), make(map[string]*question)
	var fresh []*question
	for _, name := range names {
		q := w.open[name]
		if q == nil || q.answer.Load() != nil {
			q = w.ask(ctx, name)
			fresh = append(fresh, q)
		}
		questions[name] = q
	}
	w.open = questions

	waiting, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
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
		s, err := admin.Status(ctx, w.dir, name)
		if err != nil {
			q.answer.Store(&Worker{Error: err.Error()})
			return
		}
		q.answer.Store(&Worker{Name: s.Name, PID: s.PID, State: s.State, Status: s, At: time.Now()})
	}()
	return q
}

func (w *Watcher) describe(name string, q *question) Worker {
	answer := q.answer.Load()
	if answer != nil && answer.Status != nil {
		return *answer
	}
	pid, held := w.dir.Holder(name)
	worker := Worker{Name: name, PID: pid, State: StateUnresponsive}
	switch {
	case answer == nil:
		worker.Error = fmt.Sprintf("pid %d has not answered for %s", pid, termtext.Age(time.Since(q.asked).Seconds()))
	case held:
		worker.Error = answer.Error
	default:
		worker.State, worker.Error = StateDead, "it ended without removing its socket"
	}
	return worker
}

package survey

import (
	"context"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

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
func (w *Watcher) Poll(ctx context.Context) []Worker {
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
		return Worker{Name: q.status.Name, PID: q.status.PID, State: q.status.State, Status: q.status, At: q.answered}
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

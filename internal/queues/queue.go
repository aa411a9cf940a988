package queues

import (
	"maps"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxSlots bounds the puts that are under way at one queue.
const maxSlots = 1 << 16

var (
	errClosed = wire.Errorf(wire.Closed, "no process has the queue any more")
	errFull   = wire.Errorf(wire.Full, "the queue is full")
)

// queue counts what is in one channel.
type queue struct {
	name     string
	capacity int
	joinable bool
	closed   bool

	items     int                      // that wait for a consumer
	slots     map[string]*core.Session // room for the puts that are under way
	producers fifo.List[*waiter]

	unfinished int
	taken      map[*core.Session]int // the unfinished tasks that each consumer has
	joiners    fifo.List[*waiter]
}

// waiter is a call that waits for room, or for the tasks to be done.
type waiter struct {
	core.Wait
	node fifo.Node[*waiter]
	slot string
}

func newQueue(name string, request *wire.OpenQueue) *queue {
	return &queue{
		name: name, capacity: request.Capacity, joinable: request.Joinable,
		slots: make(map[string]*core.Session), taken: make(map[*core.Session]int),
	}
}

func (q *queue) hasRoom() bool { return q.capacity == 0 || q.items+len(q.slots) < q.capacity }

func (q *queue) reserve(s *core.Session, id uint64, slot string) {
	if err := wire.CheckName("slot", slot); err != nil {
		s.Reply(id, err)
		return
	}
	q.wait(&q.producers, s, id, slot, errFull)
}

func (q *queue) join(s *core.Session, id uint64) {
	q.wait(&q.joiners, s, id, "", wire.Errorf(wire.Cancelled, "the queue has unfinished tasks"))
}

func (q *queue) wait(line *fifo.List[*waiter], s *core.Session, id uint64, slot string, why wire.Error) {
	w := &waiter{slot: slot}
	if s.BeginWait(&w.Wait, id, slot) {
		line.Push(&w.node, w)
		w.OnCancel = func() wire.Error { return why }
		w.OnEnd = w.node.Remove
		q.answerWaiters()
	}
}

func (q *queue) answerWaiters() {
	for q.producers.Len() > 0 && q.hasRoom() && len(q.slots) < maxSlots {
		w := q.producers.Front().Value
		if !w.From.Leaving { // its slots may have been freed already
			q.slots[w.slot] = w.From.Session
		}
		w.End()
		w.From.Reply(w.ID, w.From.CheckOpen())
	}
	for q.joiners.Len() > 0 && q.unfinished == 0 {
		w := q.joiners.Front().Value
		w.End()
		w.From.Reply(w.ID, nil)
	}
}

func (q *queue) giveBack(slot string) {
	delete(q.slots, slot)
	q.answerWaiters()
}

// add counts a pass in. It takes its slot, or else any room that there is.
func (q *queue) add(slot string, sender core.EntryOwner) (core.EntryOwner, error) {
	if q.slots[slot] == nil && !q.hasRoom() {
		return nil, errFull
	}
	q.items++
	if q.joinable {
		q.unfinished++
	}
	q.giveBack(slot)
	return &item{sender: sender, queue: q}, nil
}

// taskDone ends one of the caller's tasks. If it has none, another consumer has handed it one.
func (q *queue) taskDone(by *core.Session) error {
	if q.unfinished == 0 {
		return wire.Errorf(wire.Invalid, "task_done() called too many times")
	}
	for other := range q.taken {
		if q.taken[by] > 0 {
			break
		}
		by = other
	}
	q.taken[by]--
	if q.taken[by] <= 0 {
		delete(q.taken, by)
	}
	q.finishTasks(1)
	return nil
}

func (q *queue) finishTasks(n int) {
	q.unfinished = max(q.unfinished-n, 0)
	q.answerWaiters()
}

// forget frees the slots of a client that has left. If it has died, nobody would
// ever finish its tasks, so they count as done. It returns how many those are.
func (q *queue) forget(s *core.Session, died bool) (tasks int) {
	maps.DeleteFunc(q.slots, func(_ string, holder *core.Session) bool { return holder == s })
	if died {
		tasks = q.taken[s]
	}
	delete(q.taken, s)
	q.finishTasks(tasks)
	return tasks
}

func (q *queue) close() {
	q.closed = true
	for _, line := range []*fifo.List[*waiter]{&q.producers, &q.joiners} {
		for w := range line.All() {
			w.Fail(errClosed)
		}
	}
}

// item follows a pass through the channel, and passes the news on to its sender.
type item struct {
	sender   core.EntryOwner
	queue    *queue
	consumer *core.Session // nil while it waits
}

func (it *item) Delivered(to *core.Endpoint) {
	it.consumer = to.Session
	it.queue.items--
	it.queue.answerWaiters()
	it.sender.Delivered(to)
}

func (it *item) Returned(by *core.Endpoint, abandoned bool) wire.Error {
	it.consumer = nil
	it.queue.items++
	if it.queue.closed {
		return errClosed
	}
	return it.sender.Returned(by, abandoned)
}

func (it *item) Finished(e *core.Entry, failure wire.Error) {
	q := it.queue
	switch {
	case it.consumer == nil:
		q.items--
		q.finishTasks(1)
	case failure.Code != "" && failure.Code != wire.Rejected: // its sender withdrew it, and it came back
		q.finishTasks(1)
	case q.joinable:
		q.taken[it.consumer]++
	}
	it.sender.Finished(e, failure)
}

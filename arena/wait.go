package arena

import (
	"math"
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
)

// A review that wastes more than maxWaste steps, each a waiter passed over or
// an item placed in vain, is followed by a pause of a few times its own length.
// So a free does not pay each time for many waiters, or for a huge one.
const (
	maxWaste     = 2048
	pausePerStep = 200 * time.Nanosecond
)

// enter settles a request at once, or else returns the waiter it has queued.
func (a *Arena) enter(r *request, mayWait bool) (*waiter, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	tooLarge := r.span > a.limits.capacity
	switch {
	case a.closed:
		return nil, ErrClosed
	case r.span == math.MaxInt64, tooLarge && !a.canSpill(r):
		return nil, a.errTooLarge(r.span)
	case a.overtake(r):
		return nil, nil
	}
	w := &waiter{request: *r, footprint: r.footprint(), result: make(chan error, 1)}
	if !mayWait && !a.canSpill(r) {
		if _, ok := a.planFor(w, a.limits.reach(a.memory)); !ok || a.fairness.blocked() {
			return nil, a.errFull(r.span)
		}
	}
	a.queue.push(w)
	if !mayWait || tooLarge {
		a.queue.markOverdue(w)
	}
	a.review()
	return w, nil
}

// stopWaiting ends w's wait for frees.
func (a *Arena) stopWaiting(w *waiter) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if w.link.Listed() {
		a.queue.markOverdue(w)
		a.review()
	}
}

// withdraw takes w out of the queue, or frees what it has just been given.
func (a *Arena) withdraw(w *waiter) {
	a.mu.Lock()
	if w.link.Listed() {
		a.answer(w, ErrFull)
		a.review()
	}
	a.mu.Unlock()
	if <-w.result == nil {
		a.Free(w.out)
	}
}

// The methods below need a.mu.

// overtake places a request in memory ahead of any waiters, if it may.
func (a *Arena) overtake(r *request) bool {
	if r.span == 0 {
		clear(r.out)
		return true
	}
	if a.queue.Len() > 0 {
		if a.fairness.blocked() || r.span > a.memory.freeBytes() {
			return false
		}
		a.fairness.overtaking(a.memory)
	}
	return a.memory.place(r)
}

func (a *Arena) answer(w *waiter, err error) {
	if a.queue.isOldest(w) {
		a.fairness.reset()
	}
	if w.overdue {
		a.queue.overdue--
	}
	w.link.Remove()
	w.result <- err
}

// review must follow every change that might help a waiter.
func (a *Arena) review() {
	switch {
	case a.queue.Len() == 0:
	case a.pause.armed:
		a.stale = true
	default:
		a.serve()
	}
}

// serve does what can be done for each waiter, oldest first.
func (a *Arena) serve() {
	reach := a.limits.reach(a.memory)
	least := footprint{total: math.MaxInt64, widest: math.MaxInt64}
	waste := 0
	for w := range a.queue.All() {
		if !a.queue.isOldest(w) && !a.othersMayAdvance(reach) {
			least = a.queue.least // the old bound still covers the waiters that were not visited
			break
		}
		w.undone = 0
		if a.advance(w, reach) {
			reach = a.limits.reach(a.memory)
		}
		if w.link.Listed() {
			least = lesser(least, w.footprint)
			waste += 1 + w.undone
		}
	}
	a.queue.least = least
	a.stale = false
	if waste > maxWaste {
		a.pause.set(time.Duration(waste) * pausePerStep)
	}
}

// othersMayAdvance reports whether any waiter but the oldest might advance.
func (a *Arena) othersMayAdvance(reach reach) bool {
	if a.job != nil {
		return !a.fairness.blocked() && a.queue.least.within(reach.now)
	}
	return a.queue.overdue > 0 || !a.fairness.blocked() && a.queue.least.within(reach.grown)
}

// advance answers w or starts a job for it, and reports whether it did either.
func (a *Arena) advance(w *waiter, reach reach) bool {
	oldest := a.queue.isOldest(w)
	if w.footprint.within(reach.now) && (oldest && a.memory.place(&w.request) || !oldest && a.overtake(&w.request)) {
		a.answer(w, nil)
		return true
	}
	if a.job != nil {
		return false // the rest depends on the job's outcome, and a review follows it
	}
	if oldest || !a.fairness.blocked() {
		if p, ok := a.planFor(w, reach); ok {
			for _, id := range p.retire {
				a.retire(id)
			}
			a.start(&job{waiter: w, sizes: p.add})
			return true
		}
	}
	if w.overdue {
		a.spillOrFail(w)
		return true
	}
	if oldest && !a.fairness.blocked() && a.fairness.starved(w, a.limits) {
		a.fairness.block()
	}
	return false
}

// planFor plans the growth for a waiter that does not fit.
func (a *Arena) planFor(w *waiter, reach reach) (plan, bool) {
	if w.growErr != nil || !reach.canGrow || !w.footprint.within(reach.grown) {
		return plan{}, false
	}
	return a.limits.plan(a.memory, &w.request)
}

func (a *Arena) spillOrFail(w *waiter) {
	switch {
	case !a.canSpill(&w.request):
		a.answer(w, a.errFull(w.span))
	case a.spill.place(&w.request):
		a.answer(w, nil)
	default:
		a.start(&job{waiter: w, spill: true})
	}
}

// A waiter is a request that did not fit at once. While it is queued, its items
// and extents belong to whoever holds the arena's lock.
type waiter struct {
	request
	footprint footprint
	result    chan error // receives one value, as the waiter leaves the queue
	link      fifo.Node[*waiter]
	overdue   bool  // it waits for no more frees: it must grow, spill or fail
	growErr   error // why growth failed for it; it does not try again
}

// A queue lists the waiters, oldest first.
type queue struct {
	fifo.List[*waiter]
	overdue int       // how many waiters are overdue
	least   footprint // no waiter is smaller in either measure
}

func (q *queue) isOldest(w *waiter) bool { return q.Front() == &w.link }

func (q *queue) push(w *waiter) {
	if q.Len() == 0 {
		q.least = w.footprint
	}
	q.least = lesser(q.least, w.footprint)
	q.Push(&w.link, w)
}

func (q *queue) markOverdue(w *waiter) {
	if !w.overdue {
		w.overdue = true
		q.overdue++
	}
}

func lesser(a, b footprint) footprint {
	return footprint{total: min(a.total, b.total), widest: min(a.widest, b.widest)}
}

package arena

import (
	"math"
	"time"
)

// A review that wastes more than maxWaste steps, each a waiter passed over or
// an item placed in vain, is followed by a rest of a few times its own length.
// So neither a crowd of waiters nor a huge one is paid for at every free.
const (
	maxWaste    = 2048
	restPerStep = 200 * time.Nanosecond
)

// enter settles a request at once, or else returns the waiter it has queued.
func (a *Arena) enter(r *request, patient bool) (*waiter, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	tooLarge := r.span > a.limits.capacity
	switch {
	case a.closed:
		return nil, ErrClosed
	case r.span == math.MaxInt64, tooLarge && !a.canSpill():
		return nil, a.errTooLarge(r.span)
	case a.overtake(r):
		return nil, nil
	}
	w := &waiter{request: *r, bulk: r.bulk(), result: make(chan error, 1)}
	if !patient && !a.canSpill() {
		if _, ok := a.planFor(w, a.limits.reach(a.memory)); !ok || a.door.shut() {
			return nil, a.errFull(r.span)
		}
	}
	a.queue.push(w)
	if !patient || tooLarge {
		a.queue.markOverdue(w)
	}
	a.review()
	return w, nil
}

// hurry ends w's wait for frees.
func (a *Arena) hurry(w *waiter) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if w.queued {
		a.queue.markOverdue(w)
		a.review()
	}
}

// withdraw takes w out of the queue, or frees what it has just been given.
func (a *Arena) withdraw(w *waiter) {
	a.mu.Lock()
	if w.queued {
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
	if a.queue.head != nil {
		if a.door.shut() || r.span > a.memory.freeBytes() {
			return false
		}
		a.door.overtaking(a.memory)
	}
	return a.memory.place(r)
}

func (a *Arena) answer(w *waiter, err error) {
	if w == a.queue.head {
		a.door.reset()
	}
	a.queue.remove(w)
	w.result <- err
}

// review must follow every change that might help a waiter.
func (a *Arena) review() {
	switch {
	case a.queue.head == nil:
	case a.rest.armed:
		a.stale = true
	default:
		a.serve()
	}
}

func (a *Arena) endRest() {
	if a.stale {
		a.review()
	}
}

func (a *Arena) losePatience() {
	a.door.giveUp()
	a.review()
}

// serve does what can be done for each waiter, oldest first.
func (a *Arena) serve() {
	reach := a.limits.reach(a.memory)
	least := bulk{total: math.MaxInt64, widest: math.MaxInt64}
	waste := 0
	w := a.queue.head
	for w != nil && (w == a.queue.head || a.hopeBehindHead(reach)) {
		next := w.next
		w.undone = 0
		if a.advance(w, reach) {
			reach = a.limits.reach(a.memory)
		}
		if w.queued {
			least = lesser(least, w.bulk)
			waste += 1 + w.undone
		}
		w = next
	}
	if w == nil {
		a.queue.least = least
	}
	a.stale = false
	if waste > maxWaste {
		a.rest.set(time.Duration(waste) * restPerStep)
	}
}

// hopeBehindHead reports whether any waiter but the oldest might advance.
func (a *Arena) hopeBehindHead(reach reach) bool {
	if a.job != nil {
		return !a.door.shut() && a.queue.least.within(reach.now)
	}
	return a.queue.overdue > 0 || !a.door.shut() && a.queue.least.within(reach.grown)
}

// advance answers w or starts a job for it, and reports whether it did either.
func (a *Arena) advance(w *waiter, reach reach) bool {
	oldest := w == a.queue.head
	if w.bulk.within(reach.now) {
		if oldest && a.memory.place(&w.request) || !oldest && a.overtake(&w.request) {
			a.answer(w, nil)
			return true
		}
	}
	if a.job != nil {
		return false // the rest depends on the job's outcome, and a review follows it
	}
	if oldest || !a.door.shut() {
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
	if oldest && !a.door.shut() && a.door.wronged(w, a.limits) {
		a.door.close()
	}
	return false
}

// planFor plans the growth for a waiter that does not fit.
func (a *Arena) planFor(w *waiter, reach reach) (plan, bool) {
	if w.growErr != nil || !reach.canGrow || !w.bulk.within(reach.grown) {
		return plan{}, false
	}
	return a.limits.plan(a.memory, &w.request)
}

func (a *Arena) spillOrFail(w *waiter) {
	switch {
	case !a.canSpill():
		a.answer(w, a.errFull(w.span))
	case a.spill.place(&w.request):
		a.answer(w, nil)
	default:
		a.start(&job{waiter: w, spill: true})
	}
}

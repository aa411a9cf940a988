package arena

// A waiter is a request that did not fit at once. While it is queued, its items
// and extents belong to whoever holds the arena's lock.
type waiter struct {
	request
	bulk       bulk
	result     chan error // receives one value, as the waiter leaves the queue
	prev, next *waiter
	queued     bool
	overdue    bool  // it waits for no more frees: it must grow, spill or fail
	growErr    error // why growth failed for it; it does not try again
}

// A queue lists the waiters, oldest first.
type queue struct {
	head, tail *waiter
	length     int
	overdue    int  // how many waiters are
	least      bulk // no waiter is smaller in either measure
}

func (q *queue) push(w *waiter) {
	if q.tail == nil {
		q.head, q.least = w, w.bulk
	} else {
		q.tail.next, q.least = w, lesser(q.least, w.bulk)
	}
	w.prev, w.queued, q.tail = q.tail, true, w
	q.length++
}

func (q *queue) remove(w *waiter) {
	if w.prev == nil {
		q.head = w.next
	} else {
		w.prev.next = w.next
	}
	if w.next == nil {
		q.tail = w.prev
	} else {
		w.next.prev = w.prev
	}
	if w.overdue {
		q.overdue--
	}
	w.prev, w.next, w.queued = nil, nil, false
	q.length--
}

func (q *queue) markOverdue(w *waiter) {
	if !w.overdue {
		w.overdue = true
		q.overdue++
	}
}

func lesser(a, b bulk) bulk {
	return bulk{total: min(a.total, b.total), widest: min(a.widest, b.widest)}
}

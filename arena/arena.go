package arena

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/units"
)

var (
	// ErrFull means that a request could be met only by waiting for a free.
	ErrFull = errors.New("arena: full")
	// ErrTooLarge means that a request would not fit even the empty arena.
	ErrTooLarge = errors.New("arena: request too large")
	// ErrClosed means that the arena has been closed.
	ErrClosed = errors.New("arena: closed")
)

// An Arena is a growing set of shared segments and the record of what is free
// in them. It is safe for concurrent use.
type Arena struct {
	config Config
	limits limits

	wake     chan struct{} // tells the manager to look for work
	stopped  chan struct{} // closed when the manager has closed every segment
	closeErr error         // set before stopped is closed
	lastID   uint32        // the manager's own

	mu       sync.Mutex // guards everything below
	closed   bool
	memory   space
	spill    space
	segments map[uint32]*Segment // for each region of memory and spill
	queue    queue
	fairness fairness
	pause    alarm // set while reviews are put off
	stale    bool  // a review has been put off
	idle     alarm // set while an empty segment awaits retirement
	job      *job  // what the manager creates, now or next
	retired  []*Segment
	refill   bool // idleness has taken the last memory segment

	noGrowthUntil time.Time // after a failure, the arena grows only for a waiter
}

// Stats is a snapshot of an arena. Sizes are in bytes.
type Stats struct {
	Limit       int64 // the configured capacity
	Capacity    int64 // of the memory segments that exist now
	Used        int64 // reserved in memory segments, padding included
	LargestFree int64 // the largest item that fits in memory without growth
	Spilled     int64 // reserved in spill files
	Segments    int   // memory segments
	Waiters     int   // requests that wait for growth, a free or a spill file
}

// New creates an arena with its first segment, for which it calls OnAdd. The
// caller must Close it.
func New(config Config) (*Arena, error) {
	config, err := config.resolve()
	if err != nil {
		return nil, err
	}
	a := &Arena{
		config:   config,
		limits:   limits{capacity: config.Capacity, standard: config.SegmentSize, first: config.FirstSegment},
		wake:     make(chan struct{}, 1),
		stopped:  make(chan struct{}),
		segments: make(map[uint32]*Segment),
	}
	first, err := a.create(config.FirstSegment, false)
	if err != nil {
		return nil, fmt.Errorf("arena: create the first segment: %w", err)
	}
	a.pause.init(&a.mu, func() {
		if a.stale {
			a.review()
		}
	})
	a.idle.init(&a.mu, a.retireIdle)
	a.fairness.timeout.init(&a.mu, func() {
		a.fairness.expire()
		a.review()
	})
	a.attach(first)
	go a.manage()
	return a, nil
}

// TryReserve reserves space for all the items in the memory segments that
// exist, and writes their extents to out[:len(items)]. If they do not fit, or
// it is a waiter's turn, it reserves nothing and returns false. It never waits,
// and allocates only when the record of holes outgrows its storage.
func (a *Arena) TryReserve(items []Item, out []Extent) bool {
	r := newRequest(items, out)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed || !a.overtake(&r) {
		return false
	}
	a.lookAhead(r.span)
	return true
}

// Reserve is like TryReserve, but if the items do not fit it grows the arena,
// or else waits for frees, or after SpillAfter spills. When growth fails it
// spills at once, or returns the cause. A request beyond the capacity spills at
// once, or fails with [ErrTooLarge].
//
// The wait ends with ctx's error or [ErrClosed]. After any error nothing is
// reserved, and the contents of out mean nothing.
func (a *Arena) Reserve(ctx context.Context, items []Item, out []Extent) error {
	return a.reserve(ctx, newRequest(items, out), true)
}

// ReserveNow is like Reserve, but never waits for a free: what growth cannot
// make room for spills at once, or fails with [ErrFull].
func (a *Arena) ReserveNow(ctx context.Context, items []Item, out []Extent) error {
	return a.reserve(ctx, newRequest(items, out), false)
}

// ReserveInMemory is like ReserveNow, but never spills.
func (a *Arena) ReserveInMemory(ctx context.Context, items []Item, out []Extent) error {
	r := newRequest(items, out)
	r.inMemory = true
	return a.reserve(ctx, r, false)
}

func (a *Arena) reserve(ctx context.Context, r request, mayWait bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w, err := a.enter(&r, mayWait)
	if w == nil {
		return err
	}
	var overdue <-chan time.Time
	if a.canSpill(&r) {
		timer := time.NewTimer(a.config.SpillAfter)
		defer timer.Stop()
		overdue = timer.C
	}
	for {
		select {
		case err := <-w.result:
			return err
		case <-overdue:
			a.stopWaiting(w)
		case <-ctx.Done():
			a.withdraw(w)
			return ctx.Err()
		}
	}
}

// Free gives back ranges that are reserved: whole extents, or any parts of
// them. Empty extents are ignored. It is fastest when neighbours in the arena
// are neighbours in the list, and allocates only when the record of holes
// outgrows its storage or a waiter needs growth.
//
// Free panics if a byte is not reserved. After Close it does nothing. Built
// with the race detector or the tag "invariants", it fills the ranges with 0xDD.
func (a *Arena) Free(extents []Extent) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return
	}
	for e, rest := nextRange(extents); e.Size != 0; e, rest = nextRange(rest) {
		a.release(e)
	}
	a.review()
}

func (a *Arena) release(e Extent) {
	r, spilled := a.memory.find(e.Segment), false
	if r == nil {
		r, spilled = a.spill.find(e.Segment), true
	}
	if r == nil || e.Offset < 0 || e.Size < 0 || e.Size > r.size-e.Offset {
		panic(fmt.Sprintf("arena: free of %+v, which is not in the arena", e))
	}
	end := e.Offset + e.Size
	if r.free.overlaps(e.Offset, end) {
		panic(fmt.Sprintf("arena: double free in %+v", e))
	}
	if poisonFreed {
		poison(a.segments[r.id].Bytes()[e.Offset:end])
	}
	r.free.add(e.Offset, end)
	if spilled {
		if r.empty() {
			a.retire(r.id)
		}
		return
	}
	a.fairness.freed(e)
	if r.empty() {
		a.startIdling(r)
	}
}

func poison(b []byte) {
	b[0] = 0xDD
	for n := 1; n < len(b); n *= 2 {
		copy(b[n:], b[:n])
	}
}

// Stats returns the arena's present state.
func (a *Arena) Stats() Stats {
	a.mu.Lock()
	defer a.mu.Unlock()
	return Stats{
		Limit:       a.limits.capacity,
		Capacity:    a.memory.size(),
		Used:        a.memory.size() - a.memory.freeBytes(),
		LargestFree: a.memory.largest(),
		Spilled:     a.spill.size() - a.spill.freeBytes(),
		Segments:    len(a.memory),
		Waiters:     a.queue.Len(),
	}
}

// Close fails every waiter with [ErrClosed], and returns once all segments have
// been passed to OnRetire and unmapped. Other processes keep what they have
// mapped. It may be called more than once, and concurrently with any method.
func (a *Arena) Close() error {
	a.mu.Lock()
	a.closed = true
	for w := range a.queue.All() {
		a.answer(w, ErrClosed)
	}
	a.memory, a.spill = nil, nil
	a.pause.stop()
	a.idle.stop()
	a.wakeManager()
	a.mu.Unlock()
	<-a.stopped
	return a.closeErr
}

func (a *Arena) canSpill(r *request) bool { return a.config.SpillDir != "" && !r.inMemory }

func (a *Arena) errTooLarge(span int64) error {
	if span == math.MaxInt64 {
		return fmt.Errorf("%w: its size is negative or overflows, and the capacity is %s",
			ErrTooLarge, units.Size(a.limits.capacity))
	}
	return fmt.Errorf("%w: it needs %s (%d bytes), but the capacity is %s (%d bytes)",
		ErrTooLarge, units.Size(span), span, units.Size(a.limits.capacity), a.limits.capacity)
}

func (a *Arena) errFull(span int64) error {
	detail := "the largest free run is " + units.Size(a.memory.largest())
	if a.fairness.blocked() {
		detail = "the rest is kept for an earlier request"
	}
	return fmt.Errorf("%w: need %s, but %s of %s is in use and %s", ErrFull, units.Size(span),
		units.Size(a.memory.size()-a.memory.freeBytes()), units.Size(a.limits.capacity), detail)
}

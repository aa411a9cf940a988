// Package events is a worker's stream of runtime events. docs/reference/events.md
// describes it for users.
//
// Submitters put events into the ingress. Every 10 ms the reducer takes them in
// order, numbers them and writes them to the replay window. Subscribers read that
// window on their own goroutines, and have no queue.
//
// Invariants:
//   - An operation that has a slot ends in exactly one terminal event.
//   - Every event submitted is pending, published, coalesced or counted as lost.
//   - The lock is never held during IO or formatting, and is taken last: callers
//     may hold their own.
//
// The ingress and the reducer are pure. The Hub adds the lock and the clock.
package events

import (
	"runtime"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	flushEvery    = 10 * time.Millisecond
	progressEvery = 100 * time.Millisecond
	flushEarly    = maxStates / 4 // pending events that do not wait for the timer
	chunk         = 256           // events reduced in one hold of the lock
)

// Hub is the events of one life of a worker. Its methods may be called concurrently.
type Hub struct {
	instance uint64

	mu      sync.Mutex
	in      ingress
	out     reducer
	worker  Operation // what events of no operation belong to
	lastID  uint64
	closed  bool
	timer   *time.Timer
	armed   bool
	sampled time.Time

	roots, children slots
	subscribers     map[*subscriber]struct{}
	health          health
}

// New returns the hub of the worker that has the given generation.
func New(instance uint64) *Hub {
	h := &Hub{instance: instance, subscribers: make(map[*subscriber]struct{})}
	h.out.oldest = 1
	h.roots.limit, h.children.limit = maxRoots, maxRoots*childrenPerRoot
	h.timer = time.AfterFunc(time.Hour, h.tick)
	h.timer.Stop()
	return h
}

// Note submits an event about the worker as a whole. A terminal one gets an
// operation of its own.
func (h *Hub) Note(kind wire.EventKind, d *Detail) { h.NoteUnder(nil, kind, d) }

// NoteUnder is Note, but makes a terminal event's operation a child of root.
func (h *Hub) NoteUnder(root *Operation, kind wire.EventKind, d *Detail) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.note(root, kind, d)
}

func (h *Hub) note(root *Operation, kind wire.EventKind, d *Detail) {
	op := &h.worker
	if classOf[kind] == terminal {
		op = new(Operation)
		h.begin(op, root, kind)
	}
	h.submit(op, occurrence{kind, time.Now().UnixNano(), d})
}

// Receive begins the operation of a pass, which Submit must end.
func (h *Hub) Receive(op *Operation, pass Pass, now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	op.pass = pass
	h.begin(op, nil, wire.KindRequestFailed)
	h.submit(op, occurrence{kind: wire.KindRequestReceived, time: now.UnixNano()})
}

// RequestWeights begins the operation of a download, which Submit must end.
func (h *Hub) RequestWeights(op *Operation, now time.Time, d *Detail) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.begin(op, nil, wire.KindWeightsFailed)
	h.submit(op, occurrence{wire.KindWeightsRequested, now.UnixNano(), d})
}

func (h *Hub) begin(op, root *Operation, orphaned wire.EventKind) {
	h.lastID++
	op.id, op.orphaned = h.lastID, orphaned
	if root != nil {
		op.parent = root.id
	}
	if !op.unreserved && !h.closed {
		h.out.open.Push(&op.open, op)
	}
}

// Submit submits an event of an operation. Only progress needs a Detail.
func (h *Hub) Submit(op *Operation, kind wire.EventKind, now time.Time, d *Detail) wire.SubmitResult {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.submit(op, occurrence{kind, now.UnixNano(), d})
}

func (h *Hub) submit(op *Operation, o occurrence) wire.SubmitResult {
	if h.closed {
		h.in.submitted[classOf[o.kind]]++
		h.in.lost[classOf[o.kind]]++
		return wire.SubmitRejectedShutdown
	}
	result := h.in.submit(op, o)
	if result == wire.SubmitAccepted && h.in.pending.Len() == flushEarly {
		h.timer.Reset(0)
	} else {
		h.arm()
	}
	return result
}

func (h *Hub) arm() {
	if !h.armed && !h.closed {
		h.armed = true
		h.timer.Reset(flushEvery)
	}
}

func (h *Hub) tick() {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	if now.Sub(h.sampled) >= progressEvery {
		h.sampled = now
		h.in.sample()
	}
	unreported := h.reportHealth(now)
	h.flush()
	h.armed = false
	if unreported || h.in.sampling.Len() > 0 || h.in.pending.Len() > 0 {
		h.arm()
	}
}

// flush publishes what is pending now. It lets go of the lock between chunks.
func (h *Hub) flush() {
	for left := h.in.pending.Len(); left > 0; left -= chunk {
		for range chunk {
			op, o := h.in.take()
			if op == nil {
				break
			}
			if h.out.reduce(op, o) {
				h.in.coalesced[classOf[o.kind]]++
			}
		}
		h.wakeSubscribers()
		if left > chunk {
			h.mu.Unlock()
			runtime.Gosched()
			h.mu.Lock()
		}
	}
}

// Close ends every open operation, publishes node.stopped last, and lets the
// subscribers finish. Later events are rejected.
func (h *Hub) Close(d *Detail) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return
	}
	why := Because(wire.Errorf(wire.Closed, "the worker stopped"))
	for op := range h.out.open.All() {
		h.synthesize(op, why)
	}
	h.note(nil, wire.KindNodeStopped, d)
	h.closed = true
	h.timer.Stop()
	h.flush()
	h.wakeSubscribers()
}

// synthesize ends an operation that has given no terminal event.
func (h *Hub) synthesize(op *Operation, why *Detail) {
	if !op.ended && !op.unreserved {
		h.health.synthesized++
		h.submit(op, occurrence{op.orphaned, time.Now().UnixNano(), why})
	}
	op.ended = true
}

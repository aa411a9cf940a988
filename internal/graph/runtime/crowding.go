package runtime

import (
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// crowding holds requests back while a worker's arena runs short. A node's inputs are
// freed only once its outputs are staged, so producers that ran ahead and filled
// the arena would stop their consumers for good.
type crowding struct {
	crowded  bool
	oldest   map[uint32]uint64     // by conductor; nil when it is out of date
	heldBack fifo.List[*nodeState] // ready, but of requests that have not begun on this worker
}

// SetCrowded says whether the arena is short of room, and reports whether that
// has changed. While it is short, requests that have begun on this worker go on, and the
// others wait. The oldest of each conductor never does: it is the oldest on every
// worker, so workers cannot wait for each other.
func (rt *Runtime) SetCrowded(crowded bool) (changed bool) {
	if crowded == rt.crowded {
		return false
	}
	rt.crowded = crowded
	if !crowded {
		rt.requeue(&rt.heldBack)
		return true
	}
	for _, r := range rt.requests {
		if r.removing {
			r.markDirty()
		}
	}
	return true
}

// Idle reports whether the graph has no request on this worker.
func (rt *Runtime) Idle() bool { return len(rt.requests)+rt.conductor.queue.Len() == 0 }

// holdBack takes the requests that must wait out of a runner's queues.
func (r *Runner) holdBack() {
	for _, node := range r.byLastRun {
		for ns := range r.rt.ready[node].All() {
			if !ns.ws.request.mayTakeRoom() {
				ns.link.Remove()
				r.rt.heldBack.Push(&ns.link, ns)
			}
		}
	}
}

// mayTakeRoom reports whether a request may take room in a crowded arena.
func (r *request) mayTakeRoom() bool {
	if !r.begun && r.rt.oldest == nil {
		r.rt.oldest = make(map[uint32]uint64)
		for h, other := range r.rt.requests {
			if number, known := r.rt.oldest[h.Conductor]; !other.removing && (!known || h.Number < number) {
				r.rt.oldest[h.Conductor] = h.Number
			}
		}
	}
	return r.begun || r.rt.oldest[r.handle.Conductor] == r.handle.Number
}

// Wants reports whether a request could still use a letter.
func (rt *Runtime) Wants(h wire.Handle) bool {
	if r := rt.requests[h]; r != nil {
		return !r.removing && !r.failed
	}
	return int(h.Conductor) < len(rt.workers) && rt.workers[h.Conductor].mayAdmit(h)
}

// Needs reports whether a request's tensors must be let into a crowded arena: it
// may go on, and has nothing to do without them. A group's task does not count,
// since it could be waiting for a rank that does.
func (rt *Runtime) Needs(h wire.Handle) bool {
	r := rt.requests[h]
	if r == nil || !r.mayTakeRoom() {
		return false
	}
	for ns := range r.nodes {
		if (ns.task != nil || ns.link.Listed() && !ns.deferred) && len(r.routing.groupOf(ns.node)) == 1 {
			return false
		}
	}
	return true
}

// Begin says that a request has taken room on this worker, and so must not be held back.
func (rt *Runtime) Begin(h wire.Handle) {
	if r := rt.requests[h]; r != nil && !r.begun {
		r.begun = true
		for ns := range r.nodes {
			if ns.link.Listed() {
				rt.requeue(&rt.heldBack) // the node may be among those held back
				return
			}
		}
	}
}

// requeue puts nodes back at the front of their ready queues, in their order.
func (rt *Runtime) requeue(list *fifo.List[*nodeState]) {
	for list.Len() > 0 {
		link := list.Back()
		link.Remove()
		n := link.Value.node
		queue := &rt.ready[n.ID]
		queue.InsertBefore(link, queue.Front())
		if rt.runners[n.NameID] != nil {
			rt.runners[n.NameID].noteReady(n)
		}
	}
}

// freeEarly frees the tensors of a request that is being removed before its tasks are back,
// since their outputs may be waiting for that very room. Runners have holds of their own.
func (r *request) freeEarly() {
	r.failed, r.freedEarly, r.parked, r.outbox = true, true, nil, nil
	clear(r.persisted)
	r.rt.freed = r.rt.store.CloseHolder(r.holder, r.rt.freed)
	r.holder = r.rt.store.NewHolder(r.rt.holderName(r.name))
}

package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// crowding is what a worker does when its arena runs short. A node's inputs are
// freed only once its outputs are staged, so producers that ran ahead and filled
// the arena would stop their consumers for good.
type crowding struct {
	crowded  bool
	oldest   map[uint32]uint64     // by conductor; nil when it is out of date
	heldBack fifo.List[*nodeState] // ready, but of requests that have not begun on this worker
}

// SetCrowded says whether the arena is short of room, and reports whether that
// is news. While it is, requests that have begun on this worker go on, and the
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
		if r.doomed {
			rt.touch(r)
		}
	}
	return true
}

// Idle reports whether the graph has no request on this worker.
func (rt *Runtime) Idle() bool { return len(rt.requests)+rt.queue.Len() == 0 }

// holdBack takes the requests that must wait out of a runner's queues.
func (rt *Runtime) holdBack(runner *Runner) {
	for _, t := range slices.SortedFunc(slices.Values(runner.turns), func(a, b *turn) int { return a.order - b.order }) {
		for link := rt.ready[t.node.ID].Front(); link != nil; {
			ns := link.Value
			link = link.Next()
			if !rt.goesOn(ns.ws.request) {
				ns.link.Remove()
				rt.heldBack.Push(&ns.link, ns)
			}
		}
	}
}

// goesOn reports whether a request may take room in a crowded arena.
func (rt *Runtime) goesOn(r *request) bool {
	if !r.begun && rt.oldest == nil {
		rt.oldest = make(map[uint32]uint64)
		for h, other := range rt.requests {
			if number, known := rt.oldest[h.Conductor]; !other.doomed && (!known || h.Number < number) {
				rt.oldest[h.Conductor] = h.Number
			}
		}
	}
	return r.begun || rt.oldest[r.handle.Conductor] == r.handle.Number
}

// Wants reports whether a request could still use a letter.
func (rt *Runtime) Wants(h wire.Handle) bool {
	if r := rt.requests[h]; r != nil {
		return !r.doomed && !r.broken
	}
	return int(h.Conductor) < len(rt.workers) && rt.workers[h.Conductor].mayAdmit(h)
}

// Needs reports whether a request's tensors must be let into a crowded arena: it
// may go on, and has nothing to do without them. A group's task does not count,
// since it could be waiting for a rank that does.
func (rt *Runtime) Needs(h wire.Handle) bool {
	r := rt.requests[h]
	if r == nil || !rt.goesOn(r) {
		return false
	}
	for i := range r.walks {
		for j := range r.walks[i].nodes {
			ns := &r.walks[i].nodes[j]
			if (ns.task != nil || ns.link.Listed() && !ns.putOff) && len(r.routing.groupOf(ns.node)) == 1 {
				return false
			}
		}
	}
	return true
}

// Begin says that a request has taken room on this worker, and so must not be held back.
func (rt *Runtime) Begin(h wire.Handle) {
	if r := rt.requests[h]; r != nil && !r.begun {
		r.begun = true
		for i := range r.walks {
			for j := range r.walks[i].nodes {
				if r.walks[i].nodes[j].link.Listed() {
					rt.requeue(&rt.heldBack) // it may be among them
					return
				}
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

// shed frees a doomed request's tensors before its tasks are back, since their
// outputs may be waiting for that very room. Runners have holds of their own.
func (rt *Runtime) shed(r *request) {
	r.broken, r.shed, r.parked, r.outbox = true, true, nil, nil
	clear(r.persisted)
	rt.freed = rt.store.CloseHolder(r.holder, rt.freed)
	r.holder = rt.store.NewHolder(rt.holderName(r.name))
}

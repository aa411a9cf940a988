package graph

import "github.com/tensorferry/tensorferry/internal/fifo"

// crowding is what a worker does when its arena runs short. A node's inputs are
// freed only once its outputs are staged, so producers that ran ahead and filled
// the arena would stop their consumers for good.
type crowding struct {
	crowded  bool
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
	if rt.crowded = crowded; !crowded {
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
	var oldest map[uint32]uint64
	for _, n := range runner.nodes {
		for link := rt.ready[n.ID].Front(); link != nil; {
			ns, r := link.Value, link.Value.ws.request
			if link = link.Next(); len(r.seenBy) > 0 {
				continue
			} else if oldest == nil {
				oldest = rt.oldestByConductor()
			}
			if oldest[r.handle.Conductor] != r.handle.Number {
				ns.link.Remove()
				rt.heldBack.Push(&ns.link, ns)
			}
		}
	}
}

func (rt *Runtime) oldestByConductor() map[uint32]uint64 {
	oldest := make(map[uint32]uint64)
	for h, r := range rt.requests {
		if number, known := oldest[h.Conductor]; !r.doomed && (!known || h.Number < number) {
			oldest[h.Conductor] = h.Number
		}
	}
	return oldest
}

// requeue puts nodes back at the front of their ready queues, in their order.
func (rt *Runtime) requeue(list *fifo.List[*nodeState]) {
	for list.Len() > 0 {
		link := list.Back()
		link.Remove()
		n := link.Value.node
		queue := &rt.ready[n.ID]
		if queue.InsertBefore(link, queue.Front()); rt.runners[n.NameID] != nil {
			rt.runners[n.NameID].dirty = true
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

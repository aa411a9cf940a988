package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// worker is what this one knows of one of the graph's workers, itself included.
type worker struct {
	rt         *Runtime
	id         spec.WorkerID
	linked     bool
	generation uint64 // of its latest link
	serves     []bool // by spec.NameID; nil until its roster has come
	links      []byte // from its roster, by spec.WorkerID: 1 for each worker that it can reach
	draining   bool
	phase      phase

	// As a conductor. It admits requests in the order of their numbers, so one that
	// is unknown here is either still to come, or gone for good.
	admitted uint64
	early    []mail

	// As a leader.
	orders []leaderOrder
	steps  []*step // the steps that it has yet to settle
}

// mayAdmit reports whether a request that is unknown here could still be admitted.
func (w *worker) mayAdmit(h wire.Handle) bool {
	return w.linked && w.generation == h.Generation && h.Number > w.admitted
}

// Linked says that letters can now reach a worker, which has the graph.
func (rt *Runtime) Linked(id spec.WorkerID, generation uint64) {
	rt.workers[id] = worker{rt: rt, id: id, linked: true, generation: generation}
	rt.post(id, rt.roster())
	rt.rosterChanged = true
}

// Unlinked says that a worker is lost, or cannot be reached. The requests that
// involve it fail.
func (rt *Runtime) Unlinked(id spec.WorkerID, why wire.Error) {
	w := &rt.workers[id]
	w.linked, w.serves = false, nil
	rt.rosterChanged = true
	for _, t := range rt.conductor.tickets {
		if slices.Contains(t.workers, id) {
			t.workerLost(id, why)
		}
	}
	for _, r := range rt.requests {
		if r.conductor[0] == id {
			r.failed = true
			r.beginRemoval(true)
		} else if slices.Contains(r.routing.workers, id) {
			r.fail(why)
			r.leaders = without(r.leaders, id)
			r.markDirty()
		}
	}
	// Their tensors can no longer be read, whichever request they are for.
	for i := range rt.workers {
		early := rt.workers[i].early
		for j := range early {
			if early[j].peer == id {
				rt.release(&early[j].hold)
				early[j].Kind = 0
			}
		}
	}
	w.reopenEarly()
	w.dropOrders()
}

// Drain keeps new requests from being routed to this worker.
func (rt *Runtime) Drain() {
	rt.own.draining = true
	rt.rosterChanged = true
}

func (rt *Runtime) roster() *wire.Letter {
	l := &wire.Letter{Kind: wire.LetterRoster, Flag: rt.own.draining, Count: uint64(rt.own.phase)}
	l.Request.Number = rt.own.admitted
	for name, served := range rt.own.serves {
		if served {
			l.Numbers = append(l.Numbers, uint64(name))
		}
	}
	l.Body = make([]byte, len(rt.workers))
	for id := range rt.workers {
		if rt.workers[id].linked {
			l.Body[id] = 1
		}
	}
	return l
}

// announce sends this worker's roster to the others, if it has changed.
func (rt *Runtime) announce() {
	if rt.own.phase == retired && len(rt.conductor.tickets)+rt.conductor.queue.Len() == 0 {
		rt.own.phase = finished
	} else if !rt.rosterChanged {
		return
	}
	rt.rosterChanged = false
	rt.lineage.changed = true
	roster := rt.roster()
	for _, w := range rt.workers {
		if w.linked && w.id != rt.self {
			rt.post(w.id, roster)
		}
	}
}

func (w *worker) handleRoster(l *wire.Letter) {
	w.serves, w.draining = make([]bool, len(w.rt.graph.Names)), l.Flag
	w.admitted = max(w.admitted, l.Request.Number)
	w.links, w.phase = l.Body, phase(min(l.Count, uint64(finished)))
	w.rt.superseded = w.rt.superseded || w.phase != serving
	w.rt.lineage.changed = true
	for _, name := range l.Numbers {
		w.serves[name] = true
	}
	w.reopenEarly()
}

// allLinked reports whether some workers, whose rosters have come, can all reach some others.
func (c *conductor) allLinked(some, others []spec.WorkerID) bool {
	for _, a := range some {
		for _, b := range others {
			if a != c.rt.self && b != c.rt.self && c.rt.workers[a].links[b]&c.rt.workers[b].links[a] == 0 {
				return false
			}
		}
	}
	return true
}

// handleAdmit makes this worker's part of a request.
func (w *worker) handleAdmit(l *wire.Letter) {
	if !w.mayAdmit(l.Request) {
		return
	}
	w.admitted = l.Request.Number
	r := w.rt.addRequest(l, 0)
	for _, id := range r.routing.workers {
		if !w.rt.workers[id].linked {
			r.leaders = without(r.leaders, id)
			r.failf(wire.Lost, "worker %q has no link to worker %q", w.rt.name, w.rt.workerName(id))
		}
	}
	w.reopenEarly()
}

// reopenEarly opens a conductor's early letters again, now that more is known.
func (w *worker) reopenEarly() {
	early := w.early
	w.early = nil
	for _, m := range early {
		if m.Kind != 0 {
			w.rt.handle(m)
		}
	}
}

package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// worker is what this one knows of one of the graph's workers, itself included.
type worker struct {
	linked     bool
	generation uint64 // of its latest link
	serves     []bool // by spec.NameID; nil until its roster has come
	links      []byte // likewise, by spec.WorkerID: 1 for those that it can reach
	draining   bool
	tenure     tenure

	// As a conductor. It admits requests in the order of their numbers, so one that
	// is unknown here is either still to come, or gone for good.
	admitted uint64
	early    []mail

	// As a leader.
	orders []directive
	steps  []*step // that it has yet to settle
}

// mayAdmit reports whether a request that is unknown here could still be admitted.
func (w *worker) mayAdmit(h wire.Handle) bool {
	return w.linked && w.generation == h.Generation && h.Number > w.admitted
}

// Linked says that letters can now reach a worker, which has the graph.
func (rt *Runtime) Linked(id spec.WorkerID, generation uint64) {
	rt.workers[id] = worker{linked: true, generation: generation}
	rt.post(id, rt.roster())
	rt.news = true
}

// Unlinked says that a worker is lost, or cannot be reached. The requests that
// involve it fail.
func (rt *Runtime) Unlinked(id spec.WorkerID, why wire.Error) {
	w := &rt.workers[id]
	w.linked, w.serves, rt.news = false, nil, true
	for _, t := range rt.tickets {
		if slices.Contains(t.workers, id) {
			rt.lose(t, id, why)
		}
	}
	for _, r := range rt.requests {
		if r.conductor[0] == id {
			r.broken = true
			rt.doom(r, true)
		} else if slices.Contains(r.routing.workers, id) {
			rt.fail(r, why)
			r.leaders, _ = without(r.leaders, id)
			rt.touch(r)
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
	rt.sortEarly(w)
	rt.abandonLeader(w)
}

// Drain keeps new requests from being routed to this worker.
func (rt *Runtime) Drain() {
	rt.workers[rt.self].draining, rt.news = true, true
}

func (rt *Runtime) roster() *wire.Letter {
	own := &rt.workers[rt.self]
	l := &wire.Letter{Kind: wire.LetterRoster, Request: wire.Handle{Number: own.admitted}, Flag: own.draining, Count: uint64(own.tenure)}
	for name, served := range own.serves {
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

func (rt *Runtime) announce() {
	if own := &rt.workers[rt.self]; own.tenure == retired && len(rt.tickets)+rt.queue.Len() == 0 {
		own.tenure, rt.news = finished, true
	}
	if !rt.news {
		return
	}
	rt.news, rt.lineage.stirred = false, true
	roster := rt.roster()
	for id, w := range rt.workers {
		if w.linked && spec.WorkerID(id) != rt.self {
			rt.post(spec.WorkerID(id), roster)
		}
	}
}

func (rt *Runtime) readRoster(from spec.WorkerID, l *wire.Letter) {
	w := &rt.workers[from]
	w.serves, w.draining = make([]bool, len(rt.graph.Names)), l.Flag
	w.admitted = max(w.admitted, l.Request.Number)
	w.links, w.tenure = l.Body, tenure(min(l.Count, uint64(finished)))
	rt.superseded, rt.lineage.stirred = rt.superseded || w.tenure != serving, true
	for _, name := range l.Numbers {
		w.serves[name] = true
	}
	rt.sortEarly(w)
}

// allJoined reports whether some workers, whose rosters have come, can all reach some others.
func (rt *Runtime) allJoined(some, others []spec.WorkerID) bool {
	for _, a := range some {
		for _, b := range others {
			if a != rt.self && b != rt.self && rt.workers[a].links[b]&rt.workers[b].links[a] == 0 {
				return false
			}
		}
	}
	return true
}

// admitted makes this worker's part of a request.
func (rt *Runtime) admitted(l *wire.Letter) {
	w := &rt.workers[l.Request.Conductor]
	if !w.mayAdmit(l.Request) {
		return
	}
	w.admitted = l.Request.Number
	r := rt.addRequest(l, 0)
	for _, id := range r.routing.workers {
		if !rt.workers[id].linked {
			r.leaders, _ = without(r.leaders, id)
			rt.fail(r, wire.Errorf(wire.Lost, "worker %q has no link to worker %q", rt.workerName(rt.self), rt.workerName(id)))
		}
	}
	rt.sortEarly(w)
}

// sortEarly opens a conductor's early letters again, now that more is known.
func (rt *Runtime) sortEarly(w *worker) {
	early := w.early
	w.early = nil
	for _, m := range early {
		if m.Kind != 0 {
			rt.open(m)
		}
	}
}

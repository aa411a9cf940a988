package runtime

import (
	"maps"
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Lineage is the instances of one graph on one worker, of which there are several
// while one replaces another. They share the runners' processes, so they number
// their steps and tasks together, and follow a leader's steps in one order.
type Lineage struct {
	runtimes             []*Runtime
	steps, tasks, orders uint64
	changed              bool
}

// Add makes a new runtime one of the lineage's.
func (l *Lineage) Add(rt *Runtime) {
	rt.lineage = l
	l.runtimes = append(l.runtimes, rt)
	l.changed = true
}

// TakeChanged reports whether, since the last call, an instance may have become ready
// or ceased to be, or has done what another waits for. All should then Advance.
func (l *Lineage) TakeChanged() (changed bool) {
	changed = l.changed
	l.changed = false
	return changed
}

// owesStep reports whether another instance has yet to run a step that the leader
// ordered earlier. To overtake it would pair different batches in a collective.
func (l *Lineage) owesStep(rt *Runtime, leader string, arrival uint64) bool {
	return slices.ContainsFunc(l.runtimes, func(other *Runtime) bool {
		if other == rt {
			return false
		}
		id, ours := other.graph.Worker(leader)
		return ours && slices.ContainsFunc(other.workers[id].orders, func(d leaderOrder) bool {
			return d.Kind == wire.LetterGo && d.arrival < arrival
		})
	})
}

// phase says how far a worker, as a conductor, has come in leaving an instance.
type phase uint8

const (
	serving  phase = iota
	retired        // it takes no new request
	finished       // it is retired, and its requests have ended on every worker
)

// Retire says that no Submit will follow. The instance goes on with other conductors' requests.
func (rt *Runtime) Retire() {
	if !rt.Retired() {
		rt.own.phase = retired
		rt.rosterChanged = true
	}
}

// Retired reports whether Retire was called.
func (rt *Runtime) Retired() bool { return rt.own.phase != serving }

// Superseded reports whether another worker has retired the instance, or left it.
func (rt *Runtime) Superseded() bool { return rt.superseded }

// Admitted reports whether a request of this worker's has ever begun in the instance.
func (rt *Runtime) Admitted() bool { return rt.own.admitted > 0 }

// Spent reports, after an Advance, whether the instance has no request here and can get none.
func (rt *Runtime) Spent() bool {
	mayConduct := func(w worker) bool { return w.linked && w.phase != finished }
	return rt.Retired() && rt.Idle() && !slices.ContainsFunc(rt.workers, mayConduct)
}

// HandOver moves queued requests to an instance that takes their worker's from now on, and
// returns them. One that does not fit it stays, and so do those before it, which keeps their order.
func (rt *Runtime) HandOver(to *Runtime) (moved []*Ticket) {
	for rt.conductor.queue.Len() > 0 {
		t := rt.conductor.queue.Back().Value
		var steered []string
		for i, p := range rt.graph.Partitions {
			if t.partitions[i].steered {
				steered = append(steered, p.Name)
			}
		}
		partitions, err := partitionsFor(to.graph, steered, slices.Collect(maps.Keys(t.inputs)))
		if err != nil {
			break
		}
		t.rt, t.partitions, t.handle.Conductor = to, partitions, uint32(to.self)
		if t.times != nil {
			t.times = make([]wire.NodeTime, len(to.graph.Names))
		}
		t.link.Remove()
		moved = append(moved, t)
	}
	slices.Reverse(moved)
	for _, t := range moved {
		to.conductor.queue.Push(&t.link, t)
	}
	return moved
}

package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Cancel fails a request, unless it has ended.
func (rt *Runtime) Cancel(t *Ticket, why wire.Error) {
	rt.end(t, why)
	if t.link.Listed() {
		t.link.Remove()
		rt.freed = rt.store.CloseHolder(t.holder, rt.freed)
	} else if t.routing != nil {
		rt.tearDown(t)
	}
}

func (rt *Runtime) end(t *Ticket, failure wire.Error) {
	if t.ended {
		return
	}
	t.ended = true
	var times []wire.NodeTime
	for name, time := range t.times {
		time.Node = rt.graph.Names[name]
		if time.Steps > 0 && failure.Code == "" {
			times = append(times, time)
		}
	}
	rt.host.End(t, times, failure)
}

// tearDown has every worker remove a request. Each lets its steps in flight end
// first, and an owner's bytes stay until every reader has let go of them.
func (rt *Runtime) tearDown(t *Ticket) {
	if t.removing == nil {
		t.removing = slices.Clone(t.workers)
		rt.postAll(t.removing, &wire.Letter{Kind: wire.LetterRemove, Request: t.handle})
	}
}

// lose goes on without a worker of a request.
func (rt *Runtime) lose(t *Ticket, w spec.WorkerID, why wire.Error) {
	if t.removing == nil {
		rt.end(t, why)
		t.removing = slices.Clone(t.workers)
	}
	rt.confirmed(t, w)
	if len(t.removing) > 0 {
		rt.postAll(t.removing, &wire.Letter{Kind: wire.LetterRemove, Request: t.handle, Flag: true})
	}
}

func (rt *Runtime) confirmed(t *Ticket, w spec.WorkerID) {
	var found bool
	t.removing, found = without(t.removing, w)
	if found && len(t.removing) == 0 {
		rt.end(t, wire.Error{})
		delete(rt.tickets, t.handle)
		for stage, replica := range t.routing.replicas {
			rt.load[stage][replica]--
		}
	}
}

// reported takes a worker's word about a request.
func (rt *Runtime) reported(t *Ticket, from spec.WorkerID, l *wire.Letter) {
	switch {
	case l.Kind == wire.LetterRemoved:
		for figures := range slices.Chunk(l.Numbers, 5) {
			if len(figures) == 5 && figures[0] < uint64(len(t.times)) {
				time := &t.times[figures[0]]
				time.Steps += figures[1]
				time.Queue += figures[2]
				time.Compute += figures[3]
				time.Transfer += figures[4]
			}
		}
		rt.confirmed(t, from)
	case t.removing != nil:
	case l.Kind == wire.LetterFail:
		rt.Cancel(t, l.Error)
	default:
		rt.fragmentDone(t, from, l)
	}
}

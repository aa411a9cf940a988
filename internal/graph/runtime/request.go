package runtime

import (
	"bytes"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// request is this worker's part of a request, from its admission to its removal.
type request struct {
	handle    wire.Handle
	name      string
	params    []byte
	since     time.Time
	holder    bookkeeping.Holder
	routing   *routing
	conductor []spec.WorkerID // as a group of one
	ticket    *Ticket         // if that is this worker

	walks     []walkState // by partition
	streams   []stream
	persisted map[signal]persisted
	times     []wire.NodeTime // by spec.NameID, if they are wanted

	parked []mail // that came early
	outbox []mail // in order; the first waits for a tensor to be staged
	noted  bool   // it is in Runtime.touched

	seenBy   []*Runner
	lost     map[spec.NameID]wire.Error // nodes whose runner has gone in its time
	inFlight int                        // tasks
	begun    bool                       // it has taken room on this worker
	broken   bool                       // it has failed here, and runs no more

	// It is removed once the conductor has said so, its tasks are back, and no
	// leader will name it again.
	doomed, relayed, shed, removed bool
	leaders                        []spec.WorkerID
}

// signal names something persisted: by a partition, or with -1, by the request's client.
type signal struct {
	partition int
	name      string
}

type persisted struct {
	hold bookkeeping.Hold
	from []spec.WorkerID
	axis spec.Axis
}

func (rt *Runtime) addRequest(l *wire.Letter, holder bookkeeping.Holder) *request {
	r := &request{
		handle: l.Request, name: rt.nameOf(l.Request), params: bytes.Clone(l.Body), since: rt.now, holder: holder,
		routing: rt.routingFor(l.Numbers), conductor: []spec.WorkerID{spec.WorkerID(l.Request.Conductor)},
		walks: make([]walkState, len(rt.graph.Partitions)), streams: make([]stream, len(rt.graph.Streams)),
		persisted: make(map[signal]persisted),
	}
	r.leaders = slices.Clone(r.routing.leaders)
	if holder == 0 {
		r.holder = rt.store.NewHolder(rt.holderName(r.name))
	}
	if l.Flag {
		r.times = make([]wire.NodeTime, len(rt.graph.Names))
	}
	rt.requests[r.handle] = r
	if rt.oldest[r.handle.Conductor] == 0 {
		rt.oldest = nil
	}
	return r
}

func (rt *Runtime) holderName(request string) string {
	return "request " + request + " of graph " + rt.graph.Name
}

func (rt *Runtime) touch(r *request) {
	if !r.noted {
		r.noted, rt.touched = true, append(rt.touched, r)
	}
}

// attend does what a change in a request may have allowed.
func (rt *Runtime) attend(r *request) {
	r.noted = false
	if r.removed {
		return
	}
	for i := 0; i < len(r.parked); {
		m := r.parked[i]
		when := rt.due(r, &m.Letter)
		if when == early || when != late && m.Shard.Parts > 1 && !rt.complete(r, &m) {
			i++
		} else {
			r.parked = slices.Delete(r.parked, i, i+1)
			rt.deliver(r, m)
			i = 0 // that may have changed what is due
		}
	}
	rt.flush(r)
	if r.doomed && r.inFlight == 0 && len(r.leaders) == 0 {
		rt.remove(r)
	} else if r.doomed && rt.crowded && !r.shed {
		rt.shed(r)
	}
}

// fail stops a request on this worker, and has its conductor end it.
func (rt *Runtime) fail(r *request, why wire.Error) {
	if !r.broken {
		r.broken = true
		r.unqueue()
		rt.post(r.conductor[0], &wire.Letter{Kind: wire.LetterFail, Request: r.handle, Error: why})
	}
}

func (r *request) unqueue() {
	for i := range r.walks {
		for j := range r.walks[i].nodes {
			r.walks[i].nodes[j].link.Remove()
		}
	}
}

// doom begins a request's removal. If a worker was lost, no leader's word is awaited.
func (rt *Runtime) doom(r *request, lost bool) {
	r.doomed, rt.oldest = true, nil
	r.unqueue()
	rt.requeue(&rt.heldBack) // another is the oldest now
	if lost {
		r.leaders = nil
	}
	if !r.relayed {
		r.relayed = true
		var followers []spec.WorkerID
		for stage, group := range r.routing.groups {
			if r.routing.ranks[stage] == 0 {
				followers = union(followers, group[1:])
			}
		}
		rt.postAll(followers, &wire.Letter{Kind: wire.LetterLast, Request: r.handle})
	}
	rt.touch(r)
}

func (rt *Runtime) remove(r *request) {
	r.removed = true
	delete(rt.requests, r.handle)
	for i := range r.walks {
		for j := range r.walks[i].nodes {
			rt.discardAhead(&r.walks[i].nodes[j])
		}
	}
	rt.freed = rt.store.CloseHolder(r.holder, rt.freed)
	for _, runner := range r.seenBy {
		runner.gone = append(runner.gone, r.name)
	}
	reply := &wire.Letter{Kind: wire.LetterRemoved, Request: r.handle}
	for name, t := range r.times {
		if t.Steps > 0 {
			reply.Numbers = append(reply.Numbers, uint64(name), t.Steps, t.Queue, t.Compute, t.Transfer)
		}
	}
	rt.post(r.conductor[0], reply)
}

func (rt *Runtime) persist(r *request, key signal, p persisted) {
	rt.unpersist(r, key)
	p.hold = rt.store.Persist(r.holder, rt.now, rt.store.IDs(p.hold))
	r.persisted[key] = p
}

func (rt *Runtime) unpersist(r *request, key signal) {
	old := r.persisted[key]
	rt.release(&old.hold)
	delete(r.persisted, key)
}

func signalOf(l *wire.Letter, walk *spec.Walk, name string) signal {
	if l.Flag {
		return signal{-1, name}
	}
	return signal{walk.Partition.Index, name}
}

// feed sends a persisted signal to the walk that is about to start.
func (rt *Runtime) feed(r *request, l *wire.Letter) {
	walk := rt.graph.Walks[l.Walk]
	in := walk.Inputs[l.Index]
	p, ok := r.persisted[signalOf(l, walk, in.Name)]
	if !ok {
		rt.fail(r, wire.Errorf(wire.NotFound, "worker %q has no %q for walk %q", rt.workerName(rt.self), in.Name, walk.Name))
		return
	}
	for _, slot := range in.Slots {
		edge := wire.Letter{Kind: wire.LetterEdge, Request: r.handle, Walk: l.Walk, Pass: l.Pass, Index: uint32(slot.Index)}
		rt.dispatch(r, &edge, p.hold, &route{p.from, r.routing.groupOf(slot.Node), p.axis, rt.runners[slot.Node.NameID], in.Name})
	}
}

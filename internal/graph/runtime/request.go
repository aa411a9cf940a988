package runtime

import (
	"bytes"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// request is this worker's part of a request, from its admission to its removal.
type request struct {
	// Every step reads these fields, so they lie together.
	rt          *Runtime
	routing     *routing
	ticket      *Ticket // nil unless this worker is the conductor
	handle      wire.Handle
	name        string
	traceparent string
	inFlight    int  // tasks
	begun       bool // it has taken room on this worker
	failed      bool // it has failed here, and runs no more
	dirty       bool // it is in Runtime.dirty
	// It is removed once the conductor has said so, its tasks are back, and no
	// leader will name it again.
	removing, freedEarly, removed bool

	seenBy []*Runner
	times  []wire.NodeTime // by spec.NameID, if they are wanted
	parked []mail          // letters that came early
	outbox []mail          // in order; the first waits for a tensor to be staged

	usage
	params    []byte
	since     time.Time
	holder    bookkeeping.Holder
	conductor []spec.WorkerID // as a group of one
	leaders   []spec.WorkerID // that may still name it

	walks     []walkState // by partition
	streams   []stream
	persisted map[signal]persisted
	lost      map[spec.NameID]wire.Error // nodes whose runner has gone since the request began
}

// usage is a request's counts and resources.
type usage struct {
	counts    counts
	resources resources
}

func (u *usage) describe(g *spec.Graph) wire.Usage {
	described := u.counts.describe(g)
	described.Resources = u.resources.current()
	return described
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
		rt: rt, handle: l.Request, name: rt.nameOf(l.Request), since: rt.now, holder: holder,
		routing: rt.routingFor(l.Numbers), conductor: []spec.WorkerID{spec.WorkerID(l.Request.Conductor)},
		walks: make([]walkState, len(rt.graph.Partitions)), streams: make([]stream, len(rt.graph.Streams)),
		params: bytes.Clone(l.Body), persisted: make(map[signal]persisted),
	}
	r.traceparent = wire.PeerTraceparent(l.Traceparent)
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

// hold gives the request a hold on tensors.
func (r *request) hold(ids []bookkeeping.ID) bookkeeping.Hold {
	return r.rt.store.Hold(r.holder, r.rt.now, ids)
}

// share gives the request another hold on what a hold covers.
func (r *request) share(hold bookkeeping.Hold) bookkeeping.Hold { return r.hold(r.rt.store.IDs(hold)) }

// markDirty has the next Advance call advance.
func (r *request) markDirty() {
	if !r.dirty {
		r.dirty = true
		r.rt.dirty = append(r.rt.dirty, r)
	}
}

// advance does what a change in a request may have allowed.
func (r *request) advance() {
	r.dirty = false
	if r.removed {
		return
	}
	for i := 0; i < len(r.parked); {
		m := r.parked[i]
		when := r.timingOf(&m.Letter)
		if when == early || when != late && m.Shard.Parts > 1 && !r.hasAllShards(&m) {
			i++
		} else {
			r.parked = slices.Delete(r.parked, i, i+1)
			r.deliver(m)
			i = 0 // that may have changed what is due
		}
	}
	r.flush()
	if r.removing && r.inFlight == 0 && len(r.leaders) == 0 {
		r.remove()
	} else if r.removing && r.rt.crowded && !r.freedEarly {
		r.freeEarly()
	}
}

// fail stops a request on this worker, and has its conductor end it.
func (r *request) fail(why wire.Error) {
	if !r.failed {
		r.failed = true
		r.unqueue()
		r.rt.post(r.conductor[0], &wire.Letter{Kind: wire.LetterFail, Request: r.handle, Error: why})
	}
}

func (r *request) failf(code wire.Code, format string, args ...any) {
	r.fail(wire.Errorf(code, format, args...))
}

// nodes yields the state of each node of the request's current walks.
func (r *request) nodes(yield func(*nodeState) bool) {
	for i := range r.walks {
		for j := range r.walks[i].nodes {
			if !yield(&r.walks[i].nodes[j]) {
				return
			}
		}
	}
}

func (r *request) unqueue() {
	for ns := range r.nodes {
		ns.link.Remove()
	}
}

// beginRemoval begins a request's removal. If a worker was lost, the removal waits for no leader.
func (r *request) beginRemoval(lost bool) {
	first := !r.removing
	r.removing = true
	r.unqueue()
	r.rt.oldest = nil // another request is the oldest now
	r.rt.requeue(&r.rt.heldBack)
	if lost {
		r.leaders = nil
	}
	if first {
		var followers []spec.WorkerID
		for stage, group := range r.routing.groups {
			if r.routing.ranks[stage] == 0 {
				followers = union(followers, group[1:])
			}
		}
		r.rt.postAll(followers, &wire.Letter{Kind: wire.LetterLast, Request: r.handle})
	}
	r.markDirty()
}

func (r *request) remove() {
	r.removed = true
	delete(r.rt.requests, r.handle)
	for ns := range r.nodes {
		ns.discardAhead()
	}
	r.rt.freed = r.rt.store.CloseHolder(r.holder, r.rt.freed)
	for _, runner := range r.seenBy {
		runner.gone = append(runner.gone, r.name)
	}
	reply := &wire.Letter{Kind: wire.LetterRemoved, Request: r.handle}
	for name, t := range r.times {
		if t.Steps > 0 {
			reply.Numbers = append(reply.Numbers, uint64(name), t.Steps, t.Queue, t.Compute, t.Transfer)
		}
	}
	r.rt.post(r.conductor[0], reply)
}

func (r *request) persist(key signal, p persisted) {
	r.unpersist(key)
	p.hold = r.rt.store.Persist(r.holder, r.rt.now, r.rt.store.IDs(p.hold))
	r.persisted[key] = p
}

func (r *request) unpersist(key signal) {
	old := r.persisted[key]
	r.rt.release(&old.hold)
	delete(r.persisted, key)
}

func signalOf(l *wire.Letter, walk *spec.Walk, name string) signal {
	if l.Flag {
		return signal{-1, name}
	}
	return signal{walk.Partition.Index, name}
}

// feed sends a persisted signal to the walk that is about to start.
func (r *request) feed(l *wire.Letter) {
	walk := r.rt.graph.Walks[l.Walk]
	in := walk.Inputs[l.Index]
	p, ok := r.persisted[signalOf(l, walk, in.Name)]
	if !ok {
		r.failf(wire.NotFound, "worker %q has no %q for walk %q", r.rt.name, in.Name, walk.Name)
		return
	}
	edge := wire.Letter{Kind: wire.LetterEdge, Request: r.handle, Walk: l.Walk, Pass: l.Pass}
	for _, slot := range in.Slots {
		edge.Index = uint32(slot.Index)
		to, reader := r.routing.groupOf(slot.Node), r.rt.runners[slot.Node.NameID]
		r.dispatch(&edge, p.hold, &route{p.from, to, p.axis, reader, in.Name})
	}
}

package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// route says from which group to which a signal goes.
type route struct {
	from, to []spec.WorkerID
	axis     spec.Axis
	reader   *Runner // the runner that reads it on this worker, if any does
	signal   string
}

// emit sends a member's output along all its edges, each with a hold of its own.
// The last may take over the safety hold. What stays on this worker needs no letter.
func (ws *walkState) emit(out *spec.Output, in *spec.Loop, safety *bookkeeping.Hold) {
	rt, r, hold := ws.rt, ws.request, *safety
	for _, result := range out.Results {
		if r.ticket != nil && r.canSendNow(hold, out.Axis) {
			r.output(result, ws.indices(in), rt.ids)
		} else {
			ws.dispatchResult(out, result, in, hold)
		}
	}
	for _, s := range out.Streams {
		ws.dispatchItems(out, s, hold)
	}
	for _, name := range out.Persists {
		r.persist(signal{ws.walk.Partition.Index, name}, persisted{hold, r.routing.groupOf(out.Node), out.Axis})
	}
	for _, cache := range out.Caches {
		ws.caches[cache.Index] = append(ws.caches[cache.Index], r.share(hold))
	}
	for i, slot := range out.Slots {
		when := due
		if slot.Back {
			when = next
		}
		switch {
		case slot.Back && ws.ending(in):
		case slot.Node.Stage != out.Node.Stage || !rt.canRead(rt.runners[slot.Node.NameID], hold, out.Axis):
			ws.dispatchEdge(out, slot, in, hold)
		case i == len(out.Slots)-1: // within a stage, each rank feeds itself
			ws.ingest(slot, when, safety)
		default:
			ws.ingest(slot, when, new(r.share(hold)))
		}
	}
}

func (ws *walkState) dispatchResult(out *spec.Output, result *spec.Result, in *spec.Loop, hold bookkeeping.Hold) {
	r, l := ws.request, ws.letter(wire.LetterResult, result.Index)
	l.Loops = *ws.indices(in)
	r.dispatch(&l, hold, r.routeOf(out, r.conductor, nil))
}

func (ws *walkState) dispatchItems(out *spec.Output, s *spec.Stream, hold bookkeeping.Hold) {
	count := len(ws.rt.store.IDs(hold))
	if count == 0 {
		return
	}
	r, l := ws.request, ws.letter(wire.LetterItems, s.Index)
	l.Count = r.streams[s.Index].sent
	r.streams[s.Index].sent += uint64(count)
	way, rank := r.routeOf(out, r.routing.groups[s.Stage.Index], ws.rt.runners[s.Reader]), r.routing.rankIn(out.Node)
	// Only a rank that sends the items has them, so the first that sends to the reader's first rank counts them.
	if feeds(way.from, rank, way.to, 0, out.Axis) && (out.Axis == 0 || rank == 0) {
		r.counts.add(counter{kind: itemsGiven, index: uint64(s.Index)}, uint64(count))
	}
	r.dispatch(&l, hold, way)
}

func (ws *walkState) dispatchEdge(out *spec.Output, slot *spec.Slot, in *spec.Loop, hold bookkeeping.Hold) {
	r, l := ws.request, ws.letter(wire.LetterEdge, slot.Index)
	l.Loops = *ws.indices(in)
	if slot.Back {
		l.Loops.At[l.Loops.Depth-1]++
	}
	r.dispatch(&l, hold, r.routeOf(out, r.routing.groupOf(slot.Node), ws.rt.runners[slot.Node.NameID]))
}

func (r *request) routeOf(out *spec.Output, to []spec.WorkerID, reader *Runner) *route {
	return &route{from: r.routing.groupOf(out.Node), to: to, axis: out.Axis, reader: reader, signal: out.Name}
}

// dispatch gives each rank of the destination its share of a signal.
func (r *request) dispatch(l *wire.Letter, hold bookkeeping.Hold, way *route) {
	rank := slices.Index(way.from, r.rt.self)
	whole := way.axis == 0 || slices.Equal(way.from, way.to) // no rank needs another's rows
	for j, to := range way.to {
		if !feeds(way.from, rank, way.to, j, way.axis) {
			continue
		}
		if to == r.rt.self && l.Kind != wire.LetterResult && whole && r.rt.canRead(way.reader, hold, way.axis) {
			r.arrive(mail{Letter: *l, peer: to, hold: r.share(hold)})
			continue
		}
		if to != r.rt.self && r.canSendNow(hold, way.axis) {
			r.rt.postTensors(to, l, r.rt.ids)
			continue
		}
		m := mail{Letter: *l, peer: to, hold: r.share(hold), signal: way.signal}
		if way.axis != 0 {
			m.cut, m.Shard = shardFor(rank, len(way.from), j, len(way.to), way.axis)
		}
		for _, id := range r.rt.store.IDs(hold) {
			if r.rt.tensors.readable(id) == 0 {
				o := r.rt.tensors.Origin(id)
				o.Runner.want(o.Resident, id)
			}
		}
		r.send(m)
	}
}

// canRead reports whether a reader on this worker, in the group that made a signal, can take its tensors as they are.
func (rt *Runtime) canRead(reader *Runner, hold bookkeeping.Hold, axis spec.Axis) bool {
	for _, id := range rt.store.IDs(hold) {
		owner := rt.tensors.Origin(id).Runner
		if owner != nil && owner != reader || owner == nil && axis != 0 {
			return false
		}
	}
	return axis == 0 || reader != nil
}

// canSendNow reports whether a signal can skip the outbox. If so, rt.ids has its readable ids.
func (r *request) canSendNow(hold bookkeeping.Hold, axis spec.Axis) bool {
	return axis == 0 && len(r.outbox) == 0 && !r.failed && r.rt.findReadable(hold)
}

// findReadable lists in rt.ids the ids by which others can read a hold's tensors,
// and reports whether all are staged.
func (rt *Runtime) findReadable(hold bookkeeping.Hold) bool {
	rt.ids = rt.ids[:0]
	for _, id := range rt.store.IDs(hold) {
		id = rt.tensors.readable(id)
		if id == 0 {
			return false
		}
		rt.ids = append(rt.ids, id)
	}
	return true
}

func (r *request) output(result *spec.Result, loops *wire.Indices, ids []bookkeeping.ID) {
	if r.ticket != nil && !r.ticket.ended && !r.failed {
		r.rt.host.Output(r.ticket, result, *loops, ids)
	}
}

// send puts a letter behind the request's earlier ones.
func (r *request) send(m mail) {
	r.outbox = append(r.outbox, m)
	r.markDirty()
}

// flush sends a request's letters, up to the first whose tensors are not staged.
func (r *request) flush() {
	sent := 0
	for sent < len(r.outbox) && r.trySend(r.outbox[sent]) {
		sent++
	}
	r.outbox = slices.Delete(r.outbox, 0, sent)
}

func (r *request) trySend(m mail) bool {
	if r.failed {
		r.rt.release(&m.hold)
		return true
	}
	if !r.rt.findReadable(m.hold) {
		return false
	}
	original := m.hold
	defer r.rt.release(&original)
	if m.cut.axis != 0 {
		var err error
		m.hold, m.Shard.Shapes, err = r.rt.tensors.slice(r.holder, r.rt.ids, m.cut, m.Shard.Part > 0, r.rt.now)
		if err != nil {
			r.fail(invalidf("the sharded signal %q: %v", m.signal, err))
			return true
		}
	} else if original != 0 {
		m.hold = r.hold(r.rt.ids)
	}
	if m.peer == r.rt.self {
		r.rt.handle(m)
	} else {
		r.rt.postTensors(m.peer, &m.Letter, r.rt.store.IDs(m.hold))
		r.rt.release(&m.hold)
	}
	return true
}

// urgency is how soon an output must be staged.
type urgency uint8

const (
	never urgency = iota
	onStop
	atOnce
)

// planOutput says, before a task runs, when one of its outputs must leave the runner,
// and whether the runner must keep it. What is kept can still be asked for later.
func (r *request) planOutput(runner *Runner, out *spec.Output, loops *wire.Indices) (stage urgency, keep bool) {
	ro := r.routing
	from, rank := ro.groupOf(out.Node), ro.rankIn(out.Node)
	toward := func(to []spec.WorkerID, reader *Runner) {
		for j := range to {
			if !feeds(from, rank, to, j, out.Axis) {
				continue
			}
			if to[j] == r.rt.self && reader == runner && (out.Axis == 0 || slices.Equal(from, to)) {
				keep = true
			} else {
				stage = atOnce
			}
		}
	}
	for _, slot := range out.Slots {
		if !slot.Back || !isLast(slot.Loop, loops) {
			toward(ro.groupOf(slot.Node), r.rt.runners[slot.Node.NameID])
		}
	}
	for _, s := range out.Streams {
		toward(ro.groups[s.Stage.Index], r.rt.runners[s.Reader])
	}
	if len(out.Results) > 0 {
		toward(r.conductor, nil)
	}
	for _, cache := range out.Caches {
		later, kept := r.planOutput(runner, cache, loops)
		if !cache.Accumulates && !isLast(cache.Loop, loops) {
			later, kept = min(later, onStop), kept || later != never
		}
		stage, keep = max(stage, later), keep || kept
	}
	return stage, keep || len(out.Persists) > 0
}

func isLast(loop *spec.Loop, loops *wire.Indices) bool {
	return loops.At[len(loop.Chain)-1]+1 >= loop.Max
}

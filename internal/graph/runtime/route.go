package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// route is the way of a signal from one group to another.
type route struct {
	from, to []spec.WorkerID
	axis     spec.Axis
	reader   *Runner // that reads it on this worker, if any does
	signal   string
}

// emit sends a member's output along all its edges, each with a hold of its own.
// The last may take over the safety hold.
func (rt *Runtime) emit(ws *walkState, out *spec.Output, in *spec.Loop, safety *bookkeeping.Hold) {
	r, ro, hold := ws.request, ws.request.routing, *safety
	l := &rt.emitting
	l.Request, l.Walk, l.Pass, l.Count = r.handle, uint32(ws.walk.Index), ws.pass, 0
	way := route{from: ro.groupOf(out.Node), axis: out.Axis, signal: out.Name}
	for _, result := range out.Results {
		l.Kind, l.Index, l.Loops = wire.LetterResult, uint32(result.Index), ws.indices(in)
		way.to, way.reader = r.conductor, nil
		rt.dispatch(r, l, hold, &way)
	}
	for _, s := range out.Streams {
		if count := len(rt.store.IDs(hold)); count > 0 {
			l.Kind, l.Index, l.Loops, l.Count = wire.LetterItems, uint32(s.Index), wire.Indices{}, r.streams[s.Index].sent
			r.streams[s.Index].sent += uint64(count)
			way.to, way.reader = ro.groups[s.Stage.Index], rt.runners[s.Reader]
			rt.dispatch(r, l, hold, &way)
		}
	}
	for _, name := range out.Persists {
		rt.persist(r, signal{ws.walk.Partition.Index, name}, persisted{hold, way.from, out.Axis})
	}
	for _, cache := range out.Caches {
		ws.caches[cache.Index] = append(ws.caches[cache.Index], rt.share(r, hold))
	}
	for i, slot := range out.Slots {
		when := due
		if slot.Back && ws.ending(in) {
			continue
		}
		if slot.Back {
			when = next
		}
		way.to, way.reader = ro.groupOf(slot.Node), rt.runners[slot.Node.NameID]
		if slot.Node.Stage != out.Node.Stage || !rt.canRead(&way, hold) {
			l.Kind, l.Index, l.Loops, l.Count = wire.LetterEdge, uint32(slot.Index), ws.indices(in), 0
			if slot.Back {
				l.Loops.At[l.Loops.Depth-1]++
			}
			rt.dispatch(r, l, hold, &way)
		} else if i == len(out.Slots)-1 { // within a stage, each rank feeds itself
			rt.ingest(ws, slot, when, safety)
		} else {
			rt.ingest(ws, slot, when, new(rt.share(r, hold)))
		}
	}
}

// dispatch gives each rank of the destination its share of a signal.
func (rt *Runtime) dispatch(r *request, l *wire.Letter, hold bookkeeping.Hold, way *route) {
	rank := slices.Index(way.from, rt.self)
	for j, to := range way.to {
		c, part, parts, ok := feeds(way.from, rank, way.to, j, way.axis)
		if !ok {
			continue
		}
		if to == rt.self && l.Kind != wire.LetterResult && rt.canRead(way, hold) {
			rt.arrive(r, mail{Letter: *l, peer: to, hold: rt.share(r, hold)})
			continue
		}
		if way.axis == 0 && len(r.outbox) == 0 && !r.broken && rt.findReadable(hold) && rt.handOver(r, to, l) {
			continue
		}
		m := mail{Letter: *l, peer: to, hold: rt.share(r, hold), cut: c, signal: way.signal}
		m.Shard = wire.Shard{Part: uint32(part), Parts: uint32(parts)}
		for _, id := range rt.store.IDs(hold) {
			if rt.tensors.readable(id) == 0 {
				o := rt.tensors.Origin(id)
				o.Runner.want(o.Resident, id)
			}
		}
		rt.send(r, m)
	}
}

// canRead reports whether this worker's reader can take the tensors as they are.
func (rt *Runtime) canRead(way *route, hold bookkeeping.Hold) bool {
	if way.axis != 0 && len(way.from) != len(way.to) {
		return false
	}
	for _, id := range rt.store.IDs(hold) {
		keeper := rt.tensors.Origin(id).Runner
		if keeper != nil && keeper != way.reader || keeper == nil && way.axis != 0 {
			return false
		}
	}
	return way.axis == 0 || way.reader != nil && slices.Equal(way.from, way.to)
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

// handOver gives rt.ids to another worker or to the client, and reports whether they were for one of those.
func (rt *Runtime) handOver(r *request, to spec.WorkerID, l *wire.Letter) bool {
	if to != rt.self {
		rt.letter = *l
		rt.host.Post(to, &rt.letter, rt.ids)
	} else if l.Kind == wire.LetterResult {
		rt.output(r, l, rt.ids)
	}
	return to != rt.self || l.Kind == wire.LetterResult
}

func (rt *Runtime) output(r *request, l *wire.Letter, ids []bookkeeping.ID) {
	if r.ticket != nil && !r.ticket.ended && !r.broken {
		rt.host.Output(r.ticket, rt.graph.Results[l.Index], l.Loops, ids)
	}
}

// send puts a letter behind the request's earlier ones.
func (rt *Runtime) send(r *request, m mail) {
	r.outbox = append(r.outbox, m)
	rt.touch(r)
}

// flush sends a request's letters, up to the first whose tensors are not staged.
func (rt *Runtime) flush(r *request) {
	sent := 0
	for sent < len(r.outbox) && rt.sendOff(r, r.outbox[sent]) {
		sent++
	}
	r.outbox = slices.Delete(r.outbox, 0, sent)
}

func (rt *Runtime) sendOff(r *request, m mail) bool {
	if r.broken {
		rt.release(&m.hold)
		return true
	}
	if !rt.findReadable(m.hold) {
		return false
	}
	original := m.hold
	defer rt.release(&original)
	if m.cut.axis != 0 {
		var err error
		m.hold, m.Shard.Shapes, err = rt.tensors.slice(r.holder, rt.ids, m.cut, m.Shard.Part > 0, rt.now)
		if err != nil {
			rt.fail(r, wire.Errorf(wire.Invalid, "the sharded signal %q: %v", m.signal, err))
			return true
		}
	} else if original != 0 {
		m.hold = rt.store.Hold(r.holder, rt.now, rt.ids)
	}
	if m.peer == rt.self {
		rt.open(m)
	} else {
		rt.letter = m.Letter
		rt.host.Post(m.peer, &rt.letter, rt.store.IDs(m.hold))
		rt.release(&m.hold)
	}
	return true
}

// need is how soon an output must be staged.
type need uint8

const (
	never need = iota
	onStop
	atOnce
)

// fate says, before a task runs, when one of its outputs must leave the runner,
// and whether the runner must keep it. What is kept can still be asked for later.
func (rt *Runtime) fate(r *request, runner *Runner, out *spec.Output, loops *wire.Indices) (stage need, keep bool) {
	ro := r.routing
	from, rank := ro.groupOf(out.Node), ro.rankIn(out.Node)
	toward := func(to []spec.WorkerID, reader *Runner) {
		for j := range to {
			if _, _, _, ok := feeds(from, rank, to, j, out.Axis); !ok {
				continue
			} else if to[j] == rt.self && reader == runner && (out.Axis == 0 || slices.Equal(from, to)) {
				keep = true
			} else {
				stage = atOnce
			}
		}
	}
	for _, slot := range out.Slots {
		if !slot.Back || !isLast(slot.Loop, loops) {
			toward(ro.groupOf(slot.Node), rt.runners[slot.Node.NameID])
		}
	}
	for _, s := range out.Streams {
		toward(ro.groups[s.Stage.Index], rt.runners[s.Reader])
	}
	if len(out.Results) > 0 {
		toward(r.conductor, nil)
	}
	for _, cache := range out.Caches {
		later, kept := rt.fate(r, runner, cache, loops)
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

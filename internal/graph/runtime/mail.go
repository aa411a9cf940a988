package runtime

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// mail is a letter with its tensors, on its way in or out.
type mail struct {
	wire.Letter
	peer spec.WorkerID // who sent it, or is to get it
	hold bookkeeping.Hold

	// Of one on its way out.
	cut    cut
	signal string
}

// Receive takes a letter from another worker, with live ids. An error says that
// the letter makes no sense for this graph.
func (rt *Runtime) Receive(from spec.WorkerID, l *wire.Letter, ids []bookkeeping.ID) error {
	if !l.Kind.Known() {
		return nil
	}
	if !valid(rt.graph, from, l) {
		return invalidf("a letter of kind %d does not fit graph %q", l.Kind, rt.graph.Name)
	}
	m := mail{Letter: *l, peer: from}
	m.Body = bytes.Clone(l.Body)
	if carriesTensors(l.Kind) {
		m.hold = rt.store.Hold(rt.holder, rt.now, ids)
	}
	rt.handle(m)
	return nil
}

// Undeliverable fails the request of a letter whose tensors could not be had.
func (rt *Runtime) Undeliverable(h wire.Handle, why wire.Error) {
	if r := rt.requests[h]; r != nil {
		r.fail(why)
	} else if int(h.Conductor) < len(rt.workers) {
		rt.post(spec.WorkerID(h.Conductor), &wire.Letter{Kind: wire.LetterFail, Request: h, Error: why})
	}
}

// KeepsOrder reports whether a letter must stay behind its request's earlier ones.
// The others may overtake them, as they do an outbox.
func KeepsOrder(kind wire.LetterKind) bool {
	return carriesTensors(kind) || kind == wire.LetterVerdict || kind == wire.LetterStop || kind == wire.LetterDone
}

func carriesTensors(kind wire.LetterKind) bool {
	return kind == wire.LetterEdge || kind == wire.LetterItems || kind == wire.LetterResult
}

// valid checks every number that will be used as an index.
func valid(g *spec.Graph, from spec.WorkerID, l *wire.Letter) bool {
	if int(l.Walk) >= len(g.Walks) || int(l.Request.Conductor) >= len(g.Workers) {
		return false
	}
	if l.Shard.Parts > 0 && (l.Shard.Part >= l.Shard.Parts || !carriesTensors(l.Kind)) {
		return false
	}
	onlyFromConductor := l.Kind >= wire.LetterAdmit && l.Kind <= wire.LetterRemove
	if onlyFromConductor && l.Request.Conductor != uint32(from) {
		return false
	}
	walk, index, depth := g.Walks[l.Walk], int(l.Index), int(l.Loops.Depth)
	switch l.Kind {
	case wire.LetterRoster:
		return len(l.Body) == len(g.Workers) && (len(l.Numbers) == 0 || slices.Max(l.Numbers) < uint64(len(g.Names)))
	case wire.LetterAdmit:
		fits := func(replica uint64, s *spec.Stage) bool { return replica < uint64(len(s.Replicas)) }
		return len(l.Body) <= wire.MaxParams && slices.EqualFunc(l.Numbers, g.Stages, fits)
	case wire.LetterFeed:
		return index < len(walk.Inputs)
	case wire.LetterStart, wire.LetterDone:
		return len(l.Numbers) == len(walk.Feeds)
	case wire.LetterClose, wire.LetterItems:
		return index < len(g.Streams)
	case wire.LetterResult:
		return index < len(g.Results) && validReport(g, l.Numbers)
	case wire.LetterCounts:
		return validReport(g, l.Numbers)
	case wire.LetterResource:
		return validResource(g, l)
	case wire.LetterFail:
		return l.Error.Code != ""
	case wire.LetterEdge:
		return index < len(walk.Slots) && depth == len(walk.Slots[index].Loop.Chain)
	case wire.LetterVerdict:
		return index > 0 && index < len(walk.Loops) && depth == len(walk.Loops[index].Chain)
	case wire.LetterStop:
		return index > 0 && index < len(walk.Loops) && depth < len(walk.Loops[index].Chain)
	case wire.LetterGo:
		return index < len(g.Nodes)
	}
	return true
}

// post sends a letter that has no tensors, ahead of any outbox.
func (rt *Runtime) post(to spec.WorkerID, l *wire.Letter) {
	if to == rt.self {
		rt.inbox = append(rt.inbox, mail{Letter: *l, peer: to})
	} else {
		rt.postTensors(to, l, nil)
	}
}

// postTensors sends a letter to another worker. The Host gets a copy, so that the caller's stays on its stack.
func (rt *Runtime) postTensors(to spec.WorkerID, l *wire.Letter, ids []bookkeeping.ID) {
	var counts []uint64
	if KeepsOrder(l.Kind) || l.Kind == wire.LetterStart || l.Kind == wire.LetterClose || l.Kind == wire.LetterFail {
		if r := rt.requests[l.Request]; r != nil {
			counts = r.postUsage(to, l.Kind)
		}
	}
	rt.letter = *l
	if counts != nil {
		rt.letter.Numbers = counts
	}
	rt.host.Post(to, &rt.letter, ids)
}

// postUsage sends what must reach a worker no later than the request's next letter, which is of the given kind.
// It returns the counts that the letter itself is to carry.
func (r *request) postUsage(to spec.WorkerID, next wire.LetterKind) []uint64 {
	r.postResources(to)
	if next == wire.LetterResult {
		return r.counts.report()
	}
	if (next == wire.LetterDone || next == wire.LetterFail) && len(r.counts.unreported) > 0 {
		r.rt.post(to, &wire.Letter{Kind: wire.LetterCounts, Request: r.handle, Numbers: r.counts.report()})
	}
	return nil
}

func (rt *Runtime) postAll(to []spec.WorkerID, l *wire.Letter) {
	for _, w := range to {
		rt.post(w, l)
	}
}

// handle gives a letter to the worker, ticket or request that it is for.
func (rt *Runtime) handle(m mail) {
	switch m.Kind {
	case wire.LetterRoster:
		rt.workers[m.peer].handleRoster(&m.Letter)
	case wire.LetterLeft: // the worker is still linked, but has the instance no more
		rt.superseded = true
		why := wire.Errorf(wire.Closed, "graph %q was removed from worker %q", rt.graph.Name, rt.workerName(m.peer))
		rt.Unlinked(m.peer, why)
	case wire.LetterAdmit:
		rt.workers[m.peer].handleAdmit(&m.Letter)
	case wire.LetterDone, wire.LetterFail, wire.LetterRemoved:
		if t := rt.conductor.tickets[m.Request]; t != nil {
			t.handleReport(m.peer, &m.Letter)
		}
	case wire.LetterTake, wire.LetterGo, wire.LetterGave, wire.LetterDefer, wire.LetterSettle, wire.LetterLast:
		rt.lineage.orders++
		rt.workers[m.peer].orders = append(rt.workers[m.peer].orders, leaderOrder{m.Letter, rt.lineage.orders})
	default:
		if r := rt.requests[m.Request]; r != nil {
			if m.Kind == wire.LetterResult || m.Kind == wire.LetterCounts {
				r.counts.addReport(m.Numbers)
			}
			rt.store.Transfer(m.hold, r.holder)
			r.arrive(m)
		} else if conductor := &rt.workers[m.Request.Conductor]; conductor.mayAdmit(m.Request) {
			conductor.early = append(conductor.early, m)
		} else {
			rt.release(&m.hold)
		}
	}
}

// arrive delivers a letter to its request, or parks it.
func (r *request) arrive(m mail) {
	if m.Shard.Parts > 1 || r.timingOf(&m.Letter) == early {
		r.parked = append(r.parked, m)
		r.markDirty()
	} else {
		r.deliver(m)
	}
}

// deliver acts on a letter that is not early, and owns its hold.
func (r *request) deliver(m mail) {
	l, walk := &m.Letter, r.rt.graph.Walks[m.Walk]
	ws := &r.walks[walk.Partition.Index]
	switch when := r.timingOf(l); {
	case when == late, m.Shard.Parts > 1 && !r.joinShards(&m):
	case l.Kind == wire.LetterEdge:
		ws.ingest(walk.Slots[l.Index], when, &m.hold)
	case l.Kind == wire.LetterVerdict:
		ws.handleVerdict(walk.Loops[l.Index], l.Flag)
	case l.Kind == wire.LetterStop:
		ws.stopFromOutside(walk.Loops[l.Index], l.Loops)
	case l.Kind == wire.LetterItems, l.Kind == wire.LetterClose:
		r.handleItems(l, m.hold)
	case l.Kind == wire.LetterStart:
		r.startWalk(ws, l)
	case l.Kind == wire.LetterFeed:
		r.feed(l)
	case l.Kind == wire.LetterUnpersist:
		r.unpersist(signalOf(l, walk, string(l.Body)))
	case l.Kind == wire.LetterRemove:
		r.beginRemoval(l.Flag)
	case l.Kind == wire.LetterResource:
		r.handleResource(l)
	case l.Kind == wire.LetterResult:
		r.output(r.rt.graph.Results[l.Index], &l.Loops, r.rt.store.IDs(m.hold))
	}
	r.rt.release(&m.hold)
}

// timing is how a letter's pass and iteration compare with its request's.
type timing int8

const (
	late timing = iota - 1
	due
	early
	next // it is for the next iteration, and has a slot to wait in
)

func (r *request) timingOf(l *wire.Letter) timing {
	switch l.Kind {
	case wire.LetterItems:
		return compare(l.Count, r.streams[l.Index].received())
	case wire.LetterEdge, wire.LetterVerdict, wire.LetterStop:
	default:
		return due
	}
	walk := r.rt.graph.Walks[l.Walk]
	ws := &r.walks[walk.Partition.Index]
	if t := compare(l.Pass, ws.pass); t != due {
		return t
	}
	if !ws.active || ws.walk != walk {
		return late
	}
	var chain []*spec.Loop
	back := false
	switch l.Kind {
	case wire.LetterEdge:
		chain, back = walk.Slots[l.Index].Loop.Chain, walk.Slots[l.Index].Back
	case wire.LetterVerdict:
		chain = walk.Loops[l.Index].Chain
	}
	for i, loop := range chain {
		switch ls, index := &ws.loops[loop.Index], l.Loops.At[i]; {
		case ls.ended:
			return late
		case back && i == len(chain)-1 && index == ls.index()+1:
			return next
		case index != ls.index():
			return compare(index, ls.index())
		}
	}
	return due
}

// compare gives late, due or early, whose values are those of cmp.Compare.
func compare[T cmp.Ordered](letter, request T) timing { return timing(cmp.Compare(letter, request)) }

// siblings reports whether two letters are parts of one sharded signal.
func siblings(a, b *mail) bool {
	return a.Kind == b.Kind && a.Walk == b.Walk && a.Pass == b.Pass && a.Index == b.Index &&
		a.Loops == b.Loops && a.Count == b.Count && a.Shard.Parts == b.Shard.Parts
}

// hasAllShards reports whether a parked part is the first, and all its siblings have come.
func (r *request) hasAllShards(m *mail) bool {
	if m.Shard.Part != 0 {
		return false
	}
	found := uint32(0)
	for i := range r.parked {
		if siblings(m, &r.parked[i]) {
			found++
		}
	}
	return found >= m.Shard.Parts
}

// joinShards takes the parked siblings of a first part, and lists each tensor's rows in rank order.
func (r *request) joinShards(first *mail) bool {
	parts, agree := make([]bookkeeping.Hold, first.Shard.Parts), true
	parts[0] = first.hold
	count := len(r.rt.store.IDs(first.hold))
	r.parked = slices.DeleteFunc(r.parked, func(m mail) bool {
		if !siblings(first, &m) {
			return false
		}
		parts[m.Shard.Part] = m.hold
		agree = agree && m.Shard.Shapes == first.Shard.Shapes
		return true
	})
	differs := func(h bookkeeping.Hold) bool { return h == 0 || len(r.rt.store.IDs(h)) != count }
	if !agree || slices.ContainsFunc(parts, differs) {
		signal := describe(r.rt.graph, &first.Letter)
		r.fail(invalidf("the ranks that make %s gave shards of different shapes or types", signal))
		return false
	}
	r.rt.ids = r.rt.ids[:0]
	for i := range count {
		for _, part := range parts {
			r.rt.ids = append(r.rt.ids, r.rt.store.IDs(part)[i])
		}
	}
	first.hold = r.hold(r.rt.ids)
	r.rt.releaseAll(parts)
	return true
}

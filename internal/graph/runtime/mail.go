package runtime

import (
	"bytes"
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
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
	if !rt.valid(from, l) {
		return wire.Errorf(wire.Invalid, "a letter of kind %d does not fit graph %q", l.Kind, rt.graph.Name)
	}
	m := mail{Letter: *l, peer: from}
	m.Body = bytes.Clone(l.Body)
	if carriesTensors(l.Kind) {
		m.hold = rt.store.Hold(rt.holder, rt.now, ids)
	}
	rt.open(m)
	return nil
}

// Undeliverable fails the request of a letter whose tensors could not be had.
func (rt *Runtime) Undeliverable(h wire.Handle, why wire.Error) {
	if r := rt.requests[h]; r != nil {
		rt.fail(r, why)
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
func (rt *Runtime) valid(from spec.WorkerID, l *wire.Letter) bool {
	g := rt.graph
	walk, ok := at(g.Walks, l.Walk)
	if !ok || int(l.Request.Conductor) >= len(g.Workers) {
		return false
	}
	if l.Shard.Parts > 0 && (l.Shard.Part >= l.Shard.Parts || !carriesTensors(l.Kind)) {
		return false
	}
	onlyFromConductor := l.Kind >= wire.LetterAdmit && l.Kind <= wire.LetterRemove
	if onlyFromConductor && l.Request.Conductor != uint32(from) {
		return false
	}
	index, depth := int(l.Index), int(l.Loops.Depth)
	switch l.Kind {
	case wire.LetterRoster:
		return len(l.Body) == len(g.Workers) && !slices.ContainsFunc(l.Numbers, func(name uint64) bool { return name >= uint64(len(g.Names)) })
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
		return index < len(g.Results)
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
		rt.letter = *l // so that the caller's stays on its stack
		rt.host.Post(to, &rt.letter, nil)
	}
}

func (rt *Runtime) postAll(to []spec.WorkerID, l *wire.Letter) {
	for _, w := range to {
		rt.post(w, l)
	}
}

// open hands a letter to whatever it is for.
func (rt *Runtime) open(m mail) {
	switch m.Kind {
	case wire.LetterRoster:
		rt.readRoster(m.peer, &m.Letter)
	case wire.LetterLeft:
		rt.left(m.peer)
	case wire.LetterAdmit:
		rt.admitted(&m.Letter)
	case wire.LetterDone, wire.LetterFail, wire.LetterRemoved:
		if t := rt.tickets[m.Request]; t != nil {
			rt.reported(t, m.peer, &m.Letter)
		}
	case wire.LetterTake, wire.LetterGo, wire.LetterDefer, wire.LetterSettle, wire.LetterLast:
		rt.lineage.orders++
		rt.workers[m.peer].orders = append(rt.workers[m.peer].orders, directive{m.Letter, rt.lineage.orders})
	default:
		if r := rt.requests[m.Request]; r != nil {
			rt.store.Transfer(m.hold, r.holder)
			rt.arrive(r, m)
		} else if conductor := &rt.workers[m.Request.Conductor]; conductor.mayAdmit(m.Request) {
			conductor.early = append(conductor.early, m)
		} else {
			rt.release(&m.hold)
		}
	}
}

// arrive delivers a letter to its request, or parks it.
func (rt *Runtime) arrive(r *request, m mail) {
	if m.Shard.Parts > 1 || rt.due(r, &m.Letter) == early {
		r.parked = append(r.parked, m)
		rt.touch(r)
	} else {
		rt.deliver(r, m)
	}
}

// deliver acts on a letter that is not early, and owns its hold.
func (rt *Runtime) deliver(r *request, m mail) {
	l, walk := &m.Letter, rt.graph.Walks[m.Walk]
	ws := &r.walks[walk.Partition.Index]
	switch when := rt.due(r, l); {
	case when == late, m.Shard.Parts > 1 && !rt.join(r, &m):
	case l.Kind == wire.LetterEdge:
		rt.ingest(ws, walk.Slots[l.Index], when, &m.hold)
	case l.Kind == wire.LetterVerdict:
		rt.hear(ws, walk.Loops[l.Index], l.Flag)
	case l.Kind == wire.LetterStop:
		ws.stopFromOutside(walk.Loops[l.Index], l.Loops)
	case l.Kind == wire.LetterItems, l.Kind == wire.LetterClose:
		rt.stream(r, l, m.hold)
	case l.Kind == wire.LetterStart:
		rt.start(r, ws, l)
	case l.Kind == wire.LetterFeed:
		rt.feed(r, l)
	case l.Kind == wire.LetterUnpersist:
		rt.unpersist(r, signalOf(l, walk, string(l.Body)))
	case l.Kind == wire.LetterRemove:
		rt.doom(r, l.Flag)
	case l.Kind == wire.LetterResult:
		rt.output(r, l, rt.store.IDs(m.hold))
	}
	rt.release(&m.hold)
}

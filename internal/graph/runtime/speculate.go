package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// outlook is the point from which a task's inputs are seen: now, or once a
// running task has completed.
type outlook struct {
	loops wire.Indices
	after *nodeState // whose running task is assumed to give its outputs
	back  *spec.Loop // which is assumed to count up then, if any is
}

// input finds an input's holds, or the promise of it. Its LastReader does not yet count other holds.
func (o *outlook) input(rt *Runtime, ns *nodeState, in *spec.Input) (_ wire.Input, _ []bookkeeping.Hold, ok bool) {
	if in.Stream != nil {
		s := &ns.ws.request.streams[in.Stream.Index]
		ch, ok := s.peek(in.Stream, s.cursor)
		if o.after == ns {
			if ch.final {
				return wire.Input{}, nil, false
			}
			ch, ok = s.peek(in.Stream, ch.after)
		}
		if !ok {
			return wire.Input{}, nil, false
		}
		input := wire.Input{Final: ch.final, Overlap: ch.overlap, LastReader: ch.after.start == ch.to}
		return input, s.items[ch.from-s.start : ch.to-s.start], true
	}
	slot := slotFor(in, &o.loops)
	holds, which := ns.ws.slots[slot.Index][:], current
	if o.back != nil && slot.Loop == o.back {
		which = upcoming
	}
	if o.after != nil && slot.From != nil && slot.From.Loop == nil && slot.From.Node == o.after.node && slot.Back == (o.back != nil) {
		last := !slot.Held && rt.readsAlone(slot)
		return wire.Input{Run: o.after.task.run, Output: uint32(slot.From.Index), LastReader: last}, nil, true
	}
	return wire.Input{LastReader: !slot.Held}, holds[which : which+1], holds[which] != 0
}

// readsAlone reports whether nothing but an edge needs the tensors that its runner keeps for it.
// Readers in other processes do not count, since their copy is staged with the step.
func (rt *Runtime) readsAlone(edge *spec.Slot) bool {
	out, runner := edge.From, rt.runners[edge.Node.NameID]
	otherEdge := func(s *spec.Slot) bool { return s != edge && rt.runners[s.Node.NameID] == runner }
	stream := func(s *spec.Stream) bool { return rt.runners[s.Reader] == runner }
	return len(out.Persists)+len(out.Caches) == 0 &&
		!slices.ContainsFunc(out.Slots, otherEdge) && !slices.ContainsFunc(out.Streams, stream)
}

// lookAhead returns the outlook from a running node along one of its edges, if
// the node at the other end would then have all its inputs.
func (rt *Runtime) lookAhead(source *nodeState, edge *spec.Slot) (target *nodeState, view outlook, ok bool) {
	ws := source.ws
	target, view = &ws.nodes[edge.Node.Index], outlook{loops: ws.indices(edge.Node.Loop), after: source}
	if edge.Back {
		view.back = edge.Loop
		view.loops.At[view.loops.Depth-1]++
	}
	if target.ahead != nil || target != source && (target.done != edge.Back || target.task != nil || target.link.Listed()) {
		return nil, view, false
	}
	promised := false
	for _, in := range edge.Node.Inputs {
		input, _, there := view.input(rt, target, in)
		if !there {
			return nil, view, false
		}
		promised = promised || input.Run != 0
	}
	return target, view, promised
}

// speculate builds the step after a running one, unless other work is ready.
func (rt *Runtime) speculate(r *Runner, running *step) {
	for _, edge := range running.node.Ahead {
		if rt.runners[edge.Node.NameID] != r || rt.scan(r, edge.Node) != nil {
			continue
		}
		s := rt.newStep(r, edge.Node)
		rt.pop(s) // first, so that those in the running step cannot keep newcomers out for ever
		for _, t := range running.tasks {
			source := t.state
			if source == nil || source.task != t || t.request.broken || t.request.doomed {
				continue
			}
			if edge.Back && source.ws.ending(edge.Loop) || rt.isFull(s) {
				continue
			}
			if target, view, ok := rt.lookAhead(source, edge); ok {
				rt.takeAhead(s, target, view)
			}
		}
		if len(s.tasks) > 0 {
			rt.launch(s)
			return
		}
		rt.spareSteps = append(rt.spareSteps, s)
	}
}

func (rt *Runtime) takeAhead(s *step, target *nodeState, view outlook) {
	rt.counters.speculated++
	target.ahead = rt.addTask(s, target, view)
}

// discardAhead drops a speculative task's result, now or when it comes.
func (rt *Runtime) discardAhead(ns *nodeState) {
	if t := ns.ahead; t != nil {
		rt.counters.discarded++
		ns.ahead, t.state = nil, nil
		if t.settled {
			rt.recycle(t)
		}
	}
}

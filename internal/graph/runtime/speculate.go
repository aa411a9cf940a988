package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// inputView is the point from which a task's inputs are seen: now, or once a
// running task has completed.
type inputView struct {
	loops wire.Indices
	after *nodeState // whose running task is assumed to give its outputs
	back  *spec.Loop // which is assumed to count up then, if any is
}

// chunk returns the items of a stream's next chunk, if they are there, and describes it in input.
// Its LastReader does not yet count other holds.
func (o *inputView) chunk(ns *nodeState, policy *spec.Stream, input *wire.Input) (_ []bookkeeping.Hold, ok bool) {
	s := &ns.ws.request.streams[policy.Index]
	ch, ok := s.peek(policy, s.cursor)
	if o.after == ns {
		if ch.final {
			return nil, false
		}
		ch, ok = s.peek(policy, ch.after)
	}
	if !ok {
		return nil, false
	}
	input.Final, input.Overlap = ch.final, ch.overlap
	// A stream outlives its reader's loop, so the chunk of a speculative task that is dropped is read again.
	input.LastReader = o.after == nil && ch.after.start == ch.to
	return s.items[ch.from-s.start : ch.to-s.start], true
}

// value returns the hold that waits in a slot, or 0.
func (o *inputView) value(slot *spec.Slot, state *slotState) bookkeeping.Hold {
	if o.back != nil && slot.Loop == o.back {
		return state[upcoming]
	}
	return state[current]
}

// promises reports whether the running task will fill a slot.
func (o *inputView) promises(slot *spec.Slot) bool {
	return o.after != nil && slot.From != nil && slot.From.Loop == nil &&
		slot.From.Node == o.after.node && slot.Back == (o.back != nil)
}

// readsAlone reports whether nothing but an edge needs the tensors that its runner keeps for it.
// Readers in other processes do not count, since their copy is staged with the step.
func readsAlone(runners []*Runner, edge *spec.Slot) bool {
	out, runner := edge.From, runners[edge.Node.NameID]
	otherEdge := func(s *spec.Slot) bool { return s != edge && runners[s.Node.NameID] == runner }
	stream := func(s *spec.Stream) bool { return runners[s.Reader] == runner }
	return len(out.Persists)+len(out.Caches) == 0 &&
		!slices.ContainsFunc(out.Slots, otherEdge) && !slices.ContainsFunc(out.Streams, stream)
}

// lookAhead returns the outlook from a running node along one of its edges, if
// the node at the other end would then have all its inputs.
func (ns *nodeState) lookAhead(edge *spec.Slot) (target *nodeState, view inputView, ok bool) {
	ws := ns.ws
	target, view = &ws.nodes[edge.Node.Index], inputView{loops: *ws.indices(edge.Node.Loop), after: ns}
	if edge.Back {
		view.back = edge.Loop
		view.loops.At[view.loops.Depth-1]++
	}
	if target.ahead != nil || target != ns && (target.done != edge.Back || target.task != nil || target.link.Listed()) {
		return nil, view, false
	}
	promised := false
	for _, in := range edge.Node.Inputs {
		if in.Stream != nil {
			if _, there := view.chunk(target, in.Stream, new(wire.Input)); !there {
				return nil, view, false
			}
		} else if slot := slotFor(in, &view.loops); view.promises(slot) {
			promised = true
		} else if view.value(slot, &ws.slots[slot.Index]) == 0 {
			return nil, view, false
		}
	}
	return target, view, promised
}

// speculate builds the step after a running one, unless other work is ready.
func (r *Runner) speculate(running *step) {
	for _, edge := range running.node.Ahead {
		if r.rt.runners[edge.Node.NameID] != r || r.nextNode(edge.Node) != nil {
			continue
		}
		s := r.newStep(edge.Node)
		s.fill() // first, so that those in the running step cannot keep newcomers out for ever
		for _, t := range running.tasks {
			source := t.state
			if source == nil || source.task != t || t.request.failed || t.request.removing {
				continue
			}
			if edge.Back && source.ws.ending(edge.Loop) || s.isFull() {
				continue
			}
			if target, view, ok := source.lookAhead(edge); ok {
				s.takeAhead(target, &view)
			}
		}
		if len(s.tasks) > 0 {
			s.launch()
			return
		}
		r.rt.spareSteps = append(r.rt.spareSteps, s)
	}
}

func (s *step) takeAhead(target *nodeState, view *inputView) {
	s.rt.counters.speculated++
	target.ahead = s.addTask(target, view)
}

// discardAhead drops a speculative task's result, now or when it comes.
func (ns *nodeState) discardAhead() {
	if t := ns.ahead; t != nil {
		ns.ws.rt.counters.discarded++
		ns.ahead, t.state = nil, nil
		if t.settled {
			ns.ws.rt.recycle(t)
		}
	}
}

package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// leaderOrder is a leader's letter, numbered in order of arrival across the lineage.
type leaderOrder struct {
	wire.Letter
	arrival uint64
}

// lead announces a step to the followers, if its node runs in a group.
func (s *step) lead() {
	s.followers = s.tasks[0].request.routing.groupOf(s.node)[1:]
	if len(s.followers) == 0 {
		return
	}
	for _, t := range s.tasks {
		pass := t.request.walks[s.node.Walk.Partition.Index].pass
		take := wire.Letter{Kind: wire.LetterTake, Request: t.request.handle, Pass: pass, Loops: t.loops}
		take.Flag = t.state != nil && t.state.ahead == t
		s.rt.postAll(s.followers, &take)
	}
	s.rt.postAll(s.followers, &wire.Letter{Kind: wire.LetterGo, Index: uint32(s.node.ID), Count: s.number})
}

// tellSettled lets the followers use their results of a step. They wait for this,
// since a step that the leader has built ahead needs the state from before.
func (s *step) tellSettled() {
	if len(s.followers) == 0 {
		return
	}
	for i, t := range s.tasks {
		for j, out := range s.node.Outputs {
			if t.outcome == wire.TaskDone && streamOf(out) != nil {
				gave := wire.Letter{Kind: wire.LetterGave, Pass: uint32(i), Index: uint32(j), Count: t.outputs[j].count}
				s.rt.postAll(s.followers, &gave)
			}
		}
	}
	for _, t := range s.tasks {
		if failed := t.outcome == wire.TaskFailed; failed || t.outcome == wire.TaskNotYet {
			s.rt.postAll(s.followers, &wire.Letter{Kind: wire.LetterDefer, Request: t.request.handle, Flag: failed})
		}
	}
	s.rt.postAll(s.followers, &wire.Letter{Kind: wire.LetterSettle, Count: s.number})
}

// streamOf returns a stream that an output feeds, directly or as a loop's output, or nil.
func streamOf(out *spec.Output) *spec.Stream {
	if len(out.Streams) > 0 {
		return out.Streams[0]
	}
	for _, cache := range out.Caches {
		if stream := streamOf(cache); stream != nil {
			return stream
		}
	}
	return nil
}

// compareItems fails a task that gave a stream another number of items than the leader's did. This cannot
// wait for the walk's end, since a follower that lacks a chunk takes no further step of its leader.
func (s *step) compareItems(gave *wire.Letter) {
	if int(gave.Pass) >= len(s.tasks) || int(gave.Index) >= len(s.node.Outputs) {
		return
	}
	t, stream := s.tasks[gave.Pass], streamOf(s.node.Outputs[gave.Index])
	if count := t.outputs[gave.Index].count; stream != nil && count != gave.Count {
		t.rejectf("the ranks of node %q gave stream %q different numbers of items: %d on rank 0, and %d on worker %q",
			s.node.Name, stream.Name, gave.Count, count, s.rt.name)
	}
}

// follow carries out the leaders' orders that can be, and reports whether there was one.
func (rt *Runtime) follow() (progress bool) {
	for id := range rt.workers {
		leader := &rt.workers[id]
		end := slices.IndexFunc(leader.orders, endsOrder)
		if end >= 0 && leader.execute(&leader.orders[end], leader.orders[:end]) {
			leader.orders = slices.Delete(leader.orders, 0, end+1)
			progress = true
		}
	}
	return progress
}

// endsOrder reports whether a letter is an order's last. An order is some Take, Gave or Defer letters, then another.
func endsOrder(l leaderOrder) bool {
	return l.Kind != wire.LetterTake && l.Kind != wire.LetterGave && l.Kind != wire.LetterDefer
}

// execute carries out an order of the leader w, and reports false if it must wait.
func (w *worker) execute(order *leaderOrder, about []leaderOrder) bool {
	switch order.Kind {
	case wire.LetterGo:
		if w.rt.lineage.owesStep(w.rt, w.rt.workerName(w.id), order.arrival) || !w.followStep(order, about) {
			return false
		}
		w.rt.lineage.changed = w.rt.lineage.changed || len(w.rt.lineage.runtimes) > 1
	case wire.LetterSettle:
		return w.settleStep(order.Count, about)
	case wire.LetterLast:
		r := w.rt.requests[order.Request]
		if r == nil {
			return !w.rt.workers[order.Request.Conductor].mayAdmit(order.Request)
		}
		r.leaders = without(r.leaders, w.id)
		r.markDirty()
	}
	return true
}

// settleStep lets the results count of the step with the leader's number, and reports false if it still runs.
func (w *worker) settleStep(number uint64, about []leaderOrder) bool {
	i := slices.IndexFunc(w.steps, func(s *step) bool { return s.leaderNumber == number })
	if i < 0 || !w.steps[i].answered {
		return i < 0
	}
	s := w.steps[i]
	w.steps = slices.Delete(w.steps, i, i+1)
	for len(about) > 0 && about[0].Kind == wire.LetterGave {
		s.compareItems(&about[0].Letter)
		about = about[1:]
	}
	for _, t := range s.tasks {
		if t.state == nil || t.outcome == wire.TaskFailed {
			continue
		}
		i := slices.IndexFunc(about, func(l leaderOrder) bool { return l.Request == t.request.handle })
		deferred, failedAtLeader := i >= 0, i >= 0 && about[i].Flag
		if !failedAtLeader && deferred != (t.outcome == wire.TaskNotYet) {
			t.request.failf(wire.Rejected, "the ranks of node %q did not all answer \"not yet\"", s.node.Name)
		}
	}
	s.settle()
	return true
}

// followStep runs exactly the leader's batch, or changes nothing.
func (w *worker) followStep(order *leaderOrder, takes []leaderOrder) bool {
	n := w.rt.graph.Nodes[order.Index]
	for i := range takes {
		if _, _, pending := w.resolveTake(n, &takes[i]); pending {
			return false
		}
	}
	runner := w.rt.runners[n.NameID]
	if runner == nil || len(takes) == 0 || len(takes) > maxBatch {
		for _, take := range takes {
			if r := w.rt.requests[take.Request]; r != nil {
				r.failf(wire.Lost, "node %q has no runner on worker %q", n.Name, w.rt.name)
			}
		}
		return true
	}
	runner.askToStage()
	s := runner.newStep(n)
	s.following, s.leaderNumber = true, order.Count
	w.steps = append(w.steps, s)
	for i := range takes {
		switch ns, view, _ := w.resolveTake(n, &takes[i]); {
		case ns != nil && view.after == nil:
			s.take(ns)
		case ns != nil:
			s.takeAhead(ns, &view)
		default:
			r := w.rt.requests[takes[i].Request]
			if r != nil && !r.removing {
				r.failf(wire.Rejected, "the ranks of node %q are out of step", n.Name)
			}
			s.addFailed(r, w.rt.nameOf(takes[i].Request))
		}
	}
	s.launch()
	return true
}

// resolveTake finds the node state and the inputs for one request of a leader's step. With no state,
// the request cannot run: for now if its inputs are pending, and otherwise for good.
func (w *worker) resolveTake(n *spec.Node, take *leaderOrder) (ns *nodeState, view inputView, pending bool) {
	r := w.rt.requests[take.Request]
	if r == nil && w.rt.workers[take.Request.Conductor].mayAdmit(take.Request) {
		return nil, view, true
	}
	if r == nil || r.failed || r.routing.rankIn(n) <= 0 {
		return nil, view, false
	}
	pending = !r.removing // what a request lacks during its removal may never come
	ws := &r.walks[n.Walk.Partition.Index]
	if ws.pass < take.Pass {
		return nil, view, pending
	}
	if ws.pass > take.Pass || !ws.active || ws.walk != n.Walk {
		return nil, view, false
	}
	ns = &ws.nodes[n.Index]
	view.loops = *ws.indices(n.Loop)
	switch order := slices.Compare(view.loops.List(), take.Loops.List()); {
	case order > 0 || order == 0 && (ns.done || ns.task != nil):
		return nil, view, false
	case order == 0 && ns.missingInput() == nil:
		return ns, view, false
	case order < 0 && take.Flag && ns.task != nil && len(n.Ahead) > 0:
		if _, ahead, ok := ns.lookAhead(n.Ahead[0]); ok && ahead.loops == take.Loops {
			return ns, ahead, false
		}
	}
	return nil, view, pending
}

// dropOrders drops the orders of a leader that is lost. Its steps then count
// as soon as their runners answer.
func (w *worker) dropOrders() {
	for _, s := range w.steps {
		if s.answered {
			s.settle()
		} else {
			s.following = false
		}
	}
	w.orders, w.steps = nil, nil
}

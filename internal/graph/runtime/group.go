package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// directive is a leader's letter, and its place among all that the lineage has had.
type directive struct {
	wire.Letter
	arrival uint64
}

// lead announces a step to the followers, if its node runs in a group.
func (rt *Runtime) lead(s *step) {
	s.followers = s.tasks[0].request.routing.groupOf(s.node)[1:]
	if len(s.followers) == 0 {
		return
	}
	for _, t := range s.tasks {
		pass := t.request.walks[s.node.Walk.Partition.Index].pass
		take := wire.Letter{Kind: wire.LetterTake, Request: t.request.handle, Pass: pass, Loops: t.loops}
		take.Flag = t.state != nil && t.state.ahead == t
		rt.postAll(s.followers, &take)
	}
	rt.postAll(s.followers, &wire.Letter{Kind: wire.LetterGo, Index: uint32(s.node.ID), Count: s.number})
}

// tellSettled lets the followers use their results of a step. They wait for this,
// since a step that the leader has built ahead needs the state from before.
func (rt *Runtime) tellSettled(s *step) {
	if len(s.followers) == 0 {
		return
	}
	for _, t := range s.tasks {
		if t.outcome == wire.TaskNotYet || t.outcome == wire.TaskFailed {
			rt.postAll(s.followers, &wire.Letter{Kind: wire.LetterDefer, Request: t.request.handle, Flag: t.outcome == wire.TaskFailed})
		}
	}
	rt.postAll(s.followers, &wire.Letter{Kind: wire.LetterSettle, Count: s.number})
}

// follow carries out the leaders' orders that can be, and reports whether there was one.
func (rt *Runtime) follow() (progress bool) {
	for id := range rt.workers {
		leader := &rt.workers[id]
		// An order is some Take or Defer letters, and then one of another kind.
		end := slices.IndexFunc(leader.orders, func(l directive) bool { return l.Kind != wire.LetterTake && l.Kind != wire.LetterDefer })
		if end >= 0 && rt.obey(spec.WorkerID(id), &leader.orders[end], leader.orders[:end]) {
			leader.orders, progress = slices.Delete(leader.orders, 0, end+1), true
		}
	}
	return progress
}

func (rt *Runtime) obey(from spec.WorkerID, order *directive, about []directive) bool {
	leader := &rt.workers[from]
	switch order.Kind {
	case wire.LetterGo:
		if rt.lineage.owesStep(rt, rt.workerName(from), order.arrival) || !rt.followStep(leader, order, about) {
			return false
		}
		rt.lineage.stirred = rt.lineage.stirred || len(rt.lineage.runtimes) > 1
	case wire.LetterSettle:
		i := slices.IndexFunc(leader.steps, func(s *step) bool { return s.leaders == order.Count })
		if i < 0 {
			return true
		}
		if !leader.steps[i].answered {
			return false
		}
		s := leader.steps[i]
		leader.steps = slices.Delete(leader.steps, i, i+1)
		for _, t := range s.tasks {
			if t.state == nil || t.outcome == wire.TaskFailed {
				continue
			}
			i := slices.IndexFunc(about, func(l directive) bool { return l.Request == t.request.handle })
			if i >= 0 && about[i].Flag { // it failed at the leader
				continue
			}
			if deferred := i >= 0; deferred != (t.outcome == wire.TaskNotYet) {
				rt.fail(t.request, wire.Errorf(wire.Rejected, "the ranks of node %q did not all answer \"not yet\"", s.node.Name))
			}
		}
		rt.settleStep(s)
	case wire.LetterLast:
		r := rt.requests[order.Request]
		if r == nil {
			return !rt.workers[order.Request.Conductor].mayAdmit(order.Request)
		}
		r.leaders, _ = without(r.leaders, from)
		rt.touch(r)
	}
	return true
}

// standing is what a follower can do about one request of its leader's step.
type standing uint8

const (
	awaited standing = iota // its inputs are on their way
	runnable
	runnableAhead
	hopeless
)

// followStep runs exactly the leader's batch, or changes nothing.
func (rt *Runtime) followStep(leader *worker, order *directive, takes []directive) bool {
	n := rt.graph.Nodes[order.Index]
	for i := range takes {
		if how, _, _ := rt.standingOf(n, &takes[i]); how == awaited {
			return false
		}
	}
	runner := rt.runners[n.NameID]
	if runner == nil || len(takes) == 0 || len(takes) > maxBatch {
		for _, take := range takes {
			if r := rt.requests[take.Request]; r != nil {
				rt.fail(r, wire.Errorf(wire.Lost, "node %q has no runner on worker %q", n.Name, rt.workerName(rt.self)))
			}
		}
		return true
	}
	rt.askToStage(runner)
	s := rt.newStep(runner, n)
	s.following, s.leaders = true, order.Count
	leader.steps = append(leader.steps, s)
	for i := range takes {
		switch how, ns, view := rt.standingOf(n, &takes[i]); how {
		case runnable:
			rt.take(s, ns)
		case runnableAhead:
			rt.takeAhead(s, ns, view)
		default:
			r := rt.requests[takes[i].Request]
			if r != nil && !r.doomed {
				rt.fail(r, wire.Errorf(wire.Rejected, "the ranks of node %q are out of step", n.Name))
			}
			rt.addFailed(s, r, rt.nameOf(takes[i].Request))
		}
	}
	rt.launch(s)
	return true
}

func (rt *Runtime) standingOf(n *spec.Node, take *directive) (how standing, ns *nodeState, view outlook) {
	r := rt.requests[take.Request]
	if r == nil && rt.workers[take.Request.Conductor].mayAdmit(take.Request) {
		return awaited, nil, view
	}
	if r == nil || r.broken || r.routing.rankIn(n) <= 0 {
		return hopeless, nil, view
	}
	if r.doomed { // what it lacks may never come
		how = hopeless
	}
	ws := &r.walks[n.Walk.Partition.Index]
	if ws.pass < take.Pass {
		return how, nil, view
	}
	if ws.pass > take.Pass || !ws.active || ws.walk != n.Walk {
		return hopeless, nil, view
	}
	ns, view.loops = &ws.nodes[n.Index], ws.indices(n.Loop)
	switch order := slices.Compare(view.loops.List(), take.Loops.List()); {
	case order > 0 || order == 0 && (ns.done || ns.task != nil):
		return hopeless, nil, view
	case order == 0 && ns.lacks() == nil:
		return runnable, ns, view
	case order < 0 && take.Flag && ns.task != nil && len(n.Ahead) > 0:
		if _, ahead, ok := rt.lookAhead(ns, n.Ahead[0]); ok && ahead.loops == take.Loops {
			return runnableAhead, ns, ahead
		}
	}
	return how, nil, view
}

// abandonLeader drops the orders of a leader that is lost. Its steps then count
// as soon as their runners answer.
func (rt *Runtime) abandonLeader(leader *worker) {
	for _, s := range leader.steps {
		if s.answered {
			rt.settleStep(s)
		} else {
			s.following = false
		}
	}
	leader.orders, leader.steps = nil, nil
}

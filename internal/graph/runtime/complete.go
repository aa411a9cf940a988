package runtime

import (
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Complete takes a runner's answer to a step, with the live ids of the staged
// outputs. An answer that does not fit the step fails its requests.
func (rt *Runtime) Complete(r *Runner, f *wire.Complete, ids []bookkeeping.ID) {
	i := slices.IndexFunc(r.steps, func(s *step) bool { return s.number == f.Number })
	if i < 0 {
		return
	}
	s, failure := r.steps[i], f.Error
	r.steps = slices.Delete(r.steps, i, i+1)
	r.dirty = true
	s.answered = true
	if failure.Code == "" && !s.fits(f.Results, len(ids)) {
		failure = invalidf("the results of %s do not fit its step", r.name)
	} else if failure.Code != "" && failure.Code != wire.Lost {
		failure = s.stagingFailure(failure)
	}
	elapsed := min(microseconds(rt.now.Sub(s.since)), microseconds(rt.now.Sub(r.idle)))
	r.idle = rt.now
	for i, t := range s.tasks {
		if failure.Code != "" {
			t.outcome, t.failure = wire.TaskFailed, failure
		} else {
			ids = s.record(t, &f.Results[i], ids)
		}
		if req := t.request; req != nil && req.times != nil && !s.following {
			times := &req.times[s.node.NameID]
			times.Steps++
			times.Compute += f.Compute
			times.Transfer += elapsed - min(f.Compute, elapsed)
		}
	}
	if !s.following {
		s.tellSettled()
		s.settle()
	}
}

// stagingFailure words the reason why the step's outputs could not be staged, for its requests' clients.
func (s *step) stagingFailure(why wire.Error) wire.Error {
	if n := len(s.tasks); n > 1 {
		if why.Code == wire.TooLarge {
			why.Message += fmt.Sprintf(", or give the node a batch smaller than this one of %d", n)
		}
		why.Message = fmt.Sprintf("a batch of %d requests failed, and another may be the cause: %s", n, why.Message)
	}
	return wire.Errorf(why.Code, "the outputs of node %q on worker %q could not be staged: %v",
		s.node.Name, s.rt.name, why)
}

func microseconds(d time.Duration) uint64 { return uint64(max(d.Microseconds(), 0)) }

func (s *step) fits(results []wire.TaskResult, staged int) bool {
	if len(results) != len(s.tasks) {
		return false
	}
	total := 0
	for i := range results {
		result := &results[i]
		if result.Outcome > wire.TaskSkipped || len(result.Counts) > len(s.node.Outputs) {
			return false
		}
		for j, count := range result.Counts {
			n := max(int(count), 1) - 1
			total += n
			if n > maxValue {
				return false
			}
			if result.Staged&(1<<j) != 0 {
				staged -= n
			} else if n > 0 && s.tasks[i].stage&(1<<j) != 0 {
				return false
			}
		}
	}
	return staged == 0 && total <= wire.MaxTensors
}

// record stores a task's outputs under safety holds, and returns the ids that are other tasks'.
func (s *step) record(t *task, result *wire.TaskResult, ids []bookkeeping.ID) []bookkeeping.ID {
	r := t.request
	t.outcome = result.Outcome
	if t.outcome == wire.TaskFailed {
		t.failure = wire.Errorf(wire.Rejected, "node %q on worker %q failed the request: %.*s",
			s.node.Name, s.rt.name, wire.MaxReason, result.Reason)
	}
	for i, count := range result.Counts {
		t.counts[i] = uint64(max(count, 1) - 1)
		var staged []bookkeeping.ID
		if count > 0 && result.Staged&(1<<i) != 0 {
			staged, ids = ids[:count-1], ids[count-1:]
		}
		switch {
		case count == 0 || r == nil:
		case t.keep&(1<<i) != 0:
			origin := Origin{Runner: s.runner, Resident: wire.Resident{Run: t.run, Output: uint32(i)}, request: r}
			t.outputs[i] = s.rt.tensors.keep(origin, int(count-1), staged, s.rt.now)
		default:
			t.outputs[i] = r.hold(staged)
		}
	}
	for _, name := range result.Stops {
		hasLoop := func(w *spec.Walk) bool { return w.Loop(name) != nil }
		if loop := s.node.Walk.Loop(name); loop != nil && !slices.Contains(t.stops, loop) {
			t.stops = append(t.stops, loop)
		} else if !slices.ContainsFunc(s.rt.graph.Walks, hasLoop) {
			t.rejectf("node %q stopped %.80q, which is no loop of graph %q", s.node.Name, name, s.rt.graph.Name)
		}
	}
	return ids
}

// rejectf turns a task's success into a failure. A speculative task that is dropped still fails nothing.
func (t *task) rejectf(format string, args ...any) {
	if t.outcome == wire.TaskDone {
		t.outcome, t.failure = wire.TaskFailed, wire.Errorf(wire.Rejected, format, args...)
	}
}

// settle lets a step's results count.
func (s *step) settle() {
	for _, t := range s.tasks {
		r, ns := t.request, t.state
		t.settled = true
		if r != nil {
			r.inFlight--
			if r.removing {
				r.markDirty()
			}
		}
		switch {
		case ns == nil:
			s.rt.recycle(t)
		case ns.task == t:
			t.apply()
		case t.outcome == wire.TaskSkipped || t.outcome == wire.TaskNotYet:
			ns.discardAhead()
		}
	}
	s.rt.spareSteps = append(s.rt.spareSteps, s)
}

// apply makes a settled task's result that of its node.
func (t *task) apply() {
	r, ns := t.request, t.state
	ns.task = nil
	switch {
	case r.failed || r.removed:
	case t.outcome == wire.TaskDone:
		ns.complete(t)
	case t.outcome == wire.TaskFailed:
		r.fail(t.failure)
	case t.outcome == wire.TaskNotYet && r.routing.rankIn(ns.node) == 0 && !r.removing:
		ns.deferred, ns.since = true, r.rt.now
		r.rt.runners[ns.node.NameID].deferred.Push(&ns.link, ns)
	default:
		ns.checkReady()
	}
	r.rt.recycle(t)
}

func (rt *Runtime) recycle(t *task) {
	rt.releaseAll(t.outputs)
	t.request, t.state = nil, nil
	rt.spareTasks = append(rt.spareTasks, t)
}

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
			s.recordOutcome(t, &f.Results[i])
			ids = s.recordOutputs(t, &f.Results[i], ids)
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
		if result.Outcome > wire.TaskSkipped || max(len(result.Counts), len(result.Tokens)) > len(s.node.Outputs) {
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

// recordOutcome notes how a task ended, what it counted and attached, and which loops it stopped.
func (s *step) recordOutcome(t *task, result *wire.TaskResult) {
	t.outcome = result.Outcome
	if t.outcome == wire.TaskFailed {
		t.failure = wire.Errorf(wire.Rejected, "node %q on worker %q failed the request: %.*s",
			s.node.Name, s.rt.name, wire.MaxReason, result.Reason)
	}
	for i, tokens := range result.Tokens {
		t.outputs[i].tokens = tokens
	}
	if size := wire.ResourceBytes(result.Resources); size > wire.MaxResourceBytes {
		t.rejectf("node %q attached %d bytes, above the limit of %d", s.node.Name, size, wire.MaxResourceBytes)
	} else if len(result.Resources) > 0 {
		t.attached = cloneResources(result.Resources)
	}
	for _, name := range result.Stops {
		hasLoop := func(w *spec.Walk) bool { return w.Loop(name) != nil }
		if loop := s.node.Walk.Loop(name); loop != nil && !slices.Contains(t.stops, loop) {
			t.stops = append(t.stops, loop)
		} else if !slices.ContainsFunc(s.rt.graph.Walks, hasLoop) {
			t.rejectf("node %q stopped %.80q, which is no loop of graph %q", s.node.Name, name, s.rt.graph.Name)
		}
	}
}

// recordOutputs stores a task's outputs under safety holds, and returns the ids that are other tasks'.
func (s *step) recordOutputs(t *task, result *wire.TaskResult, ids []bookkeeping.ID) []bookkeeping.ID {
	r := t.request
	var spent []*bookkeeping.Hold // the inputs that the task has used up, if its result is about to count
	if t.outcome == wire.TaskDone && !s.following && t.state != nil && t.state.task == t {
		spent = t.consumes
	}
	for i, count := range result.Counts {
		out := &t.outputs[i]
		out.count = uint64(max(count, 1) - 1)
		var staged []bookkeeping.ID
		if count > 0 && result.Staged&(1<<i) != 0 {
			staged, ids = ids[:count-1], ids[count-1:]
		}
		if count == 0 || r == nil {
			continue
		}
		if t.keep&(1<<i) == 0 {
			out.hold = r.hold(staged)
			continue
		}
		key := wire.Resident{Run: t.run, Output: uint32(i)}
		for out.count == 1 && out.hold == 0 && len(spent) > 0 {
			out.hold = s.replaceInput(spent[0], key, staged)
			spent = spent[1:]
		}
		if out.hold == 0 {
			origin := Origin{Runner: s.runner, Resident: key, request: r}
			out.hold = s.rt.tensors.keep(origin, int(out.count), staged, s.rt.now)
		}
	}
	return ids
}

// replaceInput gives a kept output of one tensor the id, the entry and the holds of an input
// that the task has used up. It returns 0 unless the input is one tensor in the runner that
// nothing else holds. So a loop's state costs the store nothing new in each iteration.
func (s *step) replaceInput(place *bookkeeping.Hold, key wire.Resident, staged []bookkeeping.ID) bookkeeping.Hold {
	rt, hold := s.rt, *place
	ids := rt.store.IDs(hold)
	if len(ids) != 1 || rt.store.Count(ids[0]) != 1 {
		return 0
	}
	o := rt.tensors.Origin(ids[0])
	if o.Runner != s.runner {
		return 0
	}
	*place = 0
	s.runner.drop(o.Resident)
	o.Resident = key
	rt.exchange(hold, ids[0]) // the hold's age starts again
	if staged == nil {
		rt.release(&o.bytes)
	} else if !rt.exchange(o.bytes, staged[0]) {
		rt.release(&o.bytes)
		o.bytes = rt.store.Hold(rt.tensors.holder, rt.now, staged)
	}
	return hold
}

func (rt *Runtime) exchange(hold bookkeeping.Hold, id bookkeeping.ID) (ok bool) {
	rt.freed, ok = rt.store.Exchange(hold, rt.now, id, rt.freed)
	return ok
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

// recycle releases what a task still holds, and leaves it blank for newTask.
func (rt *Runtime) recycle(t *task) {
	for i := range t.outputs {
		rt.release(&t.outputs[i].hold)
		t.outputs[i] = taskOutput{}
	}
	consumes, outputs, stops := t.consumes[:0], t.outputs[:0], t.stops[:0]
	*t = task{}
	t.consumes, t.outputs, t.stops = consumes, outputs, stops
	rt.spareTasks = append(rt.spareTasks, t)
}

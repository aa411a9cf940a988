package runtime

import (
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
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
	r.dirty, s.answered = true, true
	if failure.Code == "" && !s.fits(f.Results, len(ids)) {
		failure = wire.Errorf(wire.Invalid, "the results of %s do not fit its step", r.name)
	} else if failure.Code != "" && failure.Code != wire.Lost {
		if failure.Code == wire.TooLarge && len(s.tasks) > 1 {
			failure.Message += fmt.Sprintf(", or give the node a batch smaller than this one of %d", len(s.tasks))
		}
		if len(s.tasks) > 1 {
			failure.Message = fmt.Sprintf("a batch of %d requests failed, and another may be the cause: %s",
				len(s.tasks), failure.Message)
		}
		failure = wire.Errorf(failure.Code, "the outputs of node %q on worker %q could not be staged: %v",
			s.node.Name, rt.workerName(rt.self), failure)
	}
	elapsed := min(microseconds(rt.now.Sub(s.since)), microseconds(rt.now.Sub(r.idle)))
	r.idle = rt.now
	for i, t := range s.tasks {
		if failure.Code != "" {
			t.outcome, t.failure = wire.TaskFailed, failure
		} else {
			ids = rt.record(s, t, &f.Results[i], ids)
		}
		if req := t.request; req != nil && req.times != nil && !s.following {
			times := &req.times[s.node.NameID]
			times.Steps++
			times.Compute += f.Compute
			times.Transfer += elapsed - min(f.Compute, elapsed)
		}
	}
	if !s.following {
		rt.tellSettled(s)
		rt.settleStep(s)
	}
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
func (rt *Runtime) record(s *step, t *task, result *wire.TaskResult, ids []bookkeeping.ID) []bookkeeping.ID {
	r := t.request
	t.outcome = result.Outcome
	if t.outcome == wire.TaskFailed {
		t.failure = wire.Errorf(wire.Rejected, "node %q on worker %q failed the request: %.*s",
			s.node.Name, rt.workerName(rt.self), wire.MaxReason, result.Reason)
	}
	for i, count := range result.Counts {
		var staged []bookkeeping.ID
		if count > 0 && result.Staged&(1<<i) != 0 {
			staged, ids = ids[:count-1], ids[count-1:]
		}
		switch {
		case count == 0 || r == nil:
		case t.keep&(1<<i) != 0:
			origin := Origin{Runner: s.runner, Resident: wire.Resident{Run: t.run, Output: uint32(i)}, request: r}
			t.outputs[i] = rt.tensors.keep(origin, int(count-1), staged, rt.now)
		default:
			t.outputs[i] = rt.store.Hold(r.holder, rt.now, staged)
		}
	}
	for _, name := range result.Stops {
		if loop := s.node.Walk.Loop(name); loop == nil {
			rt.host.Warn(fmt.Sprintf("node %q stopped %.80q, which is no loop of walk %q", s.node.Name, name, s.node.Walk.Name))
		} else if !slices.Contains(t.stops, loop) {
			t.stops = append(t.stops, loop)
		}
	}
	return ids
}

// settleStep lets a step's results count.
func (rt *Runtime) settleStep(s *step) {
	for _, t := range s.tasks {
		r, ns := t.request, t.state
		t.settled = true
		if r != nil {
			r.inFlight--
			if r.doomed {
				rt.touch(r)
			}
		}
		switch {
		case ns == nil:
			rt.recycle(t)
		case ns.task == t:
			rt.apply(t)
		case t.outcome == wire.TaskSkipped || t.outcome == wire.TaskNotYet:
			rt.discardAhead(ns)
		}
	}
	rt.spareSteps = append(rt.spareSteps, s)
}

// apply makes a settled task's result that of its node.
func (rt *Runtime) apply(t *task) {
	r, ns := t.request, t.state
	ns.task = nil
	switch {
	case r.broken || r.removed:
	case t.outcome == wire.TaskDone:
		rt.completeNode(ns, t)
	case t.outcome == wire.TaskFailed:
		rt.fail(r, t.failure)
	case t.outcome == wire.TaskNotYet && r.routing.rankIn(ns.node) == 0 && !r.doomed:
		ns.putOff, ns.since = true, rt.now
		rt.runners[ns.node.NameID].deferred.Push(&ns.link, ns)
	default:
		rt.consider(ns)
	}
	rt.recycle(t)
}

func (rt *Runtime) recycle(t *task) {
	for i := range t.outputs {
		rt.release(&t.outputs[i])
	}
	t.request, t.state = nil, nil
	rt.spareTasks = append(rt.spareTasks, t)
}

package graph

import (
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxValue = wire.MaxTensors / 4 // tensors on an edge
	// A step takes no further request once it is this large.
	fullParcels = wire.MaxTensors / 8
	fullParams  = 8 << 20
)

// step is a batch of one node, from when it is sent until its results count.
type step struct {
	number   uint64
	node     *spec.Node
	runner   *Runner
	tasks    []*task
	since    time.Time
	params   int
	answered bool
	fates    fates // of its latest task

	followers []spec.WorkerID // if this worker leads it
	following bool
	leaders   uint64 // the leader's number for it
}

// task is one request in a step.
type task struct {
	request     *request   // nil in a step that only keeps a group's batch whole
	state       *nodeState // nil if its result is not wanted
	run         uint64
	loops       wire.Indices
	stage, keep uint64 // as in wire.Task
	// settled says that its result is in, and waits only for its node to be ready.
	settled bool

	outcome wire.TaskOutcome
	failure wire.Error
	outputs []bookkeeping.Hold // the safety holds
	stops   []*spec.Loop
}

// schedule gives an idle runner the node that has waited longest, and a busy one
// the step after its current one.
func (rt *Runtime) schedule(r *Runner) {
	if rt.crowded {
		rt.holdBack(r)
	}
	if len(r.steps) == 0 {
		if n := rt.scan(r, nil); n != nil {
			s := rt.newStep(r, n)
			rt.pop(s)
			rt.launch(s)
		}
	}
	if len(r.steps) == 1 && !r.steps[0].following {
		rt.speculate(r, r.steps[0])
	}
}

// scan returns the runner's least recently run node that has a ready request, but for one.
func (rt *Runtime) scan(r *Runner, except *spec.Node) (best *spec.Node) {
	for _, n := range r.nodes {
		if n != except && rt.ready[n.ID].Len() > 0 && (best == nil || rt.lastRun[n.ID] < rt.lastRun[best.ID]) {
			best = n
		}
	}
	return best
}

func (rt *Runtime) newStep(r *Runner, n *spec.Node) *step {
	s := spare(&rt.spareSteps)
	*s = step{node: n, runner: r, tasks: s.tasks[:0], since: rt.now}
	rt.work = wire.Work{Node: uint32(n.ID), Tasks: rt.work.Tasks[:0], Inputs: rt.work.Inputs[:0]}
	rt.ids = rt.ids[:0]
	return s
}

func spare[T any](list *[]*T) *T {
	if n := len(*list); n > 0 {
		last := (*list)[n-1]
		*list = (*list)[:n-1]
		return last
	}
	return new(T)
}

func (rt *Runtime) isFull(s *step) bool {
	return len(s.tasks) >= s.runner.limits[s.node.NameID] || len(rt.ids) >= fullParcels || s.params >= fullParams
}

// pop fills a step with ready requests. Their inputs stay in their slots.
func (rt *Runtime) pop(s *step) {
	for queue := &rt.ready[s.node.ID]; queue.Len() > 0 && !rt.isFull(s); {
		rt.take(s, queue.Front().Value)
	}
}

func (rt *Runtime) take(s *step, ns *nodeState) {
	ns.link.Remove()
	ns.task = rt.addTask(s, ns, outlook{loops: ns.ws.indices(ns.node.Loop)})
}

// addTask describes a node's inputs, which must all be there or be promised.
func (rt *Runtime) addTask(s *step, ns *nodeState, view outlook) *task {
	r := ns.ws.request
	inputs, ids := len(rt.work.Inputs), len(rt.ids)
	for _, in := range s.node.Inputs {
		before := len(rt.ids)
		input, holds, _ := view.input(ns, in)
		for _, hold := range holds {
			rt.ids = append(rt.ids, rt.store.IDs(hold)...)
		}
		input.Parcels = uint32(len(rt.ids) - before)
		rt.work.Inputs = append(rt.work.Inputs, input)
	}
	if len(rt.ids) > wire.MaxTensors {
		rt.work.Inputs, rt.ids = rt.work.Inputs[:inputs], rt.ids[:ids]
		rt.fail(r, wire.Errorf(wire.TooLarge, "a step of node %q would have more than %d tensors, which is the limit",
			s.node.Name, wire.MaxTensors))
		rt.addFailed(s, r, r.name)
		return nil
	}
	t, described := rt.newTask(s, r, r.name)
	t.state, t.loops, described.Loops = ns, view.loops, view.loops
	f := rt.fatesOf(s, r, &t.loops)
	t.stage, t.keep = f.stage, f.keep
	described.Stage, described.StageOnStop, described.Keep = f.stage, f.onStop, f.keep
	if r.times != nil && r.routing.rankIn(s.node) == 0 && view.after == nil {
		r.times[s.node.NameID].Queue += microseconds(rt.now.Sub(ns.since))
		ns.since = time.Time{}
	}
	return t
}

// fates is what becomes of a task's outputs, a bit for each, and all that this depends on.
type fates struct {
	routing             *routing
	conductor           uint32
	last                uint64 // a bit for each loop that is in its last iteration
	stage, onStop, keep uint64
}

// fatesOf mostly finds that a task is like the one before it.
func (rt *Runtime) fatesOf(s *step, r *request, loops *wire.Indices) *fates {
	var last uint64
	for i, loop := range s.node.Loop.Chain {
		if isLast(loop, loops) {
			last |= 1 << i
		}
	}
	f := &s.fates
	if f.routing == r.routing && f.conductor == r.handle.Conductor && f.last == last {
		return f
	}
	*f = fates{routing: r.routing, conductor: r.handle.Conductor, last: last}
	for i, out := range s.node.Outputs {
		stage, keep := rt.fate(r, s.runner, out, loops)
		switch stage {
		case atOnce:
			f.stage |= 1 << i
		case onStop:
			f.onStop |= 1 << i
		}
		if keep {
			f.keep |= 1 << i
		}
	}
	return f
}

// addFailed adds a request that has no inputs, and may be gone.
func (rt *Runtime) addFailed(s *step, r *request, name string) {
	_, described := rt.newTask(s, r, name)
	described.Failed = true
}

func (rt *Runtime) newTask(s *step, r *request, name string) (*task, *wire.Task) {
	rt.lineage.tasks++
	t := spare(&rt.spareTasks)
	*t = task{request: r, run: rt.lineage.tasks, outputs: reuse(t.outputs, len(s.node.Outputs)), stops: t.stops[:0]}
	s.tasks = append(s.tasks, t)
	rt.work.Tasks = append(rt.work.Tasks, wire.Task{Request: name, Run: t.run})
	described := &rt.work.Tasks[len(rt.work.Tasks)-1]
	if r != nil {
		r.inFlight++
		if !slices.Contains(r.seenBy, s.runner) {
			r.seenBy = append(r.seenBy, s.runner)
			r.begun = true
			described.New, described.Params = true, r.params
			s.params += len(r.params)
		}
	}
	return t, described
}

// launch sends a step to its runner, and if this worker leads a group, to the followers.
func (rt *Runtime) launch(s *step) {
	rt.counters.steps++
	rt.lineage.steps++
	s.number = rt.lineage.steps
	rt.work.Number, rt.lastRun[s.node.ID] = s.number, s.number
	s.runner.steps = append(s.runner.steps, s)
	if !s.following {
		rt.lead(s)
	}
	rt.host.Work(s.runner, &rt.work, rt.ids)
}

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

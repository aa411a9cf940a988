package runtime

import (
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

func (rt *Runtime) newStep(r *Runner, n *spec.Node) *step {
	s := spare(&rt.spareSteps)
	*s = step{node: n, runner: r, tasks: s.tasks[:0], since: rt.now}
	rt.work = wire.Work{Node: uint32(n.ID), Tasks: rt.work.Tasks[:0], Inputs: rt.work.Inputs[:0]}
	rt.ids = rt.ids[:0]
	return s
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
		input, holds, _ := view.input(rt, ns, in)
		for _, hold := range holds {
			rt.ids = append(rt.ids, rt.store.IDs(hold)...)
		}
		input.Parcels = uint32(len(rt.ids) - before)
		input.LastReader = input.LastReader && rt.heldOnce(rt.ids[before:])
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

// heldOnce reports whether those of the tensors that are in a runner have no second hold.
func (rt *Runtime) heldOnce(ids []bookkeeping.ID) bool {
	rt.counts = rt.store.Counts(ids, rt.counts[:0])
	for i, count := range rt.counts {
		if count > 1 && rt.tensors.Origin(ids[i]).Runner != nil {
			return false
		}
	}
	return true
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

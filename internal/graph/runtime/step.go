package runtime

import (
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxValue = wire.MaxTensors / 4 // tensors on an edge
	// A step takes no further request once it is this large.
	fullParcels = wire.MaxTensors / 8
	fullParams  = 8 << 20
	// resourceOverhead counts towards fullParams, so that many short names cannot make a frame's lists too long.
	resourceOverhead = 8
)

// step is a batch of one node, from when it is sent until its results count.
type step struct {
	rt       *Runtime
	number   uint64
	node     *spec.Node
	runner   *Runner
	tasks    []*task
	limit    int // of its tasks
	since    time.Time
	params   int
	answered bool
	plan     outputPlan // of its latest task

	followers    []spec.WorkerID // if this worker leads it
	following    bool
	leaderNumber uint64 // the leader's number for it
}

// task is one request in a step.
type task struct {
	request     *request   // nil in a step that only keeps a group's batch whole
	state       *nodeState // nil if its result is not wanted
	run         uint64
	loops       wire.Indices
	stage, keep uint64              // as in wire.Task
	consumes    []*bookkeeping.Hold // the slots that it empties if it succeeds
	// settled says that its result is in, and waits only for its node to be ready.
	settled bool

	outcome  wire.TaskOutcome
	outputs  []taskOutput
	stops    []*spec.Loop
	attached []wire.Resource
	failure  wire.Error // if that is its outcome
}

type taskOutput struct {
	hold   bookkeeping.Hold // the safety hold
	count  uint64           // its tensors, even if nothing reads them
	tokens uint64
}

// schedule gives an idle runner the node that has waited longest, and a busy one
// the step after its current one.
func (r *Runner) schedule() {
	if r.rt.crowded {
		r.holdBack()
	}
	if len(r.steps) == 0 {
		if n := r.nextNode(nil); n != nil {
			s := r.newStep(n)
			s.fill()
			s.launch()
		}
	}
	if len(r.steps) == 1 && !r.steps[0].following {
		r.speculate(r.steps[0])
	}
}

func (r *Runner) newStep(n *spec.Node) *step {
	s := spare(&r.rt.spareSteps)
	*s = step{rt: r.rt, node: n, runner: r, tasks: s.tasks[:0], limit: r.limits[n.NameID], since: r.rt.now}
	r.rt.work = wire.Work{Node: uint32(n.ID), Tasks: r.rt.work.Tasks[:0], Inputs: r.rt.work.Inputs[:0]}
	r.rt.ids = r.rt.ids[:0]
	return s
}

func (s *step) isFull() bool {
	return len(s.tasks) >= s.limit || len(s.rt.ids) >= fullParcels || s.params >= fullParams
}

// fill fills a step with ready requests. Their inputs stay in their slots.
func (s *step) fill() {
	for queue := &s.rt.ready[s.node.ID]; queue.Len() > 0 && !s.isFull(); {
		s.take(queue.Front().Value)
	}
}

func (s *step) take(ns *nodeState) {
	ns.link.Remove()
	var view inputView // a literal would copy the indices twice
	view.loops = *ns.ws.indices(ns.node.Loop)
	ns.task = s.addTask(ns, &view)
}

// addTask describes a node's inputs, which must all be there or be promised.
func (s *step) addTask(ns *nodeState, view *inputView) *task {
	r := ns.ws.request
	t, described := s.newTask(r, r.name)
	work := &s.rt.work
	inputs, ids := len(work.Inputs), len(s.rt.ids)
	for _, in := range s.node.Inputs {
		work.Inputs = append(work.Inputs, wire.Input{})
		input := &work.Inputs[len(work.Inputs)-1]
		if in.Stream != nil {
			holds, _ := view.chunk(ns, in.Stream, input)
			for _, hold := range holds {
				s.addParcels(input, hold)
			}
			continue
		}
		slot := slotFor(in, &view.loops)
		state := &ns.ws.slots[slot.Index]
		input.LastReader = !slot.Held
		if !slot.Held {
			t.consumes = append(t.consumes, &state[current])
		}
		if view.promises(slot) {
			input.Run, input.Output = view.after.task.run, uint32(slot.From.Index)
			input.LastReader = input.LastReader && readsAlone(s.rt.runners, slot)
		} else {
			s.addParcels(input, view.value(slot, state))
		}
	}
	if len(s.rt.ids) > wire.MaxTensors {
		work.Inputs, s.rt.ids = work.Inputs[:inputs], s.rt.ids[:ids]
		r.failf(wire.TooLarge, "a step of node %q would have more than %d tensors, which is the limit",
			s.node.Name, wire.MaxTensors)
		described.Failed = true
		return nil
	}
	plan := s.planOf(r, &view.loops)
	t.state, t.stage, t.keep = ns, plan.stage, plan.keep
	t.loops = view.loops
	described.Stage, described.StageOnStop, described.Keep = plan.stage, plan.onStop, plan.keep
	described.Loops = view.loops
	if r.times != nil && r.routing.rankIn(s.node) == 0 && view.after == nil {
		r.times[s.node.NameID].Queue += microseconds(s.rt.now.Sub(ns.since))
		ns.since = time.Time{}
	}
	return t
}

// addParcels adds a hold's tensors to an input. It is not the last reader of one that is held again.
func (s *step) addParcels(input *wire.Input, hold bookkeeping.Hold) {
	rt := s.rt
	for _, id := range rt.store.IDs(hold) {
		rt.ids = append(rt.ids, id)
		input.Parcels++
		if input.LastReader && rt.store.Count(id) > 1 && rt.tensors.Origin(id).Runner != nil {
			input.LastReader = false
		}
	}
}

// outputPlan says, with a bit for each, which of a task's outputs are staged and kept. Its first fields are its key.
type outputPlan struct {
	routing             *routing
	conductor           uint32
	last                uint64 // a bit for each loop that is in its last iteration
	stage, onStop, keep uint64
}

// planOf returns the plan of a task's outputs. It is usually the plan of the step's previous task.
func (s *step) planOf(r *request, loops *wire.Indices) *outputPlan {
	var last uint64
	for i, loop := range s.node.Loop.Chain {
		if isLast(loop, loops) {
			last |= 1 << i
		}
	}
	f := &s.plan
	if f.routing == r.routing && f.conductor == r.handle.Conductor && f.last == last {
		return f
	}
	*f = outputPlan{routing: r.routing, conductor: r.handle.Conductor, last: last}
	for i, out := range s.node.Outputs {
		stage, keep := r.planOutput(s.runner, out, loops)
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
func (s *step) addFailed(r *request, name string) {
	_, described := s.newTask(r, name)
	described.Failed = true
}

func (s *step) newTask(r *request, name string) (*task, *wire.Task) {
	s.rt.lineage.tasks++
	t := spare(&s.rt.spareTasks)
	t.request, t.run = r, s.rt.lineage.tasks
	t.outputs = slices.Grow(t.outputs, len(s.node.Outputs))[:len(s.node.Outputs)]
	s.tasks = append(s.tasks, t)
	s.rt.work.Tasks = append(s.rt.work.Tasks, wire.Task{})
	described := &s.rt.work.Tasks[len(s.rt.work.Tasks)-1]
	described.Request, described.Run = name, t.run
	if r != nil {
		r.inFlight++
		described.Traceparent = r.traceparent
		if !slices.Contains(r.seenBy, s.runner) {
			r.seenBy = append(r.seenBy, s.runner)
			r.begun = true
			described.New, described.Params = true, r.params
			s.params += len(r.params)
		}
		if r.resources.changes > 0 {
			described.Resources = r.resources.newsFor(s.runner)
			s.params += wire.ResourceBytes(described.Resources) + resourceOverhead*len(described.Resources)
		}
	}
	return t, described
}

// launch sends a step to its runner, and if this worker leads a group, to the followers.
func (s *step) launch() {
	s.rt.counters.steps++
	s.rt.lineage.steps++
	s.number = s.rt.lineage.steps
	s.rt.work.Number = s.number
	s.runner.noteRun(s.node, s.number)
	s.runner.steps = append(s.runner.steps, s)
	if !s.following {
		s.lead()
	}
	s.rt.host.Work(s.runner, &s.rt.work, s.rt.ids)
}

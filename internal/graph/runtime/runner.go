package runtime

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxBatch = 4096

// Runner is a process that serves nodes.
type Runner struct {
	// Owner is for the Host's use.
	Owner any

	rt        *Runtime
	name      string
	nodes     []*spec.Node
	byLastRun []spec.NodeID // least recently run first: all with a ready request, and some that have none any more
	limits    map[spec.NameID]int
	steps     []*step   // the steps that it has yet to answer, oldest first
	idle      time.Time // when it last answered
	deferred  fifo.List[*nodeState]
	dirty     bool // it may have a step to run

	wanted  map[wire.Resident]bookkeeping.ID // asked for, and not yet staged
	stage   wire.Stage                       // the wanted tensors that it has yet to be asked for
	dropped []wire.Resident
	gone    []string
	forget  wire.Forget
}

// Check refuses offers that are malformed, or for a node that has a runner.
func (rt *Runtime) Check(offers []wire.Offer) error {
	g := rt.graph
	for _, offer := range offers {
		if !rt.Has(offer.Node) {
			return invalidf("graph %q has no node %.80q; it has %s", g.Name, offer.Node, strings.Join(g.Names, ", "))
		}
		if offer.MaxBatch < 1 || offer.MaxBatch > maxBatch {
			return invalidf("the largest batch of node %q must be from 1 to %d, not %d",
				offer.Node, maxBatch, offer.MaxBatch)
		}
		if other := rt.runners[rt.named[offer.Node][0].NameID]; other != nil {
			return wire.Errorf(wire.Busy, "%s serves node %q on worker %q already", other.name, offer.Node, rt.name)
		}
	}
	return nil
}

// Has reports whether the graph has a node.
func (rt *Runtime) Has(node string) bool { return rt.named[node] != nil }

// Serves reports whether the runner has a node.
func (r *Runner) Serves(node string) bool {
	return slices.ContainsFunc(r.nodes, func(n *spec.Node) bool { return n.Name == node })
}

// Attach adds a runner for those of the offered nodes that are placed on this worker.
func (rt *Runtime) Attach(name string, offers []wire.Offer) (*Runner, wire.Duties, error) {
	if err := rt.Check(offers); err != nil {
		return nil, nil, err
	}
	r := &Runner{
		rt: rt, name: name, dirty: true,
		limits: make(map[spec.NameID]int), wanted: make(map[wire.Resident]bookkeeping.ID),
	}
	duties := make(wire.Duties)
	for _, offer := range offers {
		if _, twice := r.limits[rt.named[offer.Node][0].NameID]; twice {
			continue
		}
		for _, n := range rt.named[offer.Node] {
			if duty, here := dutyOf(n, rt.self); here {
				r.noteReady(n)
				r.nodes = append(r.nodes, n)
				r.limits[n.NameID] = offer.MaxBatch
				duties[uint32(n.ID)] = duty
			}
		}
	}
	if len(r.nodes) == 0 {
		return nil, nil, invalidf("graph %q places none of the runner's nodes on worker %q", rt.graph.Name, rt.name)
	}
	rt.attached = append(rt.attached, r)
	r.assign(r)
	return r, duties, nil
}

func dutyOf(n *spec.Node, self spec.WorkerID) (duty wire.Duty, here bool) {
	duty = wire.Duty{Node: n.Name, Walk: n.Walk.Name, Rank: -1, Ranks: n.Stage.Group, Speculates: len(n.Ahead) > 0}
	duty.Layers = n.Stage.Layers
	for _, group := range n.Stage.Replicas {
		duty.Rank = max(duty.Rank, slices.Index(group, self))
	}
	for _, loop := range n.Loop.Chain {
		duty.Loops = append(duty.Loops, loop.Name)
	}
	for _, in := range n.Inputs {
		duty.Inputs = append(duty.Inputs, in.Name)
		duty.Streams = append(duty.Streams, in.Stream != nil)
	}
	for _, out := range n.Outputs {
		duty.Outputs = append(duty.Outputs, out.Name)
		duty.Axes = append(duty.Axes, int(out.Axis))
	}
	return duty, duty.Rank >= 0
}

// assign gives r's nodes to a runner, or to none, and tells the other workers.
func (r *Runner) assign(to *Runner) {
	for name := range r.limits {
		r.rt.runners[name] = to
		r.rt.own.serves[name] = to != nil
	}
	r.rt.rosterChanged = true
}

// Detach removes a runner, and fails the requests that need it.
func (rt *Runtime) Detach(runner *Runner, cause string) {
	var names []string
	for _, n := range runner.nodes {
		names = append(names, `"`+n.Name+`"`)
	}
	why := wire.Errorf(wire.Lost, "the runner of node %s on worker %q, %s, %s",
		strings.Join(slices.Compact(names), " and "), rt.name, runner.name, cause)
	rt.attached = without(rt.attached, runner)
	runner.assign(nil)
	for name := range runner.limits {
		rt.lastEnd[name] = runner.name + " " + cause
	}
	rt.settle()
	for i := range rt.tensors.origins {
		if o := &rt.tensors.origins[i]; o.Runner == runner && !o.request.removed {
			o.request.fail(why)
		}
	}
	for _, r := range rt.requests {
		r.seenBy = without(r.seenBy, runner)
		for _, n := range runner.nodes {
			if !r.routing.runs(n) {
				continue
			}
			if r.lost == nil {
				r.lost = make(map[spec.NameID]wire.Error)
			}
			r.lost[n.NameID] = why
			if ws := &r.walks[n.Walk.Partition.Index]; ws.active && ws.walk == n.Walk && ws.mayRun(n) {
				r.fail(why)
			}
		}
	}
	for len(runner.steps) > 0 {
		rt.Complete(runner, &wire.Complete{Number: runner.steps[0].number, Error: why}, nil)
	}
}

// mayRun reports whether a node could still run in this pass.
func (ws *walkState) mayRun(n *spec.Node) bool {
	return !ws.nodes[n.Index].done || len(n.Loop.Chain) > 0 && !ws.loops[n.Loop.Chain[0].Index].ended
}

// Deferred reports whether a runner has put off a request, so that Retry is worth a call soon.
func (rt *Runtime) Deferred() bool {
	return slices.ContainsFunc(rt.attached, func(r *Runner) bool { return r.deferred.Len() > 0 })
}

// Retry offers the runners the requests that they have put off.
func (rt *Runtime) Retry() {
	for _, r := range rt.attached {
		rt.requeue(&r.deferred)
	}
}

// want notes that the runner must be asked to stage a tensor that it keeps.
func (r *Runner) want(key wire.Resident, id bookkeeping.ID) {
	if r.wanted[key] == 0 {
		r.wanted[key] = id
		r.stage.Residents = append(r.stage.Residents, key)
	}
}

// drop notes that the runner must be told to forget a tensor that it keeps.
func (r *Runner) drop(key wire.Resident) {
	r.dropped = append(r.dropped, key)
	if len(r.wanted) > 0 {
		delete(r.wanted, key)
	}
}

// askToStage asks the runner for the tensors that are wanted. It must come before the runner's
// next step, which could wait in a collective for a rank that needs them.
func (r *Runner) askToStage() {
	all := r.stage.Residents
	for i := 0; i < len(all); i += maxValue {
		r.stage.Residents = all[i:min(i+maxValue, len(all))]
		r.rt.host.Tell(r, &r.stage)
	}
	r.stage.Residents = all[:0]
}

// Staged takes a runner's answer to a Stage.
func (rt *Runtime) Staged(r *Runner, f *wire.Stage, ids []bookkeeping.ID) {
	failure := f.Error
	if failure.Code == "" && len(ids) != len(f.Residents) {
		failure = invalidf("it gave %d tensors for %d", len(ids), len(f.Residents))
	}
	for i, key := range f.Residents {
		o := rt.tensors.Origin(r.wanted[key])
		delete(r.wanted, key)
		if o.Runner != r {
			continue
		}
		o.request.markDirty()
		if failure.Code != "" {
			o.request.failf(failure.Code, "%s could not stage an output: %v", r.name, failure)
		} else {
			o.bytes = rt.store.Hold(rt.tensors.holder, rt.now, ids[i:i+1])
		}
	}
}

// tellToForget tells the runner which tensors and requests are gone. It must follow any step that names them.
func (r *Runner) tellToForget() {
	for dropped, gone := r.dropped, r.gone; len(dropped)+len(gone) > 0; {
		n, m := min(len(dropped), maxValue), min(len(gone), maxValue)
		r.forget.Residents, r.forget.Requests = dropped[:n], gone[:m]
		dropped, gone = dropped[n:], gone[m:]
		r.rt.host.Tell(r, &r.forget)
	}
	if len(r.gone) > 0 { // it may have room now
		r.rt.requeue(&r.deferred)
	}
	r.dropped, r.gone = r.dropped[:0], r.gone[:0]
}

// Runners calls report for each placement of a node on this worker, with the labels
// that chose it and how its last runner ended, if one has.
func (rt *Runtime) Runners(report func(node string, labels *label.Selector, running bool, lastEnd string)) {
	for _, stage := range rt.graph.Stages {
		if slices.Contains(slices.Concat(stage.Replicas...), rt.self) {
			for _, name := range stage.Names {
				report(rt.graph.Names[name], stage.Labels, rt.runners[name] != nil, rt.lastEnd[name])
			}
		}
	}
}

// search returns a node's place in byLastRun, and whether it is there.
func (r *Runner) search(n *spec.Node) (i int, listed bool) {
	return slices.BinarySearchFunc(r.byLastRun, n.ID, func(a, b spec.NodeID) int {
		return cmp.Or(cmp.Compare(r.rt.lastRun[a], r.rt.lastRun[b]), cmp.Compare(a, b))
	})
}

// noteReady says that a node of the runner may have a ready request.
func (r *Runner) noteReady(n *spec.Node) {
	r.dirty = true
	if i, listed := r.search(n); !listed {
		r.byLastRun = slices.Insert(r.byLastRun, i, n.ID)
	}
}

// noteRun puts a node behind the others, since it has the latest step.
func (r *Runner) noteRun(n *spec.Node, step uint64) {
	if i, listed := r.search(n); listed {
		r.byLastRun = slices.Delete(r.byLastRun, i, i+1)
	}
	r.rt.lastRun[n.ID] = step
	if r.rt.ready[n.ID].Len() > 0 {
		r.byLastRun = append(r.byLastRun, n.ID)
	}
}

// nextNode returns the runner's least recently run node that has a ready request, other than except.
func (r *Runner) nextNode(except *spec.Node) *spec.Node {
	for i := 0; i < len(r.byLastRun); {
		switch n := r.rt.graph.Nodes[r.byLastRun[i]]; {
		case r.rt.ready[n.ID].Len() == 0:
			r.byLastRun = slices.Delete(r.byLastRun, i, i+1)
		case n == except:
			i++
		default:
			return n
		}
	}
	return nil
}

package runtime

import (
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxBatch = 4096

// Runner is a process that serves nodes.
type Runner struct {
	// Owner is the Host's own.
	Owner any

	name     string
	nodes    []*spec.Node
	turnOf   map[spec.NodeID]*turn
	turns    turns
	limits   map[spec.NameID]int
	steps    []*step   // that it has yet to answer, oldest first
	idle     time.Time // when it last answered
	deferred fifo.List[*nodeState]
	dirty    bool // it may have a step to run

	wanted  map[wire.Resident]bookkeeping.ID // asked for, and not yet staged
	stage   wire.Stage                       // those that it has yet to be asked for
	dropped []wire.Resident
	gone    []string
	forget  wire.Forget
}

// Check refuses offers that are malformed, or for a node that has a runner.
func (rt *Runtime) Check(offers []wire.Offer) error {
	g := rt.graph
	for _, offer := range offers {
		if !rt.Has(offer.Node) {
			return wire.Errorf(wire.Invalid, "graph %q has no node %.80q; it has %s", g.Name, offer.Node, strings.Join(g.Names, ", "))
		}
		if offer.MaxBatch < 1 || offer.MaxBatch > maxBatch {
			return wire.Errorf(wire.Invalid, "the largest batch of node %q must be from 1 to %d, not %d", offer.Node, maxBatch, offer.MaxBatch)
		}
		if other := rt.runners[rt.named[offer.Node][0].NameID]; other != nil {
			return wire.Errorf(wire.Busy, "%s serves node %q on worker %q already", other.name, offer.Node, rt.workerName(rt.self))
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
	g, worker := rt.graph, rt.workerName(rt.self)
	r := &Runner{name: name, turnOf: make(map[spec.NodeID]*turn), limits: make(map[spec.NameID]int), wanted: make(map[wire.Resident]bookkeeping.ID), dirty: true}
	duties := make(wire.Duties)
	for _, offer := range offers {
		if _, twice := r.limits[rt.named[offer.Node][0].NameID]; twice {
			continue
		}
		for _, n := range rt.named[offer.Node] {
			if duty, here := rt.dutyOf(n); here {
				r.turnOf[n.ID] = &turn{node: n, order: len(r.nodes)}
				r.noteReady(n)
				r.nodes = append(r.nodes, n)
				r.limits[n.NameID] = offer.MaxBatch
				duties[uint32(n.ID)] = duty
			}
		}
	}
	if len(r.nodes) == 0 {
		return nil, nil, wire.Errorf(wire.Invalid, "graph %q places none of the runner's nodes on worker %q", g.Name, worker)
	}
	rt.attached = append(rt.attached, r)
	rt.assign(r, r)
	return r, duties, nil
}

func (rt *Runtime) dutyOf(n *spec.Node) (duty wire.Duty, here bool) {
	duty = wire.Duty{Node: n.Name, Walk: n.Walk.Name, Rank: -1, Ranks: len(n.Stage.Replicas[0]), Speculates: len(n.Ahead) > 0}
	for _, group := range n.Stage.Replicas {
		duty.Rank = max(duty.Rank, slices.Index(group, rt.self))
	}
	for _, loop := range n.Loop.Chain {
		duty.Loops = append(duty.Loops, loop.Name)
	}
	for _, in := range n.Inputs {
		duty.Inputs, duty.Streams = append(duty.Inputs, in.Name), append(duty.Streams, in.Stream != nil)
	}
	for _, out := range n.Outputs {
		duty.Outputs, duty.Axes = append(duty.Outputs, out.Name), append(duty.Axes, int(out.Axis))
	}
	return duty, duty.Rank >= 0
}

// assign gives r's nodes to a runner, or to none, and tells the other workers.
func (rt *Runtime) assign(r, to *Runner) {
	for name := range r.limits {
		rt.runners[name], rt.workers[rt.self].serves[name] = to, to != nil
	}
	rt.news = true
}

// Detach removes a runner, and fails the requests that need it.
func (rt *Runtime) Detach(runner *Runner, cause string) {
	var names []string
	for _, n := range runner.nodes {
		if quoted := `"` + n.Name + `"`; len(names) == 0 || names[len(names)-1] != quoted { // those of one name are together
			names = append(names, quoted)
		}
	}
	why := wire.Errorf(wire.Lost, "the runner of node %s on worker %q, %s, %s",
		strings.Join(names, " and "), rt.workerName(rt.self), runner.name, cause)
	rt.attached, _ = without(rt.attached, runner)
	rt.assign(runner, nil)
	for name := range runner.limits {
		rt.lastEnd[name] = runner.name + " " + cause
	}
	rt.settle()
	for i := range rt.tensors.origins {
		if o := &rt.tensors.origins[i]; o.Runner == runner && !o.request.removed {
			rt.fail(o.request, why)
		}
	}
	for _, r := range rt.requests {
		r.seenBy, _ = without(r.seenBy, runner)
		for _, n := range runner.nodes {
			if !r.routing.runs(n) {
				continue
			}
			if r.lost == nil {
				r.lost = make(map[spec.NameID]wire.Error)
			}
			r.lost[n.NameID] = why
			if ws := &r.walks[n.Walk.Partition.Index]; ws.active && ws.walk == n.Walk && ws.mayRun(n) {
				rt.fail(r, why)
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

func (r *Runner) want(key wire.Resident, id bookkeeping.ID) {
	if r.wanted[key] == 0 {
		r.wanted[key], r.stage.Residents = id, append(r.stage.Residents, key)
	}
}

func (r *Runner) drop(key wire.Resident) {
	r.dropped = append(r.dropped, key)
	if len(r.wanted) > 0 {
		delete(r.wanted, key)
	}
}

// askToStage comes before a runner's next step, which could wait in a collective
// for a rank that needs these tensors.
func (rt *Runtime) askToStage(r *Runner) {
	all := r.stage.Residents
	for i := 0; i < len(all); i += maxValue {
		r.stage.Residents = all[i:min(i+maxValue, len(all))]
		rt.host.Tell(r, &r.stage)
	}
	r.stage.Residents = all[:0]
}

// Staged takes a runner's answer to a Stage.
func (rt *Runtime) Staged(r *Runner, f *wire.Stage, ids []bookkeeping.ID) {
	failure := f.Error
	if failure.Code == "" && len(ids) != len(f.Residents) {
		failure = wire.Errorf(wire.Invalid, "it gave %d tensors for %d", len(ids), len(f.Residents))
	}
	for i, key := range f.Residents {
		o := rt.tensors.Origin(r.wanted[key])
		delete(r.wanted, key)
		if o.Runner != r {
			continue
		}
		rt.touch(o.request)
		if failure.Code != "" {
			rt.fail(o.request, wire.Errorf(failure.Code, "%s could not stage an output: %v", r.name, failure))
		} else {
			o.bytes = rt.store.Hold(rt.tensors.holder, rt.now, ids[i:i+1])
		}
	}
}

// tellToForget comes after any step that names what is forgotten.
func (rt *Runtime) tellToForget(r *Runner) {
	for dropped, gone := r.dropped, r.gone; len(dropped)+len(gone) > 0; {
		n, m := min(len(dropped), maxValue), min(len(gone), maxValue)
		r.forget.Residents, dropped = dropped[:n], dropped[n:]
		r.forget.Requests, gone = gone[:m], gone[m:]
		rt.host.Tell(r, &r.forget)
	}
	if len(r.gone) > 0 { // it may have room now
		rt.requeue(&r.deferred)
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

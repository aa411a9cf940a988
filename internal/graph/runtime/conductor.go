package runtime

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// conductor is the requests that this worker's own clients have submitted.
type conductor struct {
	queue   fifo.List[*Ticket]
	tickets map[wire.Handle]*Ticket // that are admitted, until every worker has removed them
	load    [][]int                 // those, by stage and replica
}

func newConductor(g *spec.Graph) conductor {
	var load [][]int
	for _, stage := range g.Stages {
		load = append(load, make([]int, len(stage.Replicas)))
	}
	return conductor{tickets: make(map[wire.Handle]*Ticket), load: load}
}

// Ticket is a request, as its conductor sees it.
type Ticket struct {
	// Owner is the Host's own.
	Owner any
	Name  string

	handle wire.Handle
	since  time.Time
	link   fifo.Node[*Ticket]
	holder bookkeeping.Holder
	inputs map[string]bookkeeping.Hold // until it is admitted; then only the names count
	params []byte
	times  []wire.NodeTime

	routing    *routing
	workers    []spec.WorkerID
	partitions []partition
	items      []uint64 // by stream

	ended    bool            // the client has been told
	removing []spec.WorkerID // that have yet to confirm; nil until its teardown
}

// Submit queues a request, whose inputs are the named live ids.
func (rt *Runtime) Submit(f *wire.Submit, names []string, ids []bookkeeping.ID) (*Ticket, error) {
	g := rt.graph
	partitions, err := rt.partitionsFor(f.Steer, names)
	if err != nil {
		return nil, err
	}
	if len(f.Params) > wire.MaxParams {
		return nil, wire.Errorf(wire.TooLarge, "a request's parameters take %d bytes, above the limit of %d", len(f.Params), wire.MaxParams)
	}
	rt.admit()
	if rt.queue.Len() >= g.MaxQueued && rt.wouldWait() {
		return nil, wire.Errorf(wire.Full, "graph %q has %d active requests and %d queued on worker %q, and admits no more: %s",
			g.Name, len(rt.tickets), rt.queue.Len(), rt.workerName(rt.self), rt.gate())
	}
	t := &Ticket{since: rt.now, inputs: make(map[string]bookkeeping.Hold), partitions: partitions}
	t.handle = wire.Handle{Conductor: uint32(rt.self), Generation: rt.workers[rt.self].generation, Number: rt.host.Number()}
	t.Name, t.params = rt.nameOf(t.handle), bytes.Clone(f.Params)
	t.holder = rt.store.NewHolder(rt.holderName(t.Name))
	for i, name := range names {
		t.inputs[name] = rt.store.Hold(t.holder, rt.now, ids[i:i+1])
	}
	if f.Timings {
		t.times = make([]wire.NodeTime, len(g.Names))
	}
	rt.queue.Push(&t.link, t)
	return t, nil
}

// wouldWait reports whether a new request would stay in the queue.
func (rt *Runtime) wouldWait() bool {
	return rt.queue.Len() > 0 || len(rt.tickets) >= rt.graph.MaxActive || rt.choose() == nil
}

// partitionsFor returns the partitions of a new request, unless it does not fit the graph.
func (rt *Runtime) partitionsFor(steered, inputs []string) ([]partition, error) {
	partitions := make([]partition, len(rt.graph.Partitions))
	for _, name := range steered {
		p, err := rt.partitionNamed(name)
		if err != nil {
			return nil, err
		}
		partitions[p.Index].steered = true
	}
	return partitions, rt.checkInputs(partitions, inputs)
}

// checkInputs refuses an input that is unknown, or missing for the file's order of walks.
func (rt *Runtime) checkInputs(partitions []partition, names []string) error {
	g := rt.graph
	for _, name := range names {
		if !slices.Contains(g.Inputs, name) {
			return wire.Errorf(wire.Invalid, "graph %q has no input %.80q; it has [%s]", g.Name, name, strings.Join(g.Inputs, ", "))
		}
	}
	for _, p := range g.Partitions {
		for i, walk := range p.Order {
			for _, in := range walk.Inputs {
				persisted := slices.ContainsFunc(p.Order[:i], func(w *spec.Walk) bool { return w.Persists[in.Name] != nil })
				if !partitions[p.Index].steered && !persisted && !slices.Contains(names, in.Name) {
					return wire.Errorf(wire.Invalid, "the request has no input %q, which walk %q of graph %q needs", in.Name, walk.Name, g.Name)
				}
			}
		}
	}
	return nil
}

// admit starts as many queued requests as may run, and reports whether there was one.
func (rt *Runtime) admit() (admitted bool) {
	for rt.queue.Len() > 0 && len(rt.tickets) < rt.graph.MaxActive {
		replicas := rt.choose()
		t := rt.queue.Front().Value
		switch {
		case replicas != nil:
			t.link.Remove()
			rt.begin(t, replicas)
		case rt.workers[rt.self].draining:
			rt.Cancel(t, wire.Errorf(wire.Unavailable, "worker %q is draining, and cannot admit the request: %s",
				rt.workerName(rt.self), rt.gate()))
		case rt.Retired():
			rt.Cancel(t, wire.Errorf(wire.Closed, "graph %q was replaced by none that takes the request on worker %q, and cannot admit it: %s",
				rt.graph.Name, rt.workerName(rt.self), rt.gate()))
		default:
			return admitted
		}
		admitted = true
	}
	return admitted
}

// choose picks the least loaded replica of each stage, or returns nil if one has none that is whole.
func (rt *Runtime) choose() []uint64 {
	replicas := make([]uint64, len(rt.graph.Stages))
	var chosen []spec.WorkerID
	for i, stage := range rt.graph.Stages {
		best := -1
		for j, group := range stage.Replicas {
			whole := !slices.ContainsFunc(group, func(w spec.WorkerID) bool { return rt.absence(stage, w) != "" })
			if whole && (best < 0 || rt.load[i][j] < rt.load[i][best]) && rt.allJoined(group, group) && rt.allJoined(group, chosen) {
				best = j
			}
		}
		if best < 0 {
			return nil
		}
		replicas[i], chosen = uint64(best), union(chosen, stage.Replicas[best])
	}
	return replicas
}

// absence says why a worker cannot take a stage's requests, if it cannot.
func (rt *Runtime) absence(stage *spec.Stage, id spec.WorkerID) string {
	w := &rt.workers[id]
	if w.serves == nil {
		return fmt.Sprintf("worker %q is not running", rt.workerName(id))
	}
	if w.draining && id != rt.self {
		return fmt.Sprintf("worker %q is draining", rt.workerName(id))
	}
	var names []string
	for _, name := range stage.Names {
		if !w.serves[name] {
			names = append(names, `"`+rt.graph.Names[name]+`"`)
		}
	}
	if names == nil {
		return ""
	}
	return fmt.Sprintf("node %s has no runner on worker %q", strings.Join(names, ", "), rt.workerName(id))
}

func (rt *Runtime) begin(t *Ticket, replicas []uint64) {
	admit := wire.Letter{Kind: wire.LetterAdmit, Request: t.handle, Numbers: replicas, Body: t.params, Flag: t.times != nil}
	r := rt.addRequest(&admit, t.holder)
	rt.tickets[t.handle], rt.workers[rt.self].admitted = t, t.handle.Number
	r.ticket = t
	t.routing, t.params = r.routing, nil
	t.items = make([]uint64, len(rt.graph.Streams))
	t.workers = union(slices.Clone(r.routing.workers), r.conductor)
	for _, w := range t.workers {
		if w != rt.self {
			rt.post(w, &admit)
		}
	}
	for name, hold := range t.inputs {
		rt.persist(r, signal{-1, name}, persisted{hold, r.conductor, rt.graph.AxisOf(name)})
		rt.release(&hold)
	}
	for stage, replica := range replicas {
		rt.load[stage][replica]++
	}
	for _, p := range rt.graph.Partitions {
		t.partitions[p.Index].owners = make(map[string][]spec.WorkerID)
		rt.goOn(t, p)
	}
}

// Package graph deploys graphs on a worker, and connects their runtimes to clients, peers and the arena.
// Package spec compiles a graph's file, and package runtime runs one instance of it without any IO.
package graph

import (
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	redialEvery = 250 * time.Millisecond
	retryAfter  = 5 * time.Millisecond // a runner's "not yet"
)

// Feature is the part of a worker that is about graphs. Its methods that are not
// core.Feature's take the lock, unless they say otherwise.
type Feature struct {
	core.Base
	c           *core.Core
	tensors     *runtime.Tensors
	deployments []*deployment // oldest first; it is replaced and never changed, so a loop may close them
	histories   map[string]*history
	instances   map[uint64]*deployment
	spent       map[uint64]bool   // instances that this worker has left for good
	removed     map[string]uint64 // the last instance of each graph that has been
	runners     core.PerClient[*runner]
	requests    core.PerClient[*request]
	due         core.Worklist[*deployment]
	compiler    compiler
	redialling  bool
	lastRequest uint64

	// Memory that is reused.
	parcels  []wire.Parcel
	borrowed []bookkeeping.Descriptor
}

// deployment is an instance of a graph on this worker. Its workers pass it on to each other
// whenever they link, so one that restarts gets it back.
type deployment struct {
	core.Listed
	f        *Feature
	graph    *spec.Graph
	instance uint64
	runtime  *runtime.Runtime
	history  *history
	replaces bool // earlier instances serve until it is ready
	retrying bool
	closed   bool

	numbers      []uint64            // instance, and those under which peers were given the same text
	usedByOthers int64               // of the arena
	gated        fifo.List[*request] // whose inputs count at the gate
}

// New makes the feature.
func New(c *core.Core) *Feature {
	f := &Feature{
		c: c, tensors: runtime.NewTensors(c.Holds.Store),
		histories: make(map[string]*history), instances: make(map[uint64]*deployment),
		spent: make(map[uint64]bool), removed: make(map[string]uint64),
		runners: make(core.PerClient[*runner]), requests: make(core.PerClient[*request]),
	}
	f.compiler = compiler{f: f, deferred: make(map[*core.Peer][]wire.Frame), faults: make(map[*core.Peer]error)}
	c.Do(func() { c.Holds.OnFree = f.collect })
	return f
}

// collect returns borrowed tensors to their peers, and leaves those that lie in this worker's arena.
func (f *Feature) collect(freed []bookkeeping.Freed) []bookkeeping.Freed {
	if f.tensors.Len() == 0 {
		return freed
	}
	return f.tensors.Collect(freed, func(source any, shipment uint64) {
		source.(*core.Peer).Tell(&wire.Release{Delivery: shipment})
	})
}

// enter returns the runtime, and sees to it that it advances in a later step.
func (d *deployment) enter() *runtime.Runtime {
	d.runtime.SetTime(d.f.c.Now)
	d.f.due.Add(d)
	return d.runtime
}

// Step runs once for all the frames of a burst, so that their requests share a batch.
func (f *Feature) Step() bool {
	if len(f.deployments) > 0 && f.checkRoom() {
		return true
	}
	if !f.due.Any() {
		return false
	}
	if d := f.due.Pop(); !d.closed {
		d.advance()
	}
	return true
}

func (d *deployment) advance() {
	d.runtime.Advance()
	if d.runtime.Deferred() && !d.retrying {
		d.retrying = true
		d.f.c.After(retryAfter, func() {
			d.retrying = false
			d.enter().Retry()
		})
	}
	if d.runtime.Spent() {
		d.closeSpent()
	}
	d.history.update()
}

// checkRoom tells the graphs whether the arena is crowded, and reports whether a gate has more room.
func (f *Feature) checkRoom() (opened bool) {
	used := f.c.Memory.Used()
	for _, d := range f.deployments {
		if d.runtime.Idle() || used < d.usedByOthers {
			d.usedByOthers = used
		}
		if d.runtime.SetCrowded(d.crowdedAt(used)) {
			d.enter()
		}
		if f.c.Gates.HoldsBack(f.laneOf(d.graph.Name)) {
			opened = d.ungateFreedInputs() || opened
		}
	}
	return opened
}

// crowdedAt reports whether something waits for the arena, or half of the room
// that the graph had when it was last idle would be gone.
func (d *deployment) crowdedAt(used int64) bool {
	memory := &d.f.c.Memory
	return memory.Waiting > 0 || used-d.usedByOthers > (memory.Limit-d.usedByOthers)/2
}

// ungateFreedInputs stops counting, at the graph's gate, requests whose inputs have all been freed.
func (d *deployment) ungateFreedInputs() (some bool) {
	for r := range d.gated.All() {
		if !slices.ContainsFunc(d.f.c.Holds.Counts(r.inputs), func(holds int) bool { return holds > 0 }) {
			r.gated.Remove()
			r.route.StopCounting()
			some = true
		}
	}
	return some
}

func (f *Feature) Handle(from *core.Endpoint, frame wire.Frame) (bool, error) {
	if from.Session != nil {
		return f.handleClient(from.Session, frame), nil
	}
	if kept, err := f.compiler.hold(from.Peer, frame); kept {
		return true, err
	}
	switch frame := frame.(type) {
	case *wire.Mail:
		return true, f.handleMail(from.Peer, frame)
	case *wire.Deploy: // of an instance that is here already
	case *wire.Undeploy:
		f.undeploy(frame.Graph, frame.Instance)
	default:
		return false, nil
	}
	return true, nil
}

func (f *Feature) PeerUp(p *core.Peer) {
	for _, d := range f.deployments {
		d.link(p)
	}
}

func (d *deployment) link(p *core.Peer) {
	if id, ours := d.graph.Worker(p.Worker); ours {
		g := d.graph
		p.Tell(&wire.Deploy{Source: g.Source, Instance: d.instance, Replace: d.replaces, Placement: g.Placement})
		d.enter().Linked(id, p.Generation)
	}
}

func (f *Feature) PeerDown(p *core.Peer, why wire.Error) {
	delete(f.compiler.faults, p)
	for _, d := range f.deployments {
		if id, ours := d.graph.Worker(p.Worker); ours && p.WasUp() {
			d.enter().Unlinked(id, why)
			f.redialSoon()
		}
	}
}

// dialWorkers keeps trying to link with every worker that a graph needs. Takers dial for themselves.
func (f *Feature) dialWorkers() {
	for _, d := range f.deployments {
		for _, w := range d.graph.Workers {
			if w.Name != f.c.Name && !w.Taker && !f.c.Peers.Dial(w.Name).Up() {
				f.redialSoon()
			}
		}
	}
}

func (f *Feature) redialSoon() {
	if !f.redialling {
		f.redialling = true
		f.c.After(redialEvery, func() {
			f.redialling = false
			f.dialWorkers()
		})
	}
}

func (f *Feature) Drain() {
	for _, d := range f.deployments {
		d.enter().Drain()
	}
}

func (f *Feature) Fail(why wire.Error) {
	for _, d := range f.deployments {
		d.close(why)
	}
}

func (f *Feature) Unfinished() (count int) {
	for _, d := range f.deployments {
		count += d.runtime.RemoteRequests()
	}
	return count
}

func (f *Feature) Describe(status *wire.Status) {
	status.Graphs = []wire.GraphStatus{}
	for _, name := range slices.Sorted(maps.Keys(f.histories)) {
		status.Graphs = append(status.Graphs, f.histories[name].status())
	}
}

func (f *Feature) noteStages() {
	runners := 0
	for _, h := range f.histories {
		runners += len(h.runners)
	}
	detail := events.Say("", "graphs", strconv.Itoa(len(f.histories)), "runners", strconv.Itoa(runners))
	f.c.Events.Note(wire.KindNodeStageSetChanged, detail)
}

// Names lists, in order, the graphs that would take a request now, or in a drain, all. It needs the lock.
func (f *Feature) Names() (names []string) {
	for name, h := range f.histories {
		if h.ready || f.c.Refusal.Code != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// Serving returns the instances that take this worker's requests, and have been ready to.
func (f *Feature) Serving() (instances []uint64) {
	f.c.Do(func() {
		for _, d := range f.deployments {
			if d == d.history.serving && d.history.wasReady {
				instances = append(instances, d.instance)
			}
		}
	})
	return instances
}

// PlacedNodes lists each once, whether its instance serves, waits to replace that, or finishes its requests.
func (f *Feature) PlacedNodes() (nodes []label.PlacedNode) {
	f.c.Do(func() {
		for _, name := range slices.Sorted(maps.Keys(f.histories)) {
			nodes = f.histories[name].appendNodes(nodes)
		}
	})
	return nodes
}

// except returns a new list, without some elements.
func except[T any](list []T, drop func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(list), drop)
}

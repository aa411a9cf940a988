package core

import (
	"bytes"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/graph"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxGraphs   = 256
	maxAliases  = 4096
	maxRemoved  = 4096 // names whose removal is remembered
	redialEvery = 250 * time.Millisecond
	retryAfter  = 5 * time.Millisecond // a runner's "not yet"
)

// deployments is the part of a Core that is about graphs.
type deployments struct {
	tensors     *graph.Tensors
	graphs      map[string]*deployment
	instances   map[uint64]*deployment
	removed     map[string]uint64 // the last instance of each graph that has been
	busyGraphs  todo[*deployment]
	waitingMail map[*approach]struct{} // from other hosts, and without space
	redialling  bool
	requests    uint64
}

func newDeployments(store *bookkeeping.Store) deployments {
	return deployments{
		tensors: graph.NewTensors(store), graphs: make(map[string]*deployment), instances: make(map[uint64]*deployment),
		removed: make(map[string]uint64), waitingMail: make(map[*approach]struct{}),
	}
}

// deployment is a graph on this worker. Its workers pass it on to each other
// whenever they link, so one that restarts gets it back.
type deployment struct {
	noted
	c        *Core
	graph    *spec.Graph
	instance uint64
	runtime  *graph.Runtime
	runners  map[*attachment]struct{}
	retrying bool
	warned   map[string]bool
	closed   bool

	aliases      []uint64               // instances under which peers were given the same text
	usedByOthers int64                  // of the arena
	laden        fifo.List[*submission] // whose inputs count at the gate
}

// enter returns the runtime, and sees to it that it advances before the lock is let go.
func (d *deployment) enter() *graph.Runtime {
	d.runtime.SetTime(d.c.now)
	d.c.busyGraphs.add(d)
	return d.runtime
}

// advanceGraphs runs once for all the frames of a burst, so that their requests share a step.
func (c *Core) advanceGraphs() {
	c.checkRoom()
	for d, ok := c.busyGraphs.next(); ok; d, ok = c.busyGraphs.next() {
		if d.closed {
			continue
		}
		if d.runtime.Advance(); d.runtime.Deferred() && !d.retrying {
			d.retrying = true
			c.after(retryAfter, func() {
				d.retrying = false
				d.enter().Retry()
			})
		}
		c.catchUp()
		c.checkRoom()
	}
}

func (c *Core) deployed(name string) (*deployment, error) {
	if d := c.graphs[name]; d != nil {
		return d, nil
	}
	return nil, wire.Errorf(wire.NotFound, "no graph %.80q is deployed on worker %q", name, c.config.Name)
}

// deployForClient does nothing if the same text is deployed already.
func (c *Core) deployForClient(source []byte) error {
	g, err := spec.Compile("the graph file", source)
	if err != nil {
		return wire.Errorf(wire.Invalid, "%v", err)
	} else if old := c.graphs[g.Name]; old != nil && !bytes.Equal(old.graph.Source, source) {
		return wire.Errorf(wire.Invalid, "another graph named %q is deployed; remove it first", g.Name)
	} else if old != nil {
		return nil
	}
	return c.deploy(g, max(uint64(c.now.UnixNano()), c.removed[g.Name]+1))
}

func (c *Core) deployForPeer(p *Peer, f *wire.Deploy) {
	if c.instances[f.Instance] != nil {
		return
	}
	g, err := spec.Compile("the graph file", f.Source)
	if err == nil {
		switch old := c.graphs[g.Name]; {
		case f.Instance <= c.removed[g.Name]:
			c.tell(&p.party, &wire.Undeploy{Graph: g.Name, Instance: c.removed[g.Name]})
		case old != nil && bytes.Equal(old.graph.Source, f.Source) && len(old.aliases) < maxAliases:
			old.aliases, c.instances[f.Instance] = append(old.aliases, f.Instance), old
		case old == nil || old.instance < f.Instance:
			err = c.deploy(g, f.Instance)
		}
	}
	if err != nil {
		c.config.Log.Warn("cannot take a graph from a peer", "peer", p.worker, "cause", err)
	}
}

func (c *Core) deploy(g *spec.Graph, instance uint64) error {
	self, ours := g.Worker(c.config.Name)
	if !ours {
		return wire.Errorf(wire.Invalid, "graph %q does not name worker %q", g.Name, c.config.Name)
	} else if c.refusal.Code != "" {
		return c.refusal
	} else if old := c.graphs[g.Name]; old != nil {
		c.closeGraph(old, wire.Errorf(wire.Closed, "graph %q was deployed anew", g.Name))
	} else if len(c.graphs) >= maxGraphs {
		return wire.Errorf(wire.TooLarge, "worker %q has %d graphs, which is the limit", c.config.Name, maxGraphs)
	}
	d := &deployment{c: c, graph: g, instance: instance, runners: make(map[*attachment]struct{}), warned: make(map[string]bool)}
	d.runtime = graph.New(g, self, c.config.Generation, c.tensors, d)
	c.graphs[g.Name], c.instances[instance] = d, d
	for _, p := range c.peers {
		if p.up {
			d.link(p)
		}
	}
	c.dialGraphWorkers()
	c.noteStages()
	return nil
}

func (d *deployment) link(p *Peer) {
	if id, ours := d.graph.Worker(p.worker); ours {
		d.c.tell(&p.party, &wire.Deploy{Source: d.graph.Source, Instance: d.instance})
		d.enter().Linked(id, p.generation)
	}
}

// dialGraphWorkers keeps trying to link with every worker that a graph names.
func (c *Core) dialGraphWorkers() {
	missing := false
	for _, d := range c.graphs {
		for _, w := range d.graph.Workers {
			if w.Name != c.config.Name && !c.peer(w.Name).up {
				missing = true
			}
		}
	}
	if missing {
		c.redialSoon()
	}
}

func (c *Core) redialSoon() {
	if !c.redialling && len(c.graphs) > 0 {
		c.redialling = true
		c.after(redialEvery, func() {
			c.redialling = false
			c.dialGraphWorkers()
		})
	}
}

func (c *Core) unlinkGraphs(p *Peer, why wire.Error) {
	for _, d := range c.graphs {
		if id, ours := d.graph.Worker(p.worker); ours {
			d.enter().Unlinked(id, why)
			c.redialSoon()
		}
	}
}

// undeploy removes a graph's instances up to the given one, here and on its other workers.
func (c *Core) undeploy(name string, instance uint64) {
	d := c.graphs[name]
	if d == nil || d.instance > instance && c.instances[instance] != d {
		return
	}
	instance = slices.Max(append([]uint64{instance, d.instance}, d.aliases...))
	if len(c.removed) >= maxRemoved {
		clear(c.removed)
	}
	c.removed[name] = instance
	c.closeGraph(d, wire.Errorf(wire.Closed, "graph %q was removed", name))
	for _, w := range d.graph.Workers {
		if p := c.peers[w.Name]; p != nil && p.up {
			c.tell(&p.party, &wire.Undeploy{Graph: name, Instance: instance})
		}
	}
	c.noteStages()
}

func (c *Core) closeGraph(d *deployment, why wire.Error) {
	delete(c.graphs, d.graph.Name)
	for _, instance := range append(d.aliases, d.instance) {
		delete(c.instances, instance)
	}
	d.closed = true
	d.runtime.Close(why)
	for a := range d.runners {
		c.dismissRunner(a, why)
	}
}

func (c *Core) noteStages() {
	runners := 0
	for _, d := range c.graphs {
		runners += len(d.runners)
	}
	c.config.Events.Note(wire.KindNodeStageSetChanged, events.Say("", "graphs", strconv.Itoa(len(c.graphs)), "runners", strconv.Itoa(runners)))
}

func (c *Core) graphStatus() []wire.GraphStatus {
	all := []wire.GraphStatus{}
	for _, name := range slices.Sorted(maps.Keys(c.graphs)) {
		all = append(all, c.graphs[name].enter().Status())
	}
	return all
}

// Install deploys an instance that a pool has recorded.
func (c *Core) Install(source []byte, instance uint64) error {
	g, err := spec.Compile("the graph file", source)
	c.lock()
	defer c.unlock()
	if err != nil || c.instances[instance] != nil || instance <= c.removed[g.Name] {
		return err
	}
	return c.deploy(g, instance)
}

// Uninstall removes an instance that a pool has deleted.
func (c *Core) Uninstall(name string, instance uint64) {
	c.lock()
	defer c.unlock()
	c.undeploy(name, instance)
}

// Runners calls report for each node that a graph places on this worker.
func (c *Core) Runners(report func(graph, node string, running bool, lastEnd string)) {
	c.lock()
	defer c.unlock()
	for _, name := range slices.Sorted(maps.Keys(c.graphs)) {
		c.graphs[name].runtime.Runners(func(node string, running bool, lastEnd string) { report(name, node, running, lastEnd) })
	}
}

package core

import (
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxGraphs   = 256
	maxAliases  = 4096
	maxRemoved  = 4096 // names whose removal is remembered, and spent instances
	redialEvery = 250 * time.Millisecond
	retryAfter  = 5 * time.Millisecond // a runner's "not yet"
)

// deployments is the part of a Core that is about graphs.
type deployments struct {
	tensors     *runtime.Tensors
	graphs      []*deployment // oldest first; it is replaced and never changed, so a loop may close them
	lineages    map[string]*lineage
	spent       map[uint64]struct{} // instances that this worker has left for good
	instances   map[uint64]*deployment
	removed     map[string]uint64 // the last instance of each graph that has been
	busyGraphs  todo[*deployment]
	waitingMail map[*approach]struct{} // from other hosts, and without space
	compiler    compiler
	redialling  bool
	requests    uint64
}

func newDeployments(store *bookkeeping.Store) deployments {
	return deployments{
		tensors: runtime.NewTensors(store), lineages: make(map[string]*lineage), instances: make(map[uint64]*deployment),
		removed: make(map[string]uint64), spent: make(map[uint64]struct{}), waitingMail: make(map[*approach]struct{}),
		compiler: compiler{deferred: make(map[*Peer][]wire.Frame), faults: make(map[*Peer]error)},
	}
}

// deployment is an instance of a graph on this worker. Its workers pass it on to each other
// whenever they link, so one that restarts gets it back.
type deployment struct {
	noted
	c        *Core
	graph    *spec.Graph
	instance uint64
	runtime  *runtime.Runtime
	lineage  *lineage
	replaces bool // earlier instances serve until it is ready
	retrying bool
	warned   map[string]bool
	closed   bool

	aliases      []uint64               // instances under which peers were given the same text
	usedByOthers int64                  // of the arena
	laden        fifo.List[*submission] // whose inputs count at the gate
}

// enter returns the runtime, and sees to it that it advances before the lock is let go.
func (d *deployment) enter() *runtime.Runtime {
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
		if d.runtime.Spent() {
			c.dropSpent(d)
		}
		d.lineage.tend()
		c.catchUp()
		c.checkRoom()
	}
}

func (c *Core) lineageOf(name string) (*lineage, error) {
	if l := c.lineages[name]; l != nil {
		return l, nil
	}
	return nil, wire.Errorf(wire.NotFound, "no graph %.80q is deployed on worker %q", name, c.config.Name)
}

// deployed returns the instance that takes a graph's new requests.
func (c *Core) deployed(name string) (*deployment, error) {
	l, err := c.lineageOf(name)
	if err != nil {
		return nil, err
	} else if l.serving.runtime.Retired() {
		return nil, wire.Errorf(wire.NotFound, "graph %q has moved away from worker %q", name, c.config.Name)
	}
	return l.serving, nil
}

// readyGraphs returns, in order, the names of the graphs that would take a request on this worker now.
func (c *Core) readyGraphs() (names []string) {
	for name, l := range c.lineages {
		if l.ready && c.refusal.Code == "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func (d *deployment) link(p *Peer) {
	if id, ours := d.graph.Worker(p.worker); ours {
		d.c.tell(&p.party, &wire.Deploy{Source: d.graph.Source, Instance: d.instance, Replace: d.replaces, Placement: d.graph.Placement})
		d.enter().Linked(id, p.generation)
	}
}

// dialGraphWorkers keeps trying to link with every worker that a graph needs. Takers dial for themselves.
func (c *Core) dialGraphWorkers() {
	missing := false
	for _, d := range c.graphs {
		for _, w := range d.graph.Workers {
			if w.Name != c.config.Name && !w.Taker && !c.peer(w.Name).up {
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
	delete(c.compiler.faults, p)
	for _, d := range c.graphs {
		if id, ours := d.graph.Worker(p.worker); ours {
			d.enter().Unlinked(id, why)
			c.redialSoon()
		}
	}
}

func (c *Core) noteStages() {
	runners := 0
	for _, l := range c.lineages {
		runners += len(l.runners)
	}
	c.config.Events.Note(wire.KindNodeStageSetChanged, events.Say("", "graphs", strconv.Itoa(len(c.lineages)), "runners", strconv.Itoa(runners)))
}

func (c *Core) graphStatus() []wire.GraphStatus {
	all := []wire.GraphStatus{}
	for _, name := range slices.Sorted(maps.Keys(c.lineages)) {
		all = append(all, c.lineages[name].status())
	}
	return all
}

// Serving returns the instances that take this worker's requests, and have been ready to.
func (c *Core) Serving() (instances []uint64) {
	c.lock()
	defer c.unlock()
	for _, d := range c.graphs {
		if d == d.lineage.serving && d.lineage.proven {
			instances = append(instances, d.instance)
		}
	}
	return instances
}

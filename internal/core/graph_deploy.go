package core

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxInstances bounds a graph's, since a request that never ends keeps a replaced one.
const maxInstances = 64

// Deploy deploys a client's graph without a pool, with the workers that fill its
// vacancies. It does nothing if the same text is the latest already.
func (c *Core) Deploy(g *spec.Graph, workers []string, replace bool) error {
	c.lock()
	defer c.unlock()
	placement, instance := wire.Placement{Workers: workers}, max(uint64(c.now.UnixNano()), c.removed[g.Name]+1)
	l := c.lineages[g.Name]
	if l != nil {
		if bytes.Equal(l.newest().graph.Source, g.Source) {
			return nil
		} else if !replace {
			return wire.Errorf(wire.Invalid, "another graph named %q is deployed; replace it, or remove it first", g.Name)
		}
		placement.Takers, instance = c.present(l), max(instance, l.newest().latest()+1)
	}
	if err := g.Place(placement); err != nil {
		return err
	}
	return c.deploy(g, instance, l != nil)
}

// present lists a graph's workers that are running. A replacement keeps them all, for their clients' sake.
func (c *Core) present(l *lineage) (names []string) {
	for _, d := range l.instances {
		for _, w := range d.graph.Workers {
			if p := c.peers[w.Name]; (w.Name == c.config.Name || p != nil && p.up) && !slices.Contains(names, w.Name) {
				names = append(names, w.Name)
			}
		}
	}
	return names[:min(len(names), wire.MaxGraphWorkers)]
}

func (d *deployment) latest() uint64 { return slices.Max(append([]uint64{d.instance}, d.aliases...)) }

// Install deploys an instance that a pool has recorded.
func (c *Core) Install(f *wire.Deploy) error {
	g, err := compile(f)
	c.lock()
	defer c.unlock()
	if _, spent := c.spent[f.Instance]; err != nil || spent || c.instances[f.Instance] != nil || f.Instance <= c.removed[g.Name] {
		return err
	}
	return c.deploy(g, f.Instance, f.Replace)
}

// deployForPeer takes what came of compiling a peer's graph.
func (c *Core) deployForPeer(p *Peer, f *wire.Deploy, g *spec.Graph, err error) {
	if err == nil {
		switch _, spent := c.spent[f.Instance]; {
		case f.Instance <= c.removed[g.Name]:
			c.tell(&p.party, &wire.Undeploy{Graph: g.Name, Instance: c.removed[g.Name]})
		case spent:
			c.tell(&p.party, farewell(f.Instance))
		case !c.alias(g, f):
			err = c.deploy(g, f.Instance, f.Replace)
		}
	}
	if err != nil {
		c.config.Log.Warn("cannot take a graph from a peer", "peer", p.worker, "cause", err)
	}
}

// alias reports whether a peer's instance is the latest one here under another number.
func (c *Core) alias(g *spec.Graph, f *wire.Deploy) bool {
	l := c.lineages[g.Name]
	if l == nil {
		return false
	}
	d := l.newest()
	same := bytes.Equal(d.graph.Source, g.Source) && slices.Equal(d.graph.Placement.Workers, g.Placement.Workers) &&
		slices.EqualFunc(d.graph.Workers, g.Workers, func(a, b spec.Worker) bool { return a.Name == b.Name })
	if !same || len(d.aliases) >= maxAliases || f.Instance > d.instance && f.Replace || f.Instance < d.instance && d.replaces {
		return false
	}
	d.aliases, c.instances[f.Instance] = append(d.aliases, f.Instance), d
	return true
}

// deploy adds an instance. One that is no replacement ends those before it, and keeps them out.
func (c *Core) deploy(g *spec.Graph, instance uint64, replaces bool) error {
	self, ours := g.Worker(c.config.Name)
	switch l := c.lineages[g.Name]; {
	case !ours:
		return wire.Errorf(wire.Invalid, "graph %q does not name worker %q", g.Name, c.config.Name)
	case c.refusal.Code != "":
		return c.refusal
	case l == nil && len(c.lineages) >= maxGraphs:
		return wire.Errorf(wire.TooLarge, "worker %q has %d graphs, which is the limit", c.config.Name, maxGraphs)
	case l == nil:
	case slices.ContainsFunc(l.instances, func(d *deployment) bool { return d.instance > instance && !d.replaces }):
		return nil
	case !replaces:
		c.closeGraphs(except(l.instances, func(d *deployment) bool { return d.instance > instance }), wire.Errorf(wire.Closed, "graph %q was deployed anew", g.Name))
	case len(l.instances) >= maxInstances:
		return wire.Errorf(wire.TooLarge, "%d instances of graph %q are in use on worker %q, which is the limit", maxInstances, g.Name, c.config.Name)
	}
	d := &deployment{c: c, graph: g, instance: instance, replaces: replaces, lineage: c.lineages[g.Name], warned: make(map[string]bool)}
	if d.lineage == nil {
		d.lineage = &lineage{serving: d}
	}
	l := d.lineage
	d.runtime = runtime.New(g, self, c.config.Generation, c.tensors, d)
	l.shared.Add(d.enter())
	c.lineages[g.Name], c.instances[instance], c.graphs, l.instances = l, d, withInstance(c.graphs, d), withInstance(l.instances, d)
	for _, a := range l.runners {
		_ = a.bind(d) // none of its nodes may be here any more
	}
	for _, p := range c.peers {
		if p.up {
			d.link(p)
		}
	}
	c.dialGraphWorkers()
	c.noteStages()
	return nil
}

func withInstance(list []*deployment, d *deployment) []*deployment {
	return slices.SortedFunc(slices.Values(append(slices.Clip(list), d)), func(a, b *deployment) int { return cmp.Compare(a.instance, b.instance) })
}

package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// upTo returns a graph's instances up to the given one.
func (c *Core) upTo(name string, instance uint64) []*deployment {
	return except(c.graphs, func(d *deployment) bool {
		return d.graph.Name != name || d.instance > instance && c.instances[instance] != d
	})
}

// undeploy removes a graph's instances up to the given one, here and on their other workers.
func (c *Core) undeploy(name string, instance uint64) {
	doomed := c.upTo(name, instance)
	if len(doomed) == 0 {
		return
	} else if len(c.removed) >= maxRemoved {
		clear(c.removed)
	}
	for _, d := range doomed {
		instance = max(instance, d.latest())
	}
	c.removed[name] = instance
	c.closeGraphs(doomed, wire.Errorf(wire.Closed, "graph %q was removed", name))
	for _, d := range doomed {
		d.tellWorkers(&wire.Undeploy{Graph: name, Instance: instance})
	}
	c.noteStages()
}

// farewell tells a peer that this worker has left an instance. Unlike an Undeploy, it spares the requests that can do without it.
func farewell(instance uint64) wire.Frame {
	return &wire.Mail{Instance: instance, Letter: wire.Letter{Kind: wire.LetterLeft}}
}

// Uninstall leaves a graph's instances up to the given one, which a pool has deleted or
// moved away. The other workers may still have a use for them.
func (c *Core) Uninstall(name string, instance uint64) {
	c.lock()
	defer c.unlock()
	doomed, why := c.upTo(name, instance), wire.Errorf(wire.Closed, "graph %q was removed", name)
	c.closeGraphs(doomed, why)
	for _, d := range doomed {
		c.noteSpent(d.instance)
		d.tellWorkers(farewell(d.instance))
	}
	c.noteSpent(instance)
	c.noteStages()
}

// dropSpent closes an instance that has been replaced, and has no request left.
func (c *Core) dropSpent(d *deployment) {
	for _, instance := range append(d.aliases, d.instance) {
		c.noteSpent(instance)
	}
	c.closeGraph(d, wire.Errorf(wire.Closed, "graph %q was replaced", d.graph.Name))
	c.noteStages()
}

func (c *Core) noteSpent(instance uint64) {
	if len(c.spent) >= maxRemoved {
		clear(c.spent)
	}
	c.spent[instance] = struct{}{}
}

func (d *deployment) tellWorkers(f wire.Frame) {
	for _, w := range d.graph.Workers {
		if p := d.c.peers[w.Name]; p != nil && p.up {
			d.c.tell(&p.party, f)
		}
	}
}

// closeGraphs marks them all first, so that their requests fail for the given reason, and not for the loss of a runner.
func (c *Core) closeGraphs(doomed []*deployment, why wire.Error) {
	for _, d := range doomed {
		d.closed = true
	}
	for _, d := range doomed {
		c.closeGraph(d, why)
	}
}

func (c *Core) closeGraph(d *deployment, why wire.Error) {
	l, isIt := d.lineage, func(other *deployment) bool { return other == d }
	c.graphs, l.instances = except(c.graphs, isIt), except(l.instances, isIt)
	for _, instance := range append(d.aliases, d.instance) {
		delete(c.instances, instance)
	}
	abrupt := d.closed || !d.runtime.Spent()
	d.closed = true
	d.runtime.Close(why)
	for _, a := range l.runners {
		c.unbind(a, d, abrupt, why)
	}
	if len(l.instances) == 0 {
		delete(c.lineages, d.graph.Name)
		return
	} else if l.serving == d {
		i := slices.IndexFunc(l.instances, func(other *deployment) bool { return !other.runtime.Retired() })
		l.serving, l.ready, l.proven = l.instances[max(i, 0)], false, false
	}
	l.newest().enter()
}

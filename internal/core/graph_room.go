package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// checkRoom tells the graphs whether the arena is crowded: a send waits for it,
// or half of the room that a graph had when it was last idle is gone.
func (c *Core) checkRoom() {
	if len(c.graphs) == 0 {
		return
	}
	used := c.arena.Stats().Used - c.lent
	for _, d := range c.graphs {
		if d.runtime.Idle() || used < d.usedByOthers {
			d.usedByOthers = used
		}
		if d.runtime.SetCrowded(c.reserving > 0 || used-d.usedByOthers > (c.arenaLimit-d.usedByOthers)/2) {
			d.enter()
		}
		if g := c.gates[d.lane()]; g != nil && g.Crowded() {
			d.lighten(g)
		}
	}
	c.catchUp()
}

func (d *deployment) lane() laneKey {
	return laneKey{Address: wire.Address{Worker: d.c.config.Name, Name: d.graph.Name}, graph: true}
}

// lighten stops counting, at the graph's gate, requests whose inputs have all been freed.
func (d *deployment) lighten(g *gate) {
	for link := d.laden.Front(); link != nil; {
		sub := link.Value
		link = link.Next()
		d.c.scratch.counts = d.c.store.Counts(sub.inputs, d.c.scratch.counts[:0])
		if !slices.ContainsFunc(d.c.scratch.counts, func(holds int) bool { return holds > 0 }) {
			sub.laden.Remove()
			g.Lighten(&sub.route.leg.ticket)
			d.c.agenda.gates.add(g)
		}
	}
}

// Blocked is part of graph.Host.
func (d *deployment) Blocked(r *graph.Runner) string {
	for _, s := range r.Owner.(*attachment).session.sends {
		if s.running && s.state == reserving {
			return d.c.explain(s).Message
		}
	}
	return ""
}

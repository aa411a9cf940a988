package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// checkRoom tells the graphs whether the arena is crowded, and lets go on what may.
func (c *Core) checkRoom() {
	if len(c.graphs)+len(c.waitingMail) == 0 {
		return
	}
	for ap := range c.waitingMail {
		c.agenda.approaches.add(ap)
	}
	c.catchUp()
	used := c.usedBytes()
	for _, d := range c.graphs {
		if d.runtime.Idle() || used < d.usedByOthers {
			d.usedByOthers = used
		}
		if d.runtime.SetCrowded(d.crowdedAt(used)) {
			d.enter()
		}
		if g := c.gates[d.lane()]; g != nil && g.Crowded() {
			d.lighten(g)
		}
	}
	c.catchUp()
}

func (c *Core) usedBytes() int64 { return c.arena.Stats().Used - c.lent }

// crowdedAt reports whether something waits for the arena, or half of the room
// that the graph had when it was last idle would be gone.
func (d *deployment) crowdedAt(used int64) bool {
	return d.c.reserving > 0 || used-d.usedByOthers > (d.c.arenaLimit-d.usedByOthers)/2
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
func (d *deployment) Blocked(r *runtime.Runner) string {
	for _, s := range r.Owner.(*binding).attachment.session.sends {
		if s.running && s.state == reserving {
			return d.c.explain(s).Message
		}
	}
	return ""
}

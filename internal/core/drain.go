package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Drain refuses new passes from now on, those of peers too, and tells the peers
// so. Passes that have entered go on to their end, and consumers are still served.
func (c *Core) Drain() {
	c.lock()
	defer c.unlock()
	c.stopAdmitting(wire.Errorf(wire.Unavailable, "worker %q is draining, and takes no new pass", c.config.Name))
}

// Fail is Drain for a worker that is about to stop: every pass that no consumer
// has fails now, with the reason.
func (c *Core) Fail(why wire.Error) {
	c.lock()
	defer c.unlock()
	c.stopAdmitting(wire.Errorf(wire.Unavailable, "%s", why.Message))
	for s := range c.sessions {
		for _, send := range s.sends {
			c.failUnshipped(send, why)
		}
	}
	for _, d := range c.graphs {
		c.closeGraph(d, why)
	}
	c.router().AbortAll(why)
	for _, a := range c.jobs.assignments {
		if a.crew != nil {
			c.conclude(a, wire.Interrupted, why)
		}
	}
	for _, q := range c.queues {
		for e := range q.All() {
			c.finish(e.Value, why)
		}
	}
}

func (c *Core) stopAdmitting(why wire.Error) {
	first := c.refusal.Code == ""
	c.refusal = why
	c.resume()
	c.capacityChanged("")
	for _, d := range c.graphs {
		d.enter().Drain()
	}
	for _, p := range c.peers {
		if first && p.up {
			c.tell(&p.party, &wire.Leaving{})
		}
	}
}

// peerLeaving fails what has yet to be shipped to a peer that is draining.
func (c *Core) peerLeaving(p *Peer) {
	p.departing = true
	for l := range p.legs.All() {
		if !l.send.running {
			c.failLeg(l, p.errLeaving())
		}
	}
}

func (p *Peer) errLeaving() wire.Error {
	return wire.Errorf(wire.Unavailable, "worker %q is draining, and takes no new pass", p.worker)
}

// failDeparting fails the legs of a new send that go to draining peers, before
// any bytes are copied for them.
func (c *Core) failDeparting(s *send) {
	for _, l := range s.legs {
		if l.peer != nil && l.peer.departing && !s.running {
			c.failLeg(l, l.peer.errLeaving())
		}
	}
}

// Pause holds back clients' new sends until Resume, unless the core is draining.
func (c *Core) Pause() {
	c.lock()
	defer c.unlock()
	c.paused = c.refusal.Code == ""
}

// Resume lets the sends that Pause held back go on.
func (c *Core) Resume() {
	c.lock()
	defer c.unlock()
	c.resume()
}

func (c *Core) resume() {
	c.paused = false
	for _, s := range c.held {
		s.held = false
		c.agenda.sends.add(s)
	}
	c.held = nil
}

// holdBack keeps a new send from its gates while the core is paused.
func (c *Core) holdBack(s *send) {
	if s.held = c.paused && !s.running; !s.held {
		return
	}
	if len(c.held) == cap(c.held) { // forget those that were given up
		c.held = slices.Grow(slices.DeleteFunc(c.held, func(s *send) bool { return s.undone == 0 }), 16)
	}
	c.held = append(c.held, s)
}

// Unfinished counts the passes that are on their way to a channel or a key, or
// in a channel: those of this worker's clients, once for each destination and
// but for those that Pause holds back, and those that peers have shipped or conduct.
func (c *Core) Unfinished() (own, shipped int) {
	c.lock()
	defer c.unlock()
	own = c.unfinished
	for _, s := range c.held {
		own -= s.undone
	}
	for _, p := range c.peers {
		shipped += len(p.pending)
	}
	shipped += c.guests
	for _, d := range c.graphs {
		shipped += d.runtime.Guests()
	}
	return own, shipped
}

// SetChannelLimit changes the limit, for the sends that wait at it too.
func (c *Core) SetChannelLimit(limit int64) {
	c.lock()
	defer c.unlock()
	if limit == c.config.ChannelLimit {
		return
	}
	c.config.ChannelLimit = limit
	c.config.Events.Note(wire.KindNodeLaneCapacityChanged, events.Say("a channel's limit is now "+units.Size(limit)))
	for _, g := range c.gates {
		g.Limit = c.limitOf(g.to)
		c.agenda.gates.add(g)
	}
}

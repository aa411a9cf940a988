package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Drain refuses new passes from now on, those of peers too, and tells the peers
// so. Passes that have entered go on to their end, and consumers are still served.
func (c *Core) Drain() { c.Do(func() { c.refuseNewPasses(errDraining(c.Name)) }) }

func errDraining(worker string) wire.Error {
	return wire.Errorf(wire.Unavailable, "worker %q is draining, and takes no new pass", worker)
}

// Fail is Drain for a worker that is about to stop: every pass that no consumer
// has fails now, with the reason.
func (c *Core) Fail(why wire.Error) {
	c.Do(func() {
		c.refuseNewPasses(wire.Errorf(wire.Unavailable, "%s", why.Message))
		for s := range c.sessions {
			for _, send := range s.sends {
				send.failUnshipped(why)
			}
		}
		for _, f := range c.features {
			f.Fail(why)
		}
		for _, ch := range c.Channels.byName {
			ch.failWaiting(why)
		}
	})
}

func (c *Core) refuseNewPasses(why wire.Error) {
	if c.Refusal.Code == "" {
		for p := range c.Peers.Linked() {
			p.Tell(&wire.Leaving{})
		}
	}
	c.Refusal = why
	c.resume()
	for _, f := range c.features {
		f.Drain()
	}
}

// handleLeaving fails what has yet to be shipped to a peer that is draining.
func (p *Peer) handleLeaving() {
	p.departing = true
	for l := range p.legs.All() {
		l.failIfDeparting()
	}
}

func (l *leg) failIfDeparting() {
	if l.peer != nil && l.peer.departing && !l.send.exempt {
		l.fail(errDraining(l.peer.Worker))
	}
}

// Pause holds back clients' new sends until Resume, unless the core is draining.
func (c *Core) Pause() { c.Do(func() { c.paused = c.Refusal.Code == "" }) }

// Resume lets the sends that Pause held back go on.
func (c *Core) Resume() { c.Do(c.resume) }

func (c *Core) resume() {
	c.paused = false
	for _, s := range c.pausedSends {
		s.paused = false
		c.ready.sends.Add(s)
	}
	c.pausedSends = nil
}

func (s *send) pauseIfAsked() {
	c := s.c
	s.paused = c.paused && !s.exempt
	if !s.paused {
		return
	}
	if len(c.pausedSends) == cap(c.pausedSends) { // forget those that were given up
		c.pausedSends = slices.Grow(slices.DeleteFunc(c.pausedSends, func(s *send) bool { return s.undone == 0 }), 16)
	}
	c.pausedSends = append(c.pausedSends, s)
}

// Unfinished counts what a drain waits for: the passes of this worker's clients, once for each
// destination and but for those that Pause holds back, and the work that it does for other workers.
func (c *Core) Unfinished() (own, others int) {
	c.Do(func() {
		own, others = c.limits.unfinished, c.limits.peerPasses
		for _, s := range c.pausedSends {
			own -= s.undone
		}
		for _, f := range c.features {
			others += f.Unfinished()
		}
	})
	return own, others
}

package core

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// answerExplain says why a send waits, and leaves it waiting.
func (c *Core) answerExplain(s *Session, f *wire.Explain) {
	reply := &wire.Reply{ID: f.ID}
	send := s.sends[f.Send]
	if send != nil && !send.failed() && (send.state < writing || send.state == staged && send.unaccepted > 0) {
		reply.Body = []byte(c.explain(send).Message)
	}
	c.tell(&s.party, reply)
}

// explain says what a send is waiting for.
func (c *Core) explain(s *send) wire.Error {
	if s.session.silent || s.session.leaving {
		return wire.Errorf(wire.Closed, "the client closed before the pass was accepted")
	}
	if s.held {
		return wire.Errorf(wire.Full, "worker %q holds new passes back while it drains for a reload", c.config.Name)
	}
	for _, l := range s.legs {
		before := l.inLane.Prev()
		switch {
		case !l.inLane.Listed():
		case l.ticket.Waiting():
			return wire.Errorf(wire.Full, "channel %s is at its limit: %s; %s",
				l.to.Address, c.limitReached(l), c.holdersFor(l))
		case s.state == ordering && before != nil && before.Value.send.state < writing:
			return wire.Errorf(wire.Full, "an earlier send to %s is waiting for room; %s",
				l.to.Address, c.holdersFor(l))
		case s.state == staged && l.peer != nil && !l.peer.up:
			return c.unanswered(l)
		case s.state == staged:
			return wire.Errorf(wire.Cancelled, "an earlier send to %s is still being written", l.to.Address)
		}
	}
	if s.state == reserving {
		return c.noRoom(s.space)
	}
	for i := range s.routes {
		if s.routes[i].shipped && !s.routes[i].accepted {
			return c.unanswered(s.routes[i].leg)
		}
	}
	return wire.Errorf(wire.Cancelled, "the send was given up before its bytes were staged")
}

func (c *Core) limitReached(l *leg) string {
	if c.isCrowded(l.to) {
		return "it has as many unfinished passes, or as much of their descriptions, as all workers together may send it"
	}
	g, t := l.gate, &l.ticket
	if g.Weight()+t.Weight > g.WeightLimit {
		return fmt.Sprintf("the descriptions of %d unfinished passes take %s of %s, and those of this send %s",
			g.Passes(), units.Size(g.Weight()), units.Size(g.WeightLimit), units.Size(t.Weight))
	}
	return fmt.Sprintf("%d unfinished passes take %s of %s, and this send has %s",
		g.Passes(), units.Size(g.Bytes()), units.Size(g.Limit), units.Size(t.Bytes))
}

func (c *Core) unanswered(l *leg) wire.Error {
	why := wire.Errorf(wire.Cancelled, "worker %q has not answered", l.to.Worker)
	if l.peer != nil && l.peer.far {
		why.Message += "; if its status shows waiting sends, its arena is full" + c.farHolders(l.peer)
	}
	return why
}

func (c *Core) noRoom(sp *space) wire.Error {
	stats := c.arena.Stats()
	return wire.Errorf(wire.Full,
		"the arena of worker %q has no room for %s: %s of %s are in use, and the largest free run is %s; %s",
		c.config.Name, units.Size(arena.Span(sp.items)), units.Size(stats.Used), units.Size(stats.Limit),
		units.Size(stats.LargestFree), c.topHolders())
}

// holdersFor names those who hold most here, and on the host that a leg goes to.
func (c *Core) holdersFor(l *leg) string {
	there := c.farHolders(l.peer)
	if there == "" {
		return c.topHolders()
	}
	return "here, " + c.topHolders() + there
}

// farHolders is a clause to append, which is empty unless a peer on another host has named holders.
func (c *Core) farHolders(p *Peer) string {
	if p == nil || !p.far || len(p.census.heard) == 0 {
		return ""
	}
	return fmt.Sprintf("; on worker %q, %s", p.worker, c.nameHeldOn(p))
}

// topHolders names those who hold most.
func (c *Core) topHolders() string {
	r, known := c.ownRanking()
	if !known {
		return "its holders are too many to count at once, and status lists them"
	}
	peers := c.peersByHolder()
	var parts []string
	for _, h := range r.top {
		text := hasHeld(h.HolderStatus)
		if peers[h.id] != nil {
			text += " (there, " + c.nameHeldOn(peers[h.id]) + ")"
		}
		parts = append(parts, text)
	}
	if r.others > 0 {
		parts = append(parts, fmt.Sprintf("%d others hold less", r.others))
	}
	return cmp.Or(strings.Join(parts, "; "), "nobody holds anything")
}

func (c *Core) nameHeldOn(p *Peer) string {
	var parts []string
	for _, h := range c.heldOn(p) {
		parts = append(parts, hasHeld(h))
	}
	return strings.Join(parts, ", ")
}

func hasHeld(h wire.HolderStatus) string {
	return fmt.Sprintf("%s has held %s for %.1fs", h.Name, units.Size(h.Bytes), h.AgeSeconds)
}

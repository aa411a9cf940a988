package core

import (
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core/channel"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// laneKey is a destination: a channel anywhere, a key on this worker, or with graph, whatever an enclosed frame is for.
type laneKey struct {
	wire.Address
	key, graph bool
	demand     string // of a job
}

// lane lists, in call order, what one client has yet to ship to one destination.
type lane = fifo.List[*leg]

// leg is the part of a send that goes to one destination.
type leg struct {
	noted
	send        *send
	to          laneKey
	first, last *route
	inLane      fifo.Node[*leg] // until it is shipped or has failed

	gate   *gate
	ticket channel.Ticket[*leg]

	peer    *Peer // nil for this worker
	forPeer fifo.Node[*leg]
}

// route is one pass going to one destination.
type route struct {
	pass *outgoing
	to   laneKey
	leg  *leg
	next *route // of the leg

	shipped  bool
	accepted bool
	done     bool
	failure  wire.Error
	unknown  bool // it was lost with a peer, whose consumer may have had it or may yet get it

	// Where it is, from when it is shipped until it is done.
	entry      *entry
	key        *key
	shipment   *delivery
	submission *submission
}

func (c *Core) enterLanes(s *send) {
	s.unaccepted, s.undone = len(s.routes), len(s.routes)
	c.unfinished += len(s.routes)
	for i := range s.routes {
		r := &s.routes[i]
		line := s.session.lanes[r.to]
		if line == nil {
			line = new(lane)
			s.session.lanes[r.to] = line
		}
		if back := line.Back(); back != nil && back.Value.send == s {
			r.leg = back.Value
			r.leg.last.next = r
		} else {
			r.leg = &leg{send: s, to: r.to, first: r}
			s.legs = append(s.legs, r.leg)
			line.Push(&r.leg.inLane, r.leg)
			if r.to.Worker != c.config.Name {
				r.leg.peer = c.peer(r.to.Worker)
				r.leg.peer.legs.Push(&r.leg.forPeer, r.leg)
			}
		}
		r.leg.last = r
		r.leg.ticket.Bytes += r.pass.layout.Bytes
		r.leg.ticket.Weight += r.pass.weight()
		r.leg.ticket.Passes++
	}
}

func (c *Core) leaveLane(l *leg) {
	if next := l.inLane.Next(); next != nil {
		c.agenda.legs.add(next.Value)
		c.agenda.sends.add(next.Value.send)
	} else if l.inLane.Prev() == nil {
		delete(l.send.session.lanes, l.to)
	}
	l.inLane.Remove()
	l.forPeer.Remove()
}

// ship hands a leg's passes to their destination, if it is their turn.
func (c *Core) ship(l *leg) {
	if l.send.state != staged || !l.inLane.Listed() || l.inLane.Prev() != nil || l.peer != nil && !l.peer.up {
		return
	}
	c.leaveLane(l)
	for r := l.first; r != nil; r = r.next {
		r.shipped = true
		switch {
		case l.peer != nil:
			c.shipToPeer(r)
		case l.to.graph:
			c.shipEnclosed(r)
		case l.to.key:
			c.publish(r)
		default:
			c.shipToChannel(r)
		}
		c.dropSafety(r.pass)
	}
}

func (c *Core) shipToChannel(r *route) {
	if err := c.admitChannel(r.to.Name); err != nil {
		c.settle(r, wire.AsError(err))
		return
	}
	q := c.queue(r.to.Name)
	r.entry = c.enqueue(q, c.holdFor(r, q.holder), r.pass.ttl)
	r.entry.route = r
	c.addLoad(r.entry)
	c.accept(r)
}

// holdFor holds a route's pass at its destination.
func (c *Core) holdFor(r *route, holder bookkeeping.Holder) grip {
	return c.inherit(holder, &r.pass.safety, r.pass.unshipped == 1)
}

// dropSafety counts one route as no longer needing the pass's safety hold.
func (c *Core) dropSafety(p *outgoing) {
	if p.unshipped--; p.unshipped == 0 && p.safety.pass != nil {
		c.release(p.safety, nil)
	}
}

func (c *Core) accept(r *route) {
	if !r.accepted {
		if r.accepted = true; r.to.key {
			c.unfinished--
		}
		r.leg.send.unaccepted--
		c.agenda.sends.add(r.leg.send)
	}
}

// settle records a route's final outcome.
func (c *Core) settle(r *route, failure wire.Error) {
	l := r.leg
	r.done, r.failure = true, failure
	r.entry, r.key, r.shipment, r.submission = nil, nil, nil, nil
	c.accept(r)
	if l.send.undone--; !r.to.key {
		c.unfinished--
		c.latencies.Done.Observe(c.now.Sub(l.send.since), 1)
	}
	c.agenda.sends.add(l.send)
	c.routeEnded(r)
	if l.gate != nil {
		l.gate.Finish(&l.ticket, r.pass.layout.Bytes)
		c.agenda.gates.add(l.gate)
	}
}

// failLeg fails a leg that has not been shipped.
func (c *Core) failLeg(l *leg, why wire.Error) {
	if l.ticket.Waiting() {
		l.send.atGates--
	}
	c.leaveLane(l)
	for r := l.first; r != nil; r = r.next {
		c.settle(r, why)
		c.dropSafety(r.pass)
	}
}

func (c *Core) failUnshipped(s *send, why wire.Error) {
	if s.bare != nil && s.failure.Code == "" {
		s.failure = why
	}
	for _, l := range s.legs {
		if l.inLane.Listed() {
			c.failLeg(l, why)
		}
	}
	c.agenda.sends.add(s)
}

// cancel withdraws a send's passes from wherever they wait, and answers for
// those whose peer has not.
func (c *Core) cancel(s *send, unlessAccepted bool) {
	if unlessAccepted && s.reported >= wire.Accepted {
		return
	}
	if s.bare != nil || s.unaccepted > 0 {
		why := c.explain(s)
		if s.state == reserving && why.Code == wire.Full && !s.failed() {
			c.allocationFailed(s, why)
		}
		c.failUnshipped(s, why)
	}
	why := wire.Errorf(wire.Cancelled, "the sender cancelled the pass")
	for i := range s.routes {
		switch r := &s.routes[i]; {
		case r.done || r.accepted && unlessAccepted:
		case r.entry != nil:
			c.withdraw(r.entry, why)
		case r.key != nil:
			c.unpublish(r.key, why)
		case r.submission != nil:
			r.submission.cancel(wire.Errorf(wire.Cancelled, "request %s was cancelled%s", r.submission.ticket.Name, r.submission.waiting()))
		case r.shipment != nil:
			c.tell(r.shipment.party, &wire.Revoke{Shipment: r.shipment.id})
		}
	}
	if s.unaccepted > 0 && s.reported < wire.Accepted {
		c.progress(s, wire.Accepted)
	}
}

// report tells a client of the steps that its send has newly reached, and
// forgets the send once nothing more can be asked about it.
func (c *Core) report(s *send) {
	last := wire.Accepted
	if s.wantDone {
		last = wire.Done
	}
	switch {
	case s.reported >= last || s.bare != nil && s.failure.Code == "":
	case s.undone == 0:
		c.progress(s, wire.Done)
	case s.unaccepted == 0 && s.reported < wire.Accepted:
		c.progress(s, wire.Accepted)
	}
	if s.undone == 0 && s.state >= staged {
		c.reweigh(s, 0)
		if len(s.passes) > 1 { // a view that is kept of one keeps them all
			for i := range s.passes {
				s.passes[i].metadata = nil
			}
		}
	}
	if s.reported >= last && s.state >= staged && s.session.sends[s.id] == s {
		delete(s.session.sends, s.id)
	}
}

func (c *Core) progress(s *send, step wire.Step) {
	s.reported = step
	f := &wire.Progress{ID: s.id, Step: step, Error: s.failure}
	room := wire.MaxDescription
	for i := range s.routes {
		failure := wire.Failure{Route: i, Unknown: s.routes[i].unknown, Error: s.routes[i].failure}
		if !s.routes[i].accepted {
			failure.Unknown, failure.Error = true, c.unanswered(s.routes[i].leg)
		}
		if room -= len(failure.Error.Message); room < 0 {
			failure.Error.Message = string(failure.Error.Code)
		}
		if failure.Error.Code != "" {
			f.Failures = append(f.Failures, failure)
		}
	}
	c.tell(&s.session.party, f)
}

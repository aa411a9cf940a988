package core

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/core/channel"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// leg is the part of a send that goes to one lane.
type leg struct {
	Listed
	send        *send
	lane        Lane
	first, last *Route
	inLane      fifo.Node[*leg] // until it is shipped or has failed

	gate   *gate
	ticket channel.Ticket[*leg]

	peer    *Peer // nil for this worker
	forPeer fifo.Node[*leg]
}

// Route is one pass going to one destination.
type Route struct {
	// OnCancel is set by the destination, and is called if the sender withdraws the pass.
	OnCancel func(why wire.Error)

	pass *outgoing
	to   Target
	leg  *leg
	next *Route // of the leg

	quietAs  uint64 // its shipment's id, if the peer may keep its answer back
	accepted bool
	done     bool
	failure  wire.Error
	unknown  bool // it was lost with a peer, whose consumer may have had it or may yet get it
}

// enterLanes puts a new send behind the client's earlier ones to the same addresses.
func (s *send) enterLanes() {
	s.unaccepted, s.undone = len(s.routes), len(s.routes)
	s.c.limits.unfinished += len(s.routes)
	for i := range s.routes {
		r := &s.routes[i]
		line := s.session.lanes[r.to.Lane]
		if line == nil {
			line = new(fifo.List[*leg])
			s.session.lanes[r.to.Lane] = line
		}
		if back := line.Back(); back != nil && back.Value.send == s {
			r.leg = back.Value
			r.leg.last.next = r
		} else {
			r.leg = s.newLeg(r)
			line.Push(&r.leg.inLane, r.leg)
		}
		r.leg.last = r
		r.leg.ticket.Bytes += r.pass.Layout.Bytes
		r.leg.ticket.Overhead += r.pass.overhead() + r.pass.enclosed
		r.leg.ticket.Passes++
	}
}

func (s *send) newLeg(first *Route) *leg {
	l := &leg{send: s, lane: first.to.Lane, first: first}
	s.legs = append(s.legs, l)
	if l.lane.Worker != s.c.Name {
		l.peer = s.c.Peers.Dial(l.lane.Worker)
		l.peer.legs.Push(&l.forPeer, l)
	}
	return l
}

func (l *leg) isBehindUnplaced() bool {
	before := l.inLane.Prev()
	return before != nil && before.Value.send.state < writing
}

func (l *leg) leaveLane() {
	if next := l.inLane.Next(); next != nil {
		l.send.c.ready.legs.Add(next.Value)
		l.send.c.ready.sends.Add(next.Value.send)
	} else if l.inLane.Prev() == nil {
		delete(l.send.session.lanes, l.lane)
	}
	l.inLane.Remove()
	l.forPeer.Remove()
}

// ship hands a staged leg's passes to their destination, if it is their turn.
func (l *leg) ship() {
	if l.send.state != staged || !l.inLane.Listed() || l.inLane.Prev() != nil || l.peer != nil && !l.peer.Up() {
		return
	}
	l.leaveLane()
	for r := l.first; r != nil; r = r.next {
		r.to.Destination(r)
		r.dropSafety()
	}
}

// fail fails a leg that has not been shipped.
func (l *leg) fail(why wire.Error) {
	if l.ticket.Waiting() {
		l.send.atGates--
	}
	l.leaveLane()
	for r := l.first; r != nil; r = r.next {
		r.Settle(why)
		r.dropSafety()
	}
}

// From returns the client that sent the pass.
func (r *Route) From() *Session { return r.leg.send.session }

// TTL returns how long the pass may wait at its destination, or zero.
func (r *Route) TTL() time.Duration { return wire.Duration(r.pass.ttl) }

// Tensors returns the pass's safety hold, which lasts until the Destination returns.
func (r *Route) Tensors() Hold { return r.pass.safety }

// TakeTensors returns a hold that the Destination owns. The last route gets the safety hold itself.
func (r *Route) TakeTensors() Hold {
	held := r.pass.safety
	if holds := &r.leg.send.c.Holds; r.pass.unshipped > 1 {
		return holds.Copy(holds.Transit, held)
	}
	r.pass.safety = Hold{}
	return held
}

func (r *Route) dropSafety() {
	r.pass.unshipped--
	if r.pass.unshipped == 0 {
		r.leg.send.c.Holds.Release(r.pass.safety)
	}
}

// Accept records that the destination has the pass, so that its sender may exit.
func (r *Route) Accept() {
	if r.accepted {
		return
	}
	s := r.leg.send
	r.accepted = true
	if r.to.Lane.Kind == KeyLane {
		s.c.limits.unfinished--
		r.leaveSpan() // a key may stay for ever
	}
	s.unaccepted--
	s.c.ready.sends.Add(s)
}

// Settle records the route's outcome, once.
func (r *Route) Settle(failure wire.Error) {
	s := r.leg.send
	r.done, r.failure, r.OnCancel = true, failure, nil
	r.Accept()
	s.undone--
	if r.to.Lane.Kind != KeyLane {
		s.c.limits.unfinished--
		s.c.totals.Latencies.Done.Observe(s.c.Now.Sub(s.since), 1)
		r.leaveSpan()
	}
	s.c.ready.sends.Add(s)
	r.noteEnded()
	if g := r.leg.gate; g != nil {
		g.Finish(&r.leg.ticket, r.pass.Layout.Bytes)
		s.c.ready.gates.Add(g)
	}
}

// Settled reports whether the route has its outcome.
func (r *Route) Settled() bool { return r.done }

// StopCounting takes the route's bytes off its gate before it is settled, since they have been freed.
func (r *Route) StopCounting() {
	r.leg.gate.Lighten(&r.leg.ticket)
	r.leg.send.c.ready.gates.Add(r.leg.gate)
}

func (s *send) failUnshipped(why wire.Error) {
	if s.bare != nil && s.failure.Code == "" {
		s.failure = why
	}
	for _, l := range s.legs {
		if l.inLane.Listed() {
			l.fail(why)
		}
	}
	s.c.ready.sends.Add(s)
}

var errCancelled = wire.Errorf(wire.Cancelled, "the sender cancelled the pass")

// cancel withdraws a send's passes from wherever they wait, and answers for
// those whose peer has not.
func (s *send) cancel(unlessAccepted bool) {
	askedPeers := s.hurryForCancel()
	if unlessAccepted && (askedPeers || s.reported >= wire.Accepted) {
		return
	}
	if s.bare != nil || s.unaccepted > 0 {
		why := s.explain()
		if s.state == reserving && why.Code == wire.Full && !s.failed() {
			s.noteAllocationFailed(why)
		}
		s.failUnshipped(why)
	}
	for i := range s.routes {
		if r := &s.routes[i]; r.OnCancel != nil && (!r.accepted || !unlessAccepted) {
			r.OnCancel(errCancelled)
		}
	}
	if !askedPeers && s.unaccepted > 0 && s.reported < wire.Accepted {
		s.tellProgress(wire.Accepted)
	}
}

// report tells a client of the steps that its send has newly reached, and
// forgets the send once nothing more can be asked about it.
func (s *send) report() {
	last := wire.Accepted
	if s.wantDone {
		last = wire.Done
	}
	switch {
	case s.reported >= last || s.bare != nil && s.failure.Code == "":
	case s.undone == 0:
		s.tellProgress(wire.Done)
	case s.unaccepted > 0 || s.reported >= wire.Accepted:
	case s.quiet && s.undone == len(s.routes): // so none has failed
		s.c.keptAnswers.keep(&s.keptAnswer, s)
	default:
		s.tellProgress(wire.Accepted)
	}
	if s.undone == 0 && s.state >= staged {
		s.setOverhead(0)
	}
	if s.reported >= last && s.state >= staged && s.session.sends[s.id] == s {
		delete(s.session.sends, s.id)
	}
}

func (s *send) tellProgress(step wire.Step) {
	s.reported = step
	s.keptAnswer.Remove()
	f := &wire.Progress{ID: s.id, Step: step, Error: s.failure}
	room := wire.MaxDescription
	for i := range s.routes {
		r := &s.routes[i]
		failure := wire.Failure{Route: i, Unknown: r.unknown, Error: r.failure}
		if !r.accepted {
			failure.Unknown, failure.Error = true, r.leg.unanswered()
		}
		room -= len(failure.Error.Message)
		if room < 0 {
			failure.Error.Message = string(failure.Error.Code)
		}
		if failure.Error.Code != "" {
			f.Failures = append(f.Failures, failure)
		}
	}
	s.session.Tell(f)
}

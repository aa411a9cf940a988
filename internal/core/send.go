package core

import (
	"context"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/core/channel"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// state is how far a send has come. It only ever moves forward, except that a
// bare reservation starts again from ordering when its Send comes.
type state uint8

const (
	ordering  state = iota // behind an earlier send that has no space yet
	gating                 // waiting at its channels' gates
	reserving              // waiting for the arena
	writing                // the client may be writing its space
	staged                 // its tensors are in the store
	dropped                // it failed before that, and has no space
)

// send is a batch of passes on its way from a client to its destinations.
type send struct {
	Listed
	c        *Core
	session  *Session
	id       uint64
	since    time.Time
	state    state
	noWait   bool
	wantDone bool
	quiet    bool // see wire.Send
	pulled   bool // the client needs no places
	paused   bool // it waits for the core to resume
	exempt   bool // see Target

	passes   []outgoing
	routes   []Route
	legs     []*leg
	overhead int64

	space   Space              // empty once staged or dropped
	placed  bool               // the space is reserved, and it is this send's to free it
	written bool               // and the client has filled it
	bare    *wire.Layout       // of a reservation whose Send has not come
	keptAs  uint64             // the delivery under which a reservation's client may keep its tensors
	claim   int64              // what a reservation counts for, until it is sent
	kept    bool               // the client keeps them, so the store owns the space
	pull    *Pull              // while the worker copies into the space
	giveUp  context.CancelFunc // ends the wait for the arena

	backlog    load
	atGates    int // legs that wait in line
	unaccepted int // routes
	undone     int
	reported   wire.Step
	keptAnswer fifo.Node[quiet]
	failure    wire.Error // of a bare reservation, which has no route to carry it
}

// outgoing is one pass of a send.
type outgoing struct {
	*Pass     // apart, since holds keep it long after the send
	ttl       int64
	enclosed  int64 // bytes
	safety    Hold  // keeps the tensors until every route has its own hold
	unshipped int

	operation      events.Operation
	routes, undone int
	failure        *wire.Error // of the first route that failed
	span           *sendSpan   // nil unless it is traced
}

// advance takes a send as far as it can go now, and tells its client.
func (s *send) advance() {
	if s.failed() {
		s.discard()
		s.report()
		return
	}
	if s.state == ordering && !s.paused && s.inOrder() {
		s.joinGates()
	}
	if s.state == gating && s.atGates == 0 {
		s.reserve()
	}
	if s.state == writing && s.written {
		s.stage()
	}
	if s.state < writing {
		s.c.Holders.countAhead()
	}
	s.report()
}

// inOrder reports whether every earlier send of the client to the same
// addresses has its space. Were a later one to take space first, it could keep
// the earlier one out of the arena while waiting for it.
func (s *send) inOrder() bool { return !slices.ContainsFunc(s.legs, (*leg).isBehindUnplaced) }

func (s *send) joinGates() {
	s.setState(gating)
	for _, l := range s.legs {
		if l.lane.Kind != KeyLane && !s.exempt && l.inLane.Listed() {
			l.ticket.Value, l.ticket.Placed = l, s.placed
			l.gate = s.c.Gates.open(l.lane, l.first.to.Share)
			l.gate.Join(&l.ticket)
			s.atGates++
			s.c.ready.gates.Add(l.gate)
		}
	}
}

// reserve gets a send its space, for the whole batch or not at all.
func (s *send) reserve() {
	if s.placed || s.c.Memory.TryReserve(&s.space) {
		s.granted()
		return
	}
	s.setState(reserving)
	s.advanceTickets(channel.Reserving)
	s.giveUp = s.c.Memory.ReserveAsync(&s.space, s.noWait, func(why wire.Error) {
		if why.Code != "" && !s.failed() {
			s.noteAllocationFailed(why)
			s.failUnshipped(why)
		}
		s.setState(gating)
		s.placed = why.Code == ""
		if !s.failed() {
			s.granted()
		}
		s.advance()
	})
}

// granted tells the client where to write, unless the bytes are there already or the worker copies them.
func (s *send) granted() {
	s.placed = true
	s.setState(writing)
	s.advanceTickets(channel.Flowing)
	s.noteReached(wire.KindRequestAdmitted)
	for _, l := range s.legs {
		if next := l.inLane.Next(); next != nil {
			s.c.ready.sends.Add(next.Value.send)
		}
	}
	if s.pull != nil {
		close(s.pull.granted)
	}
	if s.written || s.pulled {
		return
	}
	extents := s.space.Extents
	if !s.session.Brief {
		_, extents = s.space.perTensor()
	}
	places := s.c.scratch.places.Resize(len(extents))
	s.c.scratch.places = places[:0]
	var last uint32
	for i, e := range extents {
		places.Set(i, e.Segment, e.Offset)
		if e.Segment != last {
			last = e.Segment
			s.session.share(segmentKey{id: last}, writable)
		}
	}
	s.session.Tell(&wire.Reserved{ID: s.id, Places: places, Delivery: s.keptAs})
}

// commit takes the client's word that it has filled the space.
func (s *send) commit() error {
	switch {
	case s == nil:
	case s.state != writing || s.bare != nil:
		return wire.Errorf(wire.Invalid, "send %d has no reservation to commit", s.id)
	case s.pull != nil:
		return wire.Errorf(wire.Invalid, "send %d was committed before its pulls were answered", s.id)
	default:
		s.written = true
		s.advance()
	}
	return nil
}

// stage stamps a send's tensors into the store, each pass under a safety hold, and readies its legs.
func (s *send) stage() {
	c := s.c
	for i, own := range s.space.eachPass {
		p := &s.passes[i]
		if p.unshipped == 0 {
			c.Memory.Free(own...)
			continue
		}
		if !s.kept {
			p.safety = c.Holds.Stamp(c.Holds.Transit, p.Pass, own)
		}
		c.totals.PassesStaged++
		c.totals.BytesStaged += uint64(p.Layout.Bytes)
		c.totals.Latencies.Stage.Observe(c.Now.Sub(s.since), 1)
	}
	s.setState(staged)
	s.noteReached(wire.KindRequestExecutionStarted)
	for _, l := range s.legs {
		c.ready.legs.Add(l)
	}
	if !s.pulled && !s.session.embedded && s.keptAs == 0 {
		s.session.leases.lend(s.space.Span)
	}
	s.dropSpace()
}

func (s *send) advanceTickets(to channel.Stage) {
	for _, l := range s.legs {
		if l.gate != nil && l.ticket.Passes > 0 {
			l.gate.Advance(&l.ticket, to)
		}
	}
}

func (s *send) setState(to state) {
	if s.state < writing {
		s.session.blocked--
	}
	s.state = to
	if to < writing {
		s.session.blocked++
	} else {
		s.setBacklog(load{})
	}
}

// abort ends a send that is not committed, and frees its space.
func (s *send) abort() {
	if s != nil && s.state < staged {
		s.cancel(false)
		s.written = true
		s.advance()
	}
}

// failed reports whether a send that is not staged has nowhere left to go.
func (s *send) failed() bool {
	return s.state < staged && s.undone == 0 && (s.bare == nil || s.failure.Code != "")
}

// discard frees a failed send's space, unless someone else is using it.
func (s *send) discard() {
	if s.pull != nil {
		s.pull.cancel()
	}
	switch {
	case s.state == reserving:
		s.giveUp()
	case s.pull == nil && (s.state != writing || s.written):
		if s.placed && !s.kept {
			s.c.Memory.Free(s.space.Extents...)
		}
		s.dropSpace()
		s.session.setClaim(&s.claim, 0)
		s.setState(dropped)
	}
}

func (s *send) dropSpace() {
	s.space = Space{}
	s.placed = false
}

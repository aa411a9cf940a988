package core

import (
	"bytes"
	"cmp"
	"context"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// state is how far a send has come. It only ever moves forward, except that a
// bare reservation starts again from ordering when its Send comes.
type state uint8

const (
	ordering  state = iota // behind an earlier send that has no space yet
	gating                 // waiting at its channels' gates
	reserving              // a goroutine waits for the arena on its behalf
	writing                // the client may be writing its space
	staged                 // its tensors are in the store
	dropped                // it failed before that, and has no space
)

// send is a batch of passes on its way from a client to its destinations.
type send struct {
	noted
	session  *Session
	id       uint64
	since    time.Time
	state    state
	noWait   bool
	wantDone bool
	pulled   bool // the client needs no places
	held     bool // it waits for the core to resume

	enclosed wire.Frame // for a graph
	running  bool       // it is for a request that has begun

	passes []outgoing
	routes []route
	legs   []*leg
	weight int64

	space   *space       // nil once staged or dropped
	placed  bool         // space.extents are reserved, and it is this send's to free them
	written bool         // and the client has filled them
	bare    *wire.Layout // of a reservation whose Send has not come
	keptAs  uint64       // the delivery under which a reservation's client may keep its tensors
	claim   int64        // what a reservation counts for, until it is sent
	kept    bool         // it does, so the store owns the space
	pulls   pulling
	giveUp  context.CancelFunc // ends the wait for the arena

	backlog    backlog
	atGates    int // legs that wait in line
	unaccepted int // routes
	undone     int
	reported   wire.Step
	failure    wire.Error // of a bare reservation, which has no route to carry it
}

// outgoing is one pass of a send.
type outgoing struct {
	pass
	ttl       int64
	enclosed  int64 // bytes
	safety    grip  // keeps the tensors until every route has its own hold
	unshipped int

	operation      events.Operation
	routes, undone int
	failure        *wire.Error // of the first route that failed
}

// space is what a send asks of the arena, and what it was given.
type space struct {
	items   []arena.Item
	extents []arena.Extent
	bytes   int64        // without padding
	first   *wire.Layout // whose items lie at the start, even after recycling
}

func (c *Core) handleSend(s *Session, f *wire.Send) error {
	send := s.sends[f.ID]
	if send != nil && (send.bare == nil || send.state != writing || f.Lease != 0) {
		return wire.Errorf(wire.Invalid, "send id %d is in use", f.ID)
	}
	var leased arena.Extent
	if f.Lease != 0 {
		var err error
		if leased, err = c.useLease(s, f); err != nil {
			return err
		}
	}
	if send == nil {
		send = c.newSend(s, f.ID)
	} else {
		send.written = true
		send.setState(ordering)
		if f.Keep {
			c.keep(send)
		}
		c.setClaim(&s.party, &send.claim, 0)
	}
	send.noWait, send.wantDone, send.pulled = f.NoWait, f.WantDone, f.Pulled

	err := c.read(send, f.Passes)
	if f.Lease != 0 {
		err = c.placeInLease(send, leased, err)
	} else if err == nil {
		err = c.checkSize(send)
	}
	if err != nil {
		c.rejected(s, len(f.Passes), wire.AsError(err))
		c.reject(send, err)
		return nil
	}
	if p := &send.passes[0]; send.kept {
		p.safety = c.hold(c.transit, grip{&p.pass, s.deliveries[send.keptAs].hold})
	}
	send.bare = nil
	c.enterLanes(send)
	c.received(send)
	c.failDeparting(send)
	c.holdBack(send)
	c.advance(send)
	if c.catchUp(); send.noWait && send.state < reserving {
		c.cancel(send, false)
	} else if send.state < writing {
		c.reached(send, wire.KindRequestQueued)
	}
	return nil
}

func (c *Core) handleReserve(s *Session, f *wire.Reserve) error {
	if s.sends[f.ID] != nil {
		return wire.Errorf(wire.Invalid, "send id %d is in use", f.ID)
	}
	send := c.newSend(s, f.ID)
	layout, err := s.layouts.Parse(f.Table)
	if err == nil {
		send.space.add(layout)
		err = cmp.Or(s.admit(), c.refusal.Err(), c.checkSize(send), c.admitSend(send, weigh(layout, nil)))
	}
	if err == nil {
		err = c.claimReservation(send, layout)
	}
	if err != nil {
		c.reject(send, err)
		return nil
	}
	send.bare, send.keptAs = layout, c.nextID()
	c.advance(send)
	return nil
}

// keep gives a reservation's client a hold on its tensors. Views that it made to
// write them then stay valid, whatever becomes of the send.
func (c *Core) keep(s *send) {
	to := &s.session.party
	g := grip{&pass{layout: s.bare}, c.stamp(to.holder, s.bare, s.space.extents)}
	d := &delivery{grip: g, id: s.keptAs, party: to}
	c.setClaim(to, &d.claim, s.claim)
	to.deliveries[d.id], s.kept = d, true
}

func (c *Core) newSend(s *Session, id uint64) *send {
	send := &send{session: s, id: id, since: c.now, space: c.newSpace()}
	s.sends[id] = send
	s.blocked++
	return send
}

func (s *Session) admit() error {
	if s.leaving {
		return wire.Errorf(wire.Closed, "%s is closing", s.name)
	}
	if s.blocked > maxRequests {
		return wire.Errorf(wire.TooLarge, "%s has %d sends waiting, which is the limit", s.name, maxRequests)
	}
	return nil
}

func (s *send) setState(to state) {
	if s.state < writing {
		s.session.blocked--
	}
	if s.state = to; to < writing {
		s.session.blocked++
	} else {
		s.setBacklog(backlog{})
	}
}

// read checks the passes of a Send frame, and builds the send's routes.
func (c *Core) read(s *send, passes []wire.Pass) error {
	if err := cmp.Or(s.session.admit(), c.unwrap(s, passes), c.admitWork(s)); err != nil {
		return err
	} else if c.refusal.Code != "" && !s.running {
		return c.refusal
	}
	if s.failure.Code != "" {
		return s.failure // its reservation was cancelled
	}
	if len(passes) == 0 {
		return wire.Errorf(wire.Invalid, "a batch has no pass")
	}
	if s.bare != nil && (len(passes) != 1 || !bytes.Equal(passes[0].Table.Specs, s.bare.Table.Specs)) {
		return wire.Errorf(wire.Invalid, "the tensors sent are not those that were reserved")
	}
	s.passes = make([]outgoing, len(passes))
	var tensors, description int
	var size, weight int64
	for i := range passes {
		p := &passes[i]
		layout, err := s.session.layouts.Parse(p.Table)
		if err != nil {
			return err
		}
		s.passes[i] = outgoing{pass: pass{layout: layout, metadata: bytes.Clone(p.Metadata)}, ttl: p.TTL, enclosed: int64(len(p.Enclosed))}
		if err := c.readRoutes(s, &s.passes[i], p); err != nil {
			return err
		}
		tensors, description = tensors+len(layout.Tensors), description+layout.DescriptionSize(p.Metadata)
		if err := wire.CheckBatch(tensors, len(s.routes), description); err != nil {
			return err
		}
		if size += layout.Bytes; size > wire.MaxBytes {
			return wire.Errorf(wire.TooLarge, "a batch is larger than %d bytes", int64(wire.MaxBytes))
		}
		if weight += s.passes[i].weight(); s.bare == nil {
			s.space.add(layout)
		}
	}
	return c.admitSend(s, weight)
}

func (c *Core) readRoutes(s *send, out *outgoing, p *wire.Pass) error {
	if s.enclosed != nil {
		s.routes[0].pass, out.unshipped = out, 1
	}
	for _, to := range p.To {
		address, err := wire.ParseAddress(to)
		if err != nil {
			return err
		}
		s.routes = append(s.routes, route{pass: out, to: laneKey{Address: address}})
		out.unshipped++
	}
	if p.Key != "" {
		if err := wire.CheckName("key", p.Key); err != nil {
			return err
		}
		s.routes = append(s.routes, route{pass: out, to: laneKey{Address: wire.Address{Worker: c.config.Name, Name: p.Key}, key: true}})
		out.unshipped++
	}
	if out.unshipped == 0 {
		return wire.Errorf(wire.Invalid, "a pass has neither an address nor a key")
	}
	return nil
}

// reject fails a send that has entered no lane, and that nobody is writing.
func (c *Core) reject(s *send, err error) {
	s.routes, s.bare, s.failure = nil, nil, wire.AsError(err)
	c.advance(s)
}

// commit stages a send whose client has filled its space.
func (c *Core) commit(s *send) error {
	if s == nil {
		return nil
	}
	if s.state != writing || s.bare != nil {
		return wire.Errorf(wire.Invalid, "send %d has no reservation to commit", s.id)
	}
	if s.pulls.count > 0 {
		return wire.Errorf(wire.Invalid, "send %d was committed before its pulls were answered", s.id)
	}
	s.written = true
	c.advance(s)
	return nil
}

// abort ends a send that is not committed, and frees its space.
func (c *Core) abort(s *send) {
	if s == nil || s.state >= staged {
		return
	}
	c.cancel(s, false)
	s.written = true
	c.advance(s)
}

func (c *Core) newSpace() *space {
	spaces := c.scratch.spaces
	if len(spaces) == 0 {
		return new(space)
	}
	c.scratch.spaces = spaces[:len(spaces)-1]
	return spaces[len(spaces)-1]
}

// recycle takes a send's space for reuse, without freeing its extents.
func (c *Core) recycle(s *send) {
	const kept = 16
	if len(c.scratch.spaces) < kept {
		s.space.items, s.space.extents, s.space.bytes = s.space.items[:0], s.space.extents[:0], 0
		c.scratch.spaces = append(c.scratch.spaces, s.space)
	}
	s.space, s.placed = nil, false
}

func (sp *space) add(layout *wire.Layout) {
	first := len(sp.items)
	sp.items, sp.extents = resize(sp.items, first+len(layout.Tensors)), resize(sp.extents, first+len(layout.Tensors))
	if sp.bytes += layout.Bytes; first == 0 {
		if sp.first == layout {
			return
		}
		sp.first = layout
	}
	items := sp.items[first:]
	for i := range layout.Tensors {
		t := &layout.Tensors[i]
		items[i] = arena.Item{Size: t.Size, Joined: t.Flags&wire.Joined != 0}
	}
}

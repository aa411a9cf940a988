package core

import (
	"context"
	"errors"
	"slices"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core/channel"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// gate holds back this worker's senders to one channel, here or on a peer.
type gate struct {
	noted
	channel.Gate[*leg]
	to laneKey
}

// advance takes a send as far as it can go now, and tells its client.
func (c *Core) advance(s *send) {
	if s.failed() {
		c.discard(s)
	} else {
		if s.state == ordering && !s.held && s.inOrder() {
			c.joinGates(s)
		}
		if s.state == gating && s.atGates == 0 {
			c.reserve(s)
		}
		if s.state == writing && s.written && c.vouched(s) {
			c.stage(s)
		}
		if s.state < writing {
			c.expectQuestions()
		}
	}
	c.report(s)
}

// failed reports whether a send that is not staged has nowhere left to go.
func (s *send) failed() bool {
	return s.state < staged && s.undone == 0 && (s.bare == nil || s.failure.Code != "")
}

// discard frees a failed send's space, unless someone else is using it.
func (c *Core) discard(s *send) {
	if s.pulls.count > 0 {
		s.pulls.cancel()
	}
	switch {
	case s.state == reserving:
		s.giveUp()
	case s.pulls.count == 0 && (s.state != writing || s.written):
		if s.placed && !s.kept {
			c.arena.Free(s.space.extents)
		}
		c.recycle(s)
		c.setClaim(&s.session.party, &s.claim, 0)
		s.setState(dropped)
	}
}

// inOrder reports whether every earlier send of the client to the same
// addresses has its space. Were a later one to take space first, it could keep
// the earlier one out of the arena while waiting for it.
func (s *send) inOrder() bool {
	return !slices.ContainsFunc(s.legs, func(l *leg) bool {
		before := l.inLane.Prev()
		return before != nil && before.Value.send.state < writing
	})
}

func (c *Core) joinGates(s *send) {
	s.setState(gating)
	for _, l := range s.legs {
		if l.to.key || s.running || !l.inLane.Listed() {
			continue
		}
		if l.gate = c.gates[l.to]; l.gate == nil {
			l.gate = &gate{to: l.to}
			l.gate.Limit, l.gate.WeightLimit = c.limitOf(l.to), c.channelWeightLimit()
			if c.gates[l.to] = l.gate; l.to.demand != "" {
				c.jobs.gates[l.gate] = struct{}{}
				c.shareJobGates()
			}
		}
		l.ticket.Value, l.ticket.Placed = l, s.placed
		l.gate.Join(&l.ticket)
		s.atGates++
		c.agenda.gates.add(l.gate)
	}
}

// limitOf keeps the inputs of a graph's requests from taking the room that their outputs need.
func (c *Core) limitOf(to laneKey) int64 {
	if to.demand != "" {
		return min(c.config.ChannelLimit, c.arenaLimit/4/int64(max(len(c.jobs.gates), 1)))
	} else if to.graph {
		return min(c.config.ChannelLimit, c.arenaLimit/4)
	}
	return c.config.ChannelLimit
}

func (c *Core) openGate(g *gate) {
	for !c.isCrowded(g.to) {
		t := g.Next()
		if t == nil {
			break
		}
		t.Value.send.atGates--
		c.advance(t.Value.send)
	}
	if g.Idle() && c.gates[g.to] == g {
		if delete(c.gates, g.to); g.to.demand != "" {
			delete(c.jobs.gates, g)
			c.shareJobGates()
		}
	}
}

func (s *send) advanceTickets(to channel.Stage) {
	for _, l := range s.legs {
		if l.gate != nil && l.ticket.Passes > 0 {
			l.gate.Advance(&l.ticket, to)
		}
	}
}

// reserve gets a send its space: at once if it can, else on a goroutine.
func (c *Core) reserve(s *send) {
	if s.placed || c.arena.TryReserve(s.space.items, s.space.extents) {
		c.granted(s)
		return
	}
	c.reserving++
	c.recallLeases()
	c.notePressure()
	s.setState(reserving)
	s.advanceTickets(channel.Reserving)
	wait := c.arena.Reserve
	if s.noWait {
		wait = c.arena.ReserveNow
	}
	ctx, cancel := context.WithCancel(c.closing)
	s.giveUp = cancel
	space := s.space
	c.reservers.Go(func() {
		defer cancel()
		err := wait(ctx, space.items, space.extents)
		c.lock()
		defer c.unlock()
		if c.reserving--; c.closed {
			return
		}
		if c.notePressure(); err != nil && !s.failed() {
			why := c.arenaError(s, err)
			c.allocationFailed(s, why)
			c.failUnshipped(s, why)
		}
		s.setState(gating)
		if s.placed = err == nil; !s.failed() {
			c.granted(s)
		}
		c.advance(s)
	})
}

func (c *Core) arenaError(s *send, err error) wire.Error {
	if errors.Is(err, arena.ErrFull) {
		return c.explain(s)
	}
	return wire.Errorf(wire.NoMemory, "worker %q: %v", c.config.Name, err)
}

// checkSize refuses what could never fit. The arena would too, but only after
// the send had waited for its turn and at its gates.
func (c *Core) checkSize(s *send) error {
	if f, ok := s.enclosed.(*wire.JobResult); ok {
		if err := c.checkResultSize(f.Attempt, s.space.bytes); err != nil {
			return err
		}
	}
	if s.space.bytes+int64(len(s.space.items))*arena.Align <= c.arenaLimit {
		return nil
	}
	if span := arena.Span(s.space.items); span > c.arenaLimit && c.config.Arena.SpillDir == "" {
		return wire.Errorf(wire.TooLarge, "the send needs %s (%d bytes), and the arena of worker %q holds at most %s (%d bytes); raise --arena or set --spill",
			units.Size(span), span, c.config.Name, units.Size(c.arenaLimit), c.arenaLimit)
	}
	return nil
}

// granted hands a send's space to its client, unless the bytes are in it.
func (c *Core) granted(s *send) {
	s.placed = true
	s.setState(writing)
	s.advanceTickets(channel.Flowing)
	c.reached(s, wire.KindRequestAdmitted)
	for _, l := range s.legs {
		if next := l.inLane.Next(); next != nil {
			c.agenda.sends.add(next.Value.send)
		}
	}
	if s.pulls.count > 0 {
		close(s.pulls.granted)
	}
	if s.written || s.pulled {
		return
	}
	places := c.scratch.places.Resize(len(s.space.extents))
	c.scratch.places = places[:0]
	var last uint32
	for i, e := range s.space.extents {
		if places.Set(i, e.Segment, e.Offset); e.Segment != last {
			last = e.Segment
			c.share(&s.session.party, segmentKey{id: last}, writable)
		}
	}
	c.tell(&s.session.party, &wire.Reserved{ID: s.id, Places: places, Delivery: s.keptAs})
}

// stage stamps a send's tensors into the store, each pass under a safety hold.
func (c *Core) stage(s *send) {
	extents := s.space.extents
	for i := range s.passes {
		p := &s.passes[i]
		own := extents[:len(p.layout.Tensors)]
		extents = extents[len(own):]
		if p.unshipped == 0 {
			c.arena.Free(own)
			continue
		}
		if !s.kept {
			p.safety = grip{&p.pass, c.stamp(c.transit, p.layout, own)}
		}
		c.passesStaged++
		c.latencies.Stage.Observe(c.now.Sub(s.since), 1)
		c.bytesStaged += uint64(p.layout.Bytes)
	}
	if !s.pulled && !s.session.embedded && s.keptAs == 0 {
		defer c.lend(s.session, arena.Span(s.space.items))
	}
	c.recycle(s)
	s.setState(staged)
	c.reached(s, wire.KindRequestExecutionStarted)
	for _, l := range s.legs {
		c.agenda.legs.add(l)
	}
}

// stamp puts tensors that lie in this worker's arena into the store.
func (c *Core) stamp(holder bookkeeping.Holder, layout *wire.Layout, at []arena.Extent) bookkeeping.Hold {
	descriptors := c.describe(layout, c.config.Name, c.config.Generation)
	for i, e := range at {
		descriptors[i].Location = bookkeeping.Location{Segment: e.Segment, Offset: e.Offset, Span: e.Size}
	}
	return c.store.Put(holder, c.now, descriptors)
}

// describe returns, in scratch memory, descriptors that lack only a location.
func (c *Core) describe(layout *wire.Layout, owner string, generation uint64) []bookkeeping.Descriptor {
	if c.scratch.layout == layout && c.scratch.generation == generation {
		return c.scratch.descriptors
	}
	c.scratch.layout, c.scratch.generation = layout, generation
	c.scratch.descriptors = resize(c.scratch.descriptors, len(layout.Tensors))
	for i := range layout.Tensors {
		t, d := &layout.Tensors[i], &c.scratch.descriptors[i]
		d.DType, d.Shape, d.Size = t.DType, t.Shape, t.Size
		d.Owner, d.Generation, d.Staged = owner, generation, true
	}
	return c.scratch.descriptors
}

// resize returns s with length n, keeping its elements and reusing its memory.
func resize[T any](s []T, n int) []T {
	return slices.Grow(s, max(n-len(s), 0))[:n]
}

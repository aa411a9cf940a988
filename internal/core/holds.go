package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// pass is what staged tensors have in common beside their descriptors.
type pass struct {
	layout   *wire.Layout
	metadata wire.Metadata

	// A borrowed pass lies in a peer's arena, on the peer's hold for this worker.
	source   *Peer
	shipment uint64 // the peer's id for that hold
	grips    int    // live holds on it here

	// A parcel is one tensor of a graph. Its tag, and not its pass, says where it goes when it is freed.
	parcel bool
}

// grip is a hold on the tensors of a pass, in their order.
type grip struct {
	pass *pass
	hold bookkeeping.Hold
}

// hold gives a holder a grip of its own on what from holds whole.
func (c *Core) hold(holder bookkeeping.Holder, from grip) grip {
	from.pass.grips++
	return grip{from.pass, c.store.Hold(holder, c.now, c.store.IDs(from.hold))}
}

// inherit is hold for a safety hold, whose last heir takes it over.
func (c *Core) inherit(holder bookkeeping.Holder, safety *grip, last bool) grip {
	if !last {
		return c.hold(holder, *safety)
	}
	g := *safety
	c.store.Transfer(g.hold, holder)
	*safety = grip{}
	return g
}

// release lets go of some positions of a grip, or with none, of all. It frees
// the tensors that nobody else holds, or returns them to their source.
func (c *Core) release(g grip, positions []uint32) {
	if !c.store.Live(g.hold) {
		return
	}
	p := g.pass
	c.recount(p.source)
	var last []uint32
	if p.source != nil && !p.parcel && (p.grips > 1 || len(positions) > 0) {
		last = c.heldOnlyBy(g, positions)
	}
	if len(positions) == 0 {
		c.scratch.freed = c.store.Release(g.hold, c.scratch.freed[:0])
	} else {
		c.scratch.freed = c.store.ReleaseAt(g.hold, positions, c.scratch.freed[:0])
	}
	if p.source == nil || p.parcel {
		c.free(c.scratch.freed)
		return
	}
	if !c.store.Live(g.hold) {
		p.grips--
	}
	if p.grips == 0 {
		c.tell(&p.source.party, &wire.Release{Delivery: p.shipment})
	} else if len(last) > 0 {
		c.tell(&p.source.party, &wire.Release{Delivery: p.shipment, Positions: last})
	}
}

// heldOnlyBy returns those of the positions, or of all, that only g holds.
func (c *Core) heldOnlyBy(g grip, positions []uint32) (only []uint32) {
	ids := c.store.IDs(g.hold)
	if len(positions) == 0 {
		c.scratch.counts = c.store.Counts(ids, c.scratch.counts[:0])
		for i, count := range c.scratch.counts {
			if count == 1 {
				only = append(only, uint32(i))
			}
		}
	}
	for _, i := range positions {
		if int(i) < len(ids) {
			if c.scratch.counts = c.store.Counts(ids[i:i+1], c.scratch.counts[:0]); c.scratch.counts[0] == 1 {
				only = append(only, i)
			}
		}
	}
	return only
}

func (c *Core) free(freed []bookkeeping.Freed) {
	if c.tensors.Len() > 0 {
		freed = c.tensors.Collect(freed, c.giveBack)
	}
	if len(freed) == 0 {
		return
	}
	extents := c.scratch.extents[:0]
	var run arena.Extent
	for i := range freed {
		if at := &freed[i].Location; at.Segment == run.Segment && at.Offset == run.Offset+run.Size {
			run.Size += at.Span
		} else {
			extents, run = append(extents, run), arena.Extent{Segment: at.Segment, Offset: at.Offset, Size: at.Span}
		}
	}
	c.scratch.extents = append(extents, run)
	c.arena.Free(c.scratch.extents)
}

// delivery is a party's grip on a pass. It lasts until the pass has been ended
// and all its tensors released, in either order.
type delivery struct {
	grip
	id      uint64
	party   *party
	request uint64   // the one that it answered
	claim   int64    // what it counts for
	entry   *entry   // until a client ends a pass from a channel
	route   *route   // until a peer reports a shipment done
	kept    []uint32 // if adopted, the positions in the pass that the grip covers
}

// deliver gives a party a hold on a pass and the segments it lies in, and
// describes it from the store. The description is in scratch memory, which
// lasts until the next resetFrame.
func (c *Core) deliver(to *party, g grip) (*delivery, wire.Delivery) {
	d := &delivery{grip: g, id: c.nextID(), party: to}
	to.deliveries[d.id] = d
	p, s := g.pass, &c.scratch
	c.introduce(to, p.source)
	c.recount(p.source)
	if !to.isPeer { // what is shipped counts as its sender's
		c.setClaim(to, &d.claim, claimOf(p))
	}

	c.store.Describe(c.store.IDs(g.hold), &s.described)
	specsAt, placesAt := len(s.specs), len(s.places)
	s.places = resize(s.places, placesAt+len(s.described.List)*wire.PlaceSize)
	table, places := wire.Table{Specs: s.specs}, s.places[placesAt:]
	var last uint32
	for i := range s.described.List {
		t := &s.described.List[i]
		table.AddSpec(t.DType, t.Shape, 0)
		if places.Set(i, t.Segment, t.Offset); t.Segment != last {
			last = t.Segment
			c.share(to, segmentKey{p.source, last}, readable)
		}
	}
	s.specs = table.Specs
	described := wire.Delivery{
		ID:       d.id,
		Table:    wire.Table{Names: p.layout.Table.Names, Specs: s.specs[specsAt:]},
		Places:   places,
		Metadata: p.metadata,
		Source:   p.source.linkID(),
		Shipment: p.shipment,
	}
	if to.far {
		c.forAnotherHost(&described, c.store.IDs(g.hold))
	}
	return d, described
}

// resetFrame reclaims the memory of descriptions that have been queued.
func (s *scratch) resetFrame() {
	clear(s.deliveries)
	clear(s.parcels)
	s.parcels, s.inlined = s.parcels[:0], 0
	s.specs, s.places, s.deliveries = s.specs[:0], s.places[:0], s.deliveries[:0]
}

// answerWith answers a request with one pass that is in no channel.
func (c *Core) answerWith(to *party, id uint64, g grip) {
	d, described := c.deliver(to, g)
	c.setClaim(to, &d.claim, claimOf(g.pass))
	if d.request = id; !to.isPeer {
		c.countDelivery(g.pass)
	}
	c.tell(to, &wire.Deliver{ID: id, Passes: []wire.Delivery{described}})
	c.scratch.resetFrame()
}

// answerWithWhole is answerWith, on a new hold, for all that another grip has.
func (c *Core) answerWithWhole(to *party, id uint64, from grip) {
	if err := c.admitClaim(to, claimOf(from.pass)); err != nil {
		c.refuse(to, id, err)
	} else {
		c.answerWith(to, id, c.hold(to.holder, from))
	}
}

func (c *Core) countDelivery(p *pass) {
	c.delivered.passes++
	c.delivered.bytes += uint64(p.layout.Bytes)
}

func (c *Core) releaseDelivery(d *delivery, positions []uint32) {
	if d.kept != nil && len(positions) > 0 {
		var own []uint32
		for _, position := range positions {
			if i, ok := slices.BinarySearch(d.kept, position); ok {
				own = append(own, uint32(i))
			}
		}
		if positions = own; len(own) == 0 {
			return
		}
	}
	c.release(d.grip, positions)
	c.forgetIfSpent(d)
}

func (c *Core) forgetIfSpent(d *delivery) {
	if d.entry == nil && d.route == nil && !c.store.Live(d.hold) {
		delete(d.party.deliveries, d.id)
		c.setClaim(d.party, &d.claim, 0)
	}
}

// releaseAll ends the holds of a party that is known to read no more.
func (c *Core) releaseAll(p *party) {
	for _, d := range p.deliveries {
		c.releaseDelivery(d, nil)
	}
	c.free(c.store.CloseHolder(p.holder, nil))
}

// holdExcept holds the tensors of from but for some positions, and returns the
// positions that it holds. The hold is zero if one of those has been released.
func (c *Core) holdExcept(holder bookkeeping.Holder, from bookkeeping.Hold, except []uint32) (bookkeeping.Hold, []uint32) {
	if !c.store.Live(from) {
		return 0, nil
	}
	slices.Sort(except)
	var ids []bookkeeping.ID
	kept := []uint32{}
	for i, id := range c.store.IDs(from) {
		if _, skip := slices.BinarySearch(except, uint32(i)); !skip {
			ids, kept = append(ids, id), append(kept, uint32(i))
		}
	}
	return c.store.Hold(holder, c.now, ids), kept
}

package core

import (
	"context"
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxInline      = 16 << 10 // bytes of a pass that ride with its descriptors
	maxInlineFrame = 1 << 20
)

// Puller fills runs with the bytes of a shipment of a peer on another host, and
// records in progress those that have come. When it returns, nothing may be writing to them.
type Puller func(ctx context.Context, shipment uint64, runs [][]byte, progress *bulk.Progress) error

// farPeer is the part of a Peer that only one on another host has.
type farPeer struct {
	pull       Puller
	approaches map[approachKey]*approach
	pending    map[*arrival]struct{}
	arriving   map[uint64]*arrival // its Ship frames, by shipment
	landings   map[uint64]*landing // by key
}

func newFarPeer(pull Puller) farPeer {
	return farPeer{pull, make(map[approachKey]*approach), make(map[*arrival]struct{}), make(map[uint64]*arrival), make(map[uint64]*landing)}
}

// appendRun appends bytes of this worker's arena, as part of the last run if they follow it.
func (c *Core) appendRun(runs [][]byte, segment uint32, offset, size int64) [][]byte {
	if size == 0 {
		return runs
	}
	run := c.segments[segment].Bytes()[offset:][:size]
	if n := len(runs); n > 0 {
		if last := runs[n-1]; cap(last) > len(last) && &last[:len(last)+1][len(last)] == &run[0] {
			runs[n-1] = last[:len(last)+len(run)]
			return runs
		}
	}
	return append(runs, run)
}

func (c *Core) describedRuns() (runs [][]byte) {
	for i := range c.scratch.described.List {
		t := &c.scratch.described.List[i]
		runs = c.appendRun(runs, t.Segment, t.Offset, t.Size)
	}
	return runs
}

// forAnotherHost replaces the places of a delivery that has just been described, which mean nothing there.
func (c *Core) forAnotherHost(d *wire.Delivery, ids []bookkeeping.ID) {
	var size int64
	for i := range c.scratch.described.List {
		size += c.scratch.described.List[i].Size
	}
	if d.Places = nil; size <= maxInline && c.scratch.inlined < maxInlineFrame {
		d.Inline = slices.Concat(c.describedRuns()...)
		c.scratch.inlined += len(d.Inline)
	}
	if len(ids) > 0 {
		d.Key = uint64(ids[0])
	}
}

// OpenShipment returns the bytes that were sent to a peer on another host as the
// given shipment, under a hold of their own that lasts until done is called.
func (c *Core) OpenShipment(p *Peer, shipment uint64) (runs [][]byte, done func(), ok bool) {
	c.lock()
	defer c.unlock()
	d := p.deliveries[shipment]
	if d == nil || !p.up || !c.store.Live(d.hold) {
		return nil, nil, false
	}
	g := grip{ownParcel, c.store.Hold(c.transit, c.now, c.store.IDs(d.hold))}
	if g.hold == 0 { // it has released a part
		return nil, nil, false
	}
	c.store.Describe(c.store.IDs(g.hold), &c.scratch.described)
	return c.describedRuns(), func() {
		c.lock()
		defer c.unlock()
		c.release(g, nil)
	}, true
}

// arrived handles a frame whose tensors have landed, or have failed to.
func (c *Core) arrived(p *Peer, a *arrival) {
	var failure wire.Error
	for _, l := range a.landings {
		if l.failure.Code != "" {
			failure = l.failure
		}
	}
	own := func(d *wire.Delivery) grip {
		return grip{&pass{layout: a.landings[0].layout, metadata: d.Metadata}, a.landings[0].hold}
	}
	switch f := a.frame.(type) {
	case *wire.Ship:
		if failure.Code == "" {
			failure = wire.AsError(c.admitShipment(p, f, own(&f.Pass).pass))
		}
		if failure.Code != "" {
			c.tell(&p.party, &wire.Shipped{Shipment: f.Pass.ID, Step: wire.Done, Error: failure})
			break
		}
		if f.TTL > 0 { // it has run since the descriptors came
			f.TTL = max(f.TTL-c.now.Sub(a.since).Microseconds(), 1)
		}
		c.enqueueShipment(p, f, c.hold(c.transit, own(&f.Pass)))
		c.tell(&p.party, &wire.Shipped{Shipment: f.Pass.ID, Step: wire.Accepted})
	case *wire.Deliver:
		r := p.asked[f.ID]
		r.arrival = nil
		if c.endRequest(r); failure.Code != "" {
			c.refuse(r.party, r.id, failure)
		} else {
			c.answerWithWhole(r.party, r.id, own(&f.Passes[0]))
		}
	case *wire.Mail:
		c.mailLanded(p, f, a.landings, failure)
	}
}

// Beat returns what a heartbeat says: whether the worker drains, and what its arena can still take.
func (c *Core) Beat() (draining bool, free int64) {
	c.lock()
	defer c.unlock()
	stats := c.arena.Stats()
	return c.refusal.Code != "", stats.Limit - stats.Used + c.lent
}

package core

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// A peer on another host cannot share its arena, so its tensors land in this one
// first. Space is reserved before any byte is asked for: that is the backpressure.

// landing is one delivery's tensors on their way into the arena.
type landing struct {
	key       uint64
	shipments []uint64 // the peer's holds, each of which could serve the pull
	inline    []byte
	space     space
	layout    *wire.Layout
	lanes     []*approach // that wait for it
	users     int         // arrivals
	cancel    context.CancelFunc

	noWait, begun, placed, ended bool
	hold                         bookkeeping.Hold // once it has landed
	failure                      wire.Error
}

// arrival is a frame that waits for its tensors.
type arrival struct {
	frame           wire.Frame
	landings        []*landing
	approach        *approach
	since           time.Time
	timer           *time.Timer
	noWait, revoked bool
}

// approach keeps the order of a peer's frames for one channel, or one request of a graph.
// Only the first that lacks space waits for it, so a later one cannot take what it needs.
type approach struct {
	noted
	peer      *Peer
	key       approachKey
	arrivals  []*arrival
	placed    int // of those, the first that have their space
	impatient int // of those, how many fail rather than wait for it
}

// approachKey is zero for a fetch, which waits for nothing else.
type approachKey struct {
	channel  string
	instance uint64
	request  wire.Handle
}

// land takes a frame of a peer on another host, and reports whether it is one that must wait.
func (c *Core) land(p *Peer, frame wire.Frame) (taken bool, _ error) {
	a, key := &arrival{frame: frame, since: c.now}, approachKey{}
	var deliveries []*wire.Delivery
	switch f := frame.(type) {
	case *wire.Ship:
		if err := wire.CheckName("channel", f.Channel); err != nil {
			return true, err
		} else if p.entries[f.Pass.ID] != nil || p.arriving[f.Pass.ID] != nil {
			return true, wire.Errorf(wire.Invalid, "shipment %d came twice", f.Pass.ID)
		} else if c.refusal.Code != "" && f.Job.Job == "" { // a job was admitted when it was offered
			c.tell(&p.party, &wire.Release{Delivery: f.Pass.ID})
			c.tell(&p.party, &wire.Shipped{Shipment: f.Pass.ID, Step: wire.Done, Error: c.refusal})
			return true, nil
		}
		key.channel, a.noWait, deliveries, p.arriving[f.Pass.ID] = f.Channel, f.NoWait, append(deliveries, &f.Pass), a
		if ttl := wire.Duration(f.TTL); ttl > 0 {
			a.timer = c.after(ttl, func() {
				c.revoke(a, wire.Errorf(wire.Expired, "the pass did not reach the arena of worker %q within its ttl of %v", c.config.Name, ttl))
			})
		}
	case *wire.Deliver:
		if len(f.Passes) != 1 {
			return true, wire.Errorf(wire.Invalid, "a fetch was answered with %d passes", len(f.Passes))
		} else if deliveries = append(deliveries, &f.Passes[0]); p.asked[f.ID] == nil {
			c.tell(&p.party, &wire.Release{Delivery: f.Passes[0].ID})
			return true, nil
		} else if p.asked[f.ID].arrival != nil {
			return true, wire.Errorf(wire.Invalid, "a fetch was answered twice")
		}
		p.asked[f.ID].arrival = a
	case *wire.Mail:
		key.instance, key.request = f.Instance, f.Letter.Request
		if len(f.Parcels) == 0 && (p.approaches[key] == nil || !runtime.KeepsOrder(f.Letter.Kind)) {
			return false, nil
		}
		for i := range f.Parcels {
			deliveries = append(deliveries, &f.Parcels[i].Delivery)
		}
	case *wire.Revoke:
		if a = p.arriving[f.Shipment]; a != nil {
			c.revoke(a, wire.Errorf(wire.Cancelled, "the sender cancelled the pass"))
		}
		return a != nil, nil
	case *wire.Segment, *wire.Retire:
		return true, wire.Errorf(wire.Invalid, "a worker on another host cannot share a segment")
	default:
		return false, nil
	}
	if a.approach = p.approaches[key]; a.approach == nil {
		if a.approach = (&approach{peer: p, key: key}); key != (approachKey{}) {
			p.approaches[key] = a.approach
		}
	}
	if a.noWait {
		a.approach.impatient++
	}
	a.approach.arrivals, p.pending[a] = append(a.approach.arrivals, a), struct{}{}
	c.agenda.approaches.add(a.approach)
	for _, d := range deliveries {
		l, err := c.landingFor(p, d)
		if err != nil {
			c.revoke(a, wire.AsError(err))
			return true, err
		}
		l.noWait = a.noWait
		d.Metadata = bytes.Clone(d.Metadata)
		l.users, l.lanes, a.landings = l.users+1, append(l.lanes, a.approach), append(a.landings, l)
	}
	return true, nil
}

// landingFor joins the landing of the same tensors if there is one, so that a fan-out crosses once.
func (c *Core) landingFor(p *Peer, d *wire.Delivery) (*landing, error) {
	layout, err := p.layouts.Parse(d.Table)
	if err == nil {
		err = wire.CheckBatch(len(layout.Tensors), 1, layout.DescriptionSize(d.Metadata))
	}
	if err != nil {
		return nil, err
	} else if len(d.Inline) > 0 && int64(len(d.Inline)) != layout.Bytes {
		return nil, wire.Errorf(wire.Invalid, "a pass of %d bytes came with %d", layout.Bytes, len(d.Inline))
	}
	l := p.landings[d.Key]
	if l == nil || l.failure.Code != "" || !bytes.Equal(l.layout.Table.Specs, layout.Table.Specs) || !bytes.Equal(l.layout.Table.Names, layout.Table.Names) {
		l = &landing{key: d.Key, layout: layout, inline: bytes.Clone(d.Inline)}
		if l.space.add(layout); d.Key != 0 {
			p.landings[d.Key] = l
		}
	}
	if l.ended {
		c.tell(&p.party, &wire.Release{Delivery: d.ID})
	} else {
		l.shipments = append(l.shipments, d.ID)
	}
	return l, nil
}

// clear hands on the frames whose tensors have landed, and begins the next landings.
func (c *Core) clear(ap *approach) {
	delete(c.waitingMail, ap)
	for ap.placed < len(ap.arrivals) && c.place(ap.arrivals[ap.placed]) {
		ap.placed++
	}
	if waiting := ap.arrivals[ap.placed:]; len(waiting) > 0 && ap.key.instance != 0 {
		c.waitingMail[ap] = struct{}{}
	} else if len(waiting) > 0 && ap.impatient > 0 && !waiting[0].noWait {
		for _, a := range waiting {
			if a.noWait {
				c.revoke(a, wire.Errorf(wire.Full, "an earlier pass is waiting for room in the arena of worker %q; %s", c.config.Name, c.topHolders()))
			}
		}
	}
	for len(ap.arrivals) > 0 {
		a := ap.arrivals[0]
		if ap.placed == 0 || !a.revoked && slices.ContainsFunc(a.landings, func(l *landing) bool { return !l.ended }) {
			return
		}
		ap.arrivals[0], ap.arrivals, ap.placed = nil, ap.arrivals[1:], ap.placed-1
		if !a.revoked {
			c.arrived(ap.peer, a)
		}
		c.letGo(a)
	}
	if ap.peer.approaches[ap.key] == ap {
		delete(ap.peer.approaches, ap.key)
	}
}

// place begins an arrival's landings, and reports whether it needs no more space.
func (c *Core) place(a *arrival) bool {
	if f, ok := a.frame.(*wire.Mail); ok && !a.revoked && !c.mayLand(a, f) {
		return false
	}
	return !slices.ContainsFunc(a.landings, func(l *landing) bool { return !c.begin(a.approach.peer, l) })
}

// begin starts a landing, and reports whether it needs no more space.
func (c *Core) begin(p *Peer, l *landing) bool {
	if l.begun {
		return l.placed || l.ended
	}
	l.begun, l.placed = true, c.arena.TryReserve(l.space.items, l.space.extents)
	if l.placed && int64(len(l.inline)) == l.layout.Bytes {
		c.landed(p, l, nil)
		return true
	}
	ctx, cancel := context.WithCancel(c.closing)
	placed, shipment := l.placed, l.shipments[0]
	var runs [][]byte
	if l.cancel = cancel; placed {
		runs = c.runsOf(&l.space)
	} else {
		c.reserving++
		c.recallLeases()
		c.notePressure()
	}
	pull, wait := int64(len(l.inline)) != l.layout.Bytes, c.arena.Reserve
	if l.noWait {
		wait = c.arena.ReserveNow
	}
	c.reservers.Go(func() {
		defer cancel()
		var err error
		if !placed {
			runs, err = c.gotSpace(l, wait(ctx, l.space.items, l.space.extents))
		}
		if err == nil && pull {
			if err = p.pull(ctx, shipment, runs, new(bulk.Progress)); err != nil {
				err = wire.Errorf(wire.Lost, "worker %q could not pull the bytes from worker %q: %v", c.config.Name, p.worker, err)
			}
		}
		c.lock()
		defer c.unlock()
		if !c.closed {
			c.landed(p, l, err)
		}
	})
	return l.placed
}

func (c *Core) gotSpace(l *landing, err error) ([][]byte, error) {
	c.lock()
	defer c.unlock()
	if c.reserving--; err != nil || c.closed {
		if c.notePressure(); errors.Is(err, arena.ErrTooLarge) {
			return nil, wire.Errorf(wire.TooLarge, "worker %q: %v", c.config.Name, err)
		} else if errors.Is(err, arena.ErrFull) {
			return nil, c.noRoom(&l.space)
		}
		return nil, wire.Errorf(wire.NoMemory, "worker %q: %v", c.config.Name, err)
	}
	c.notePressure()
	l.placed = true
	c.wake(l)
	return c.runsOf(&l.space), nil
}

func (c *Core) wake(l *landing) {
	for _, ap := range l.lanes {
		c.agenda.approaches.add(ap)
	}
}

func (c *Core) runsOf(sp *space) (runs [][]byte) {
	for i, e := range sp.extents {
		runs = c.appendRun(runs, e.Segment, e.Offset, sp.items[i].Size)
	}
	return runs
}

// landed ends a landing, into whose space nothing is writing, and releases its source.
func (c *Core) landed(p *Peer, l *landing, err error) {
	l.ended, l.failure = true, wire.AsError(err)
	if err == nil && l.users > 0 {
		if inline := l.inline; len(inline) > 0 {
			for _, run := range c.runsOf(&l.space) {
				inline = inline[copy(run, inline):]
			}
		}
		l.hold = c.stamp(c.transit, l.layout, l.space.extents)
		c.remote.bytes += uint64(l.layout.Bytes)
	} else if l.placed {
		c.arena.Free(l.space.extents)
	}
	for _, shipment := range l.shipments {
		c.tell(&p.party, &wire.Release{Delivery: shipment})
	}
	l.inline, l.space, l.shipments = nil, space{}, nil
	c.wake(l)
}

// revoke gives an arrival up at once, wherever it stands.
func (c *Core) revoke(a *arrival, why wire.Error) {
	if _, pending := a.approach.peer.pending[a]; !pending {
		return
	}
	a.revoked = true
	if f, ok := a.frame.(*wire.Ship); ok {
		c.tell(&a.approach.peer.party, &wire.Shipped{Shipment: f.Pass.ID, Step: wire.Done, Error: why})
	}
	c.letGo(a)
	c.agenda.approaches.add(a.approach)
}

// letGo ends an arrival's use of its landings.
func (c *Core) letGo(a *arrival) {
	p := a.approach.peer
	if f, ok := a.frame.(*wire.Ship); ok && p.arriving[f.Pass.ID] == a {
		delete(p.arriving, f.Pass.ID)
	}
	delete(p.pending, a)
	if stop(a.timer); a.noWait {
		a.noWait = false
		a.approach.impatient--
	}
	for _, l := range a.landings {
		if l.users--; l.users > 0 {
			continue
		} else if p.landings[l.key] == l {
			delete(p.landings, l.key)
		}
		switch {
		case l.ended:
			c.release(grip{ownParcel, l.hold}, nil)
		case l.begun:
			l.cancel()
		default:
			c.landed(p, l, context.Canceled)
		}
	}
	a.landings = nil
}

// purgeArrivals fails the passes for a channel that have yet to land.
func (c *Core) purgeArrivals(channel string, why wire.Error) (count int) {
	for _, p := range c.peers {
		if ap := p.approaches[approachKey{channel: channel}]; ap != nil {
			for _, a := range ap.arrivals {
				if !a.revoked {
					c.revoke(a, why)
					count++
				}
			}
		}
	}
	return count
}

// waitingToLand counts what other hosts have sent, and has no space yet. It takes the lock in turns.
func (c *Core) waitingToLand() (count int) {
	step := c.inTurns()
	for _, p := range c.peers {
		for a := range p.pending {
			if slices.ContainsFunc(a.landings, func(l *landing) bool { return !l.placed }) {
				count++
			}
			step()
		}
	}
	return count
}

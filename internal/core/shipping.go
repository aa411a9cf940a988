package core

import (
	"bytes"
	"cmp"
	"os"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// PeerFrame is a frame from a peer, with the file of a Segment frame.
type PeerFrame struct {
	Frame wire.Frame
	File  *os.File
}

// HandlePeer takes frames from a peer that is up, and owns their files. An
// error means that the peer broke the protocol: the caller must end the link.
func (c *Core) HandlePeer(p *Peer, frames []PeerFrame) (err error) {
	c.lock()
	defer c.unlock()
	for _, f := range frames {
		if err == nil {
			err = c.handlePeer(p, f)
			c.catchUp()
		} else if f.File != nil {
			_ = f.File.Close()
		}
	}
	return err
}

func (c *Core) handlePeer(p *Peer, frame PeerFrame) error {
	deferred, err := c.deferForCompiler(p, frame.Frame)
	if deferred {
		return err
	}
	if p.far {
		if taken, err := c.land(p, frame.Frame); taken {
			c.recount(p)
			return err
		}
	}
	switch f := frame.Frame.(type) {
	case *wire.Segment:
		if _, known := p.borrowed[f.ID]; known || f.ID == 0 {
			_ = frame.File.Close()
			return wire.Errorf(wire.Invalid, "segment id %d is in use", f.ID)
		}
		p.borrowed[f.ID] = borrowedSegment{frame.File, f.Size}
	case *wire.Retire:
		if segment, ok := p.borrowed[f.ID]; ok {
			_ = segment.file.Close()
			delete(p.borrowed, f.ID)
			c.announceRetired(segmentKey{p, f.ID})
		}
	case *wire.Ship:
		return c.receiveShipment(p, f)
	case *wire.Mail:
		return c.receiveMail(p, f)
	case *wire.Deploy: // of an instance that is here already
	case *wire.Undeploy:
		c.undeploy(f.Graph, f.Instance)
	case *wire.Crowded:
		return c.hearCrowded(p, f)
	case *wire.Holders:
		c.hearHolders(p, f)
	case *wire.Leaving:
		c.peerLeaving(p)
	case *wire.JobQuery:
		c.query(&p.party, f)
	case *wire.Shipped:
		c.inputShipped(p, f)
		if d := p.deliveries[f.Shipment]; d != nil && f.Step == wire.Done {
			c.settleShipment(d, f.Error)
		} else if d != nil && d.route != nil && f.Step == wire.Accepted {
			c.accept(d.route)
		}
	case *wire.Revoke:
		if e := p.entries[f.Shipment]; e != nil {
			c.withdraw(e, wire.Errorf(wire.Cancelled, "the sender cancelled the pass"))
		}
	case *wire.Deliver:
		return c.receiveFetched(p, f)
	case *wire.Reply:
		if r := p.asked[f.ID]; r != nil {
			c.endRequest(r)
			f.ID, f.Error = r.id, c.suggestKey(f.Error, r.address)
			c.tell(r.party, f)
		}
	default:
		if !c.handleJobMail(p.worker, f) {
			return c.handleShared(&p.party, f)
		}
	}
	return nil
}

func (c *Core) shipToPeer(r *route) {
	to := &r.leg.peer.party
	d, described := c.deliver(to, c.holdFor(r, to.holder))
	d.route, r.shipment = r, d
	ship := &wire.Ship{Channel: r.to.Name, TTL: r.pass.ttl, Pass: described, NoWait: r.leg.send.noWait}
	if f, ok := r.leg.send.enclosed.(*wire.JobResult); ok {
		ship.Job, ship.Result = f.Attempt, true
	}
	c.tell(to, ship)
	c.scratch.resetFrame()
}

func (c *Core) settleShipment(d *delivery, failure wire.Error) {
	if r := d.route; r != nil {
		d.route = nil
		c.settle(r, failure)
		c.forgetIfSpent(d)
	}
}

func (c *Core) receiveShipment(p *Peer, f *wire.Ship) error {
	if err := wire.CheckName("channel", f.Channel); err != nil {
		return err
	}
	if p.entries[f.Pass.ID] != nil {
		return wire.Errorf(wire.Invalid, "shipment %d came twice", f.Pass.ID)
	}
	safety, err := c.borrow(p, &f.Pass)
	if err != nil {
		return err
	}
	if err := cmp.Or(c.refusal.Err(), c.admitShipment(p, f, safety.pass)); err != nil && f.Job.Job == "" {
		c.release(safety, nil)
		c.tell(&p.party, &wire.Shipped{Shipment: f.Pass.ID, Step: wire.Done, Error: wire.AsError(err)})
		return nil
	}
	c.enqueueShipment(p, f, safety)
	c.catchUp() // a waiting consumer comes before the answer
	c.tell(&p.party, &wire.Shipped{Shipment: f.Pass.ID, Step: wire.Accepted})
	return nil
}

func (c *Core) enqueueShipment(p *Peer, f *wire.Ship, safety grip) {
	if f.Job.Job != "" {
		c.takeJobShipment(p, f, safety)
		return
	}
	q := c.queue(f.Channel)
	e := c.enqueue(q, c.inherit(q.holder, &safety, true), f.TTL)
	e.from, e.shipment, p.entries[f.Pass.ID] = p, f.Pass.ID, e
	c.guests++
	c.weight += e.pass.weight()
	p.weight += e.pass.weight()
	c.addLoad(e)
}

func (c *Core) receiveFetched(p *Peer, f *wire.Deliver) error {
	if len(f.Passes) != 1 {
		return wire.Errorf(wire.Invalid, "a fetch was answered with %d passes", len(f.Passes))
	}
	safety, err := c.borrow(p, &f.Passes[0])
	if err != nil {
		return err
	}
	if r := p.asked[f.ID]; r != nil {
		c.endRequest(r)
		c.answerWithWhole(r.party, r.id, safety)
	}
	c.release(safety, nil)
	return nil
}

// borrow stores a peer's descriptors under a safety hold.
func (c *Core) borrow(p *Peer, d *wire.Delivery) (grip, error) {
	layout, descriptors, err := c.describeBorrowed(p, d)
	if err != nil {
		return grip{}, err
	}
	borrowed := &pass{layout: layout, metadata: bytes.Clone(d.Metadata), source: p, shipment: d.ID, grips: 1}
	return grip{borrowed, c.store.Put(c.transit, c.now, descriptors)}, nil
}

// describeBorrowed checks a peer's descriptors, and returns them in scratch memory.
func (c *Core) describeBorrowed(p *Peer, d *wire.Delivery) (*wire.Layout, []bookkeeping.Descriptor, error) {
	layout, err := p.layouts.Parse(d.Table)
	if err == nil {
		err = wire.CheckBatch(len(layout.Tensors), 1, layout.DescriptionSize(d.Metadata))
	}
	if err != nil {
		return nil, nil, err
	}
	if len(d.Places) != len(layout.Tensors)*wire.PlaceSize {
		return nil, nil, wire.Errorf(wire.Invalid, "%d tensors came with %d bytes of places", len(layout.Tensors), len(d.Places))
	}
	c.recount(p)
	descriptors := c.describe(layout, p.worker, p.generation)
	var last uint32
	var size int64
	for i := range descriptors {
		segment, offset := d.Places.At(i)
		if segment != last {
			last, size = segment, p.borrowed[segment].size
		}
		t := &layout.Tensors[i]
		if !wire.Within(offset, t.Size, size) || t.Size == 0 && segment != 0 {
			return nil, nil, wire.Errorf(wire.Invalid, "tensor %q lies outside segment %d", t.Name, segment)
		}
		descriptors[i].Location = bookkeeping.Location{Segment: segment, Offset: offset, Span: t.Size}
	}
	return layout, descriptors, nil
}

// locate reports whether a request is for this worker, and for what name.
// Otherwise it forwards the request, under a new id, or refuses it.
func (c *Core) locate(from *party, f wire.Frame, id *uint64, address string) (name string, here bool) {
	to, err := wire.ParseAddress(address)
	switch {
	case err != nil:
		c.refuse(from, *id, err)
	case from.leaving:
		c.refuse(from, *id, wire.Errorf(wire.Closed, "%s is closing", from.name))
	case to.Worker == c.config.Name:
		return to.Name, true
	case from.isPeer:
		c.refuse(from, *id, wire.Errorf(wire.Invalid, "worker %q does not forward requests of other workers", c.config.Name))
	default:
		var names []string
		if fetch, ok := f.(*wire.Fetch); ok {
			names = fetch.Names
		}
		if r := c.newRequest(from, *id, names...); r != nil {
			*id = c.nextID()
			r.peer, r.peerID, r.forward = c.peer(to.Worker), *id, f
			r.peer.asked[r.peerID], r.address = r, keyAddress(f)
			c.ask(r)
		}
	}
	return "", false
}

func (c *Core) ask(r *request) {
	if r.peer.up {
		c.tell(&r.peer.party, r.forward)
		r.forward = nil
	}
}

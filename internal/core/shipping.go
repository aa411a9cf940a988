package core

import (
	"bytes"
	"cmp"
	"os"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// HandlePeer takes frames from a peer that is up, and owns their files. An
// error means that the peer broke the protocol: the caller must end the link.
func (c *Core) HandlePeer(p *Peer, frames []wire.Received) (err error) {
	c.Do(func() {
		for _, f := range frames {
			if err == nil {
				err = p.Handle(f.Frame, f.File)
			} else if f.File != nil {
				_ = f.File.Close()
			}
		}
	})
	return err
}

// Handle takes one frame from the peer, with its file if it has one, and moves the passes that it unblocks.
func (p *Peer) Handle(frame wire.Frame, file *os.File) error {
	defer p.c.MovePasses()
	if handled, err := p.offer(frame); handled {
		return err
	}
	switch f := frame.(type) {
	case *wire.Segment:
		if _, known := p.borrowed[f.ID]; known || f.ID == 0 {
			_ = file.Close()
			return wire.Errorf(wire.Invalid, "segment id %d is in use", f.ID)
		}
		p.borrowed[f.ID] = borrowedSegment{file, f.Size}
	case *wire.Retire:
		if segment, ok := p.borrowed[f.ID]; ok {
			_ = segment.file.Close()
			delete(p.borrowed, f.ID)
			p.c.Memory.announceRetired(segmentKey{p, f.ID})
		}
	case *wire.Ship:
		return p.handleShip(f)
	case *wire.Shipped:
		p.deliveries[f.Shipment].handleShipped(f)
	case *wire.Soon:
		p.c.Channels.wakeConsumer(f.Channel)
	case *wire.Hurry:
		p.handleHurry(f)
	case *wire.Release:
		p.deliveries[f.Delivery].release(f.Positions)
	case *wire.Revoke:
		if e := p.entries[f.Shipment]; e != nil {
			e.Withdraw(errCancelled)
		}
	case *wire.Deliver:
		return p.handleFetched(f)
	case *wire.Reply:
		if fw := p.forwards[f.ID]; fw != nil {
			fw.End()
			f.ID, f.Error = fw.ID, p.c.Keys.suggest(f.Error, fw.key)
			fw.From.Tell(f)
		}
	case *wire.Cancel:
		p.waits[f.ID].cancel()
	case *wire.Crowded:
		return p.c.Gates.handleCrowded(p, f)
	case *wire.Holders:
		p.handleHolders(f)
	case *wire.Leaving:
		p.handleLeaving()
	default:
		return p.handleRequest(frame)
	}
	return nil
}

// toPeer is the Destination of a pass for a channel of another worker.
func toPeer(r *Route) { r.ShipToPeer(&wire.Ship{}) }

// ShipToPeer completes a Ship frame, and sends it to the peer of the route's lane. That peer settles the route.
func (r *Route) ShipToPeer(f *wire.Ship) {
	p := r.leg.peer
	if err := p.CheckDTypes(r.Tensors().Pass); err != nil {
		r.Settle(wire.AsError(err))
		return
	}
	f.Channel, f.TTL, f.NoWait = r.to.Lane.Name, r.pass.ttl, r.leg.send.noWait
	f.Pass = p.Deliver(0, r.Tensors())
	id := f.Pass.ID
	f.Quiet = r.leg.send.quiet && p.Brief
	if f.Quiet {
		r.quietAs = id
	}
	p.deliveries[id].route = r
	r.OnCancel = func(wire.Error) { p.Tell(&wire.Revoke{Shipment: id}) }
	p.Tell(f)
}

func (d *delivery) handleShipped(f *wire.Shipped) {
	switch {
	case d == nil || d.route == nil:
	case f.Step == wire.Done:
		d.settle(f.Error)
	case f.Step == wire.Accepted:
		d.route.Accept()
	}
}

func (d *delivery) settle(failure wire.Error) {
	d.route.Settle(failure)
	d.route = nil
	d.forgetIfSpent()
}

// CheckShip returns an error if a Ship frame breaks the protocol.
func (p *Peer) CheckShip(f *wire.Ship) error {
	if p.entries[f.Pass.ID] != nil {
		return wire.Errorf(wire.Invalid, "shipment %d came twice", f.Pass.ID)
	}
	return wire.CheckName("channel", f.Channel)
}

func (p *Peer) handleShip(f *wire.Ship) error {
	if err := p.CheckShip(f); err != nil {
		return err
	}
	held, err := p.Borrow(&f.Pass)
	if err == nil {
		p.Receive(f, held, p.c.Refusal)
	}
	return err
}

// Receive puts a shipment into its channel, unless it is a feature's, and answers the peer.
// It takes over the hold. If refusal is not empty, it is the answer to a pass for a channel.
func (p *Peer) Receive(f *wire.Ship, held Hold, refusal wire.Error) {
	c, id := p.c, f.Pass.ID
	for _, feature := range c.features {
		if feature.Arrived(p, f, held) {
			c.Holds.Release(held)
			return
		}
	}
	shipped := &shipment{from: p, id: id}
	shipped.startSpan(f.Channel, held.Pass)
	var owner EntryOwner
	err := cmp.Or(refusal.Err(), p.admitShipment(f.Channel, held.Pass))
	if err == nil {
		owner, err = c.Channels.guardOf(f.Channel).AdmitPass(f.Channel, p, held.Pass, shipped)
	}
	if err != nil {
		c.Holds.Release(held)
		shipped.endSpan(wire.AsError(err))
		p.Tell(&wire.Shipped{Shipment: id, Step: wire.Done, Error: wire.AsError(err)})
		return
	}
	e := c.Channels.Enqueue(f.Channel, held, wire.Duration(f.TTL), owner)
	p.entries[id] = e
	p.count(1, held.Pass.overhead())
	e.addLoad(p)
	if f.Quiet {
		c.keptAnswers.keep(&shipped.keptAnswer, shipped)
		return
	}
	c.MovePasses() // a waiting consumer comes before the answer
	shipped.hurry()
}

func (p *Peer) count(passes int, overhead int64) {
	p.c.limits.peerPasses += passes
	p.c.limits.overhead += overhead
	p.overhead += overhead
}

// shipment is the EntryOwner of a pass that a peer has shipped.
type shipment struct {
	from       *Peer
	id         uint64
	keptAnswer fifo.Node[quiet]
	span       Span // nil unless it is traced
}

func (s *shipment) Delivered(*Endpoint)               { s.from.c.Holders.Changed(s.from) }
func (*shipment) Returned(*Endpoint, bool) wire.Error { return wire.Error{} }

func (s *shipment) Finished(e *Entry, failure wire.Error) {
	p := s.from
	s.keptAnswer.Remove()
	e.removeLoad()
	p.count(-1, -e.held.Pass.overhead())
	p.c.Holders.Changed(p)
	delete(p.entries, s.id)
	s.endSpan(failure)
	p.Tell(&wire.Shipped{Shipment: s.id, Step: wire.Done, Error: failure})
}

func (p *Peer) handleFetched(f *wire.Deliver) error {
	if len(f.Passes) != 1 {
		return wire.Errorf(wire.Invalid, "a fetch was answered with %d passes", len(f.Passes))
	}
	held, err := p.Borrow(&f.Passes[0])
	if err != nil {
		return err
	}
	if w := p.Forwarded(f.ID); w != nil {
		w.End()
		w.From.Answer(w.ID, held)
	}
	p.c.Holds.Release(held)
	return nil
}

// Parse checks the names and shapes of a peer's delivery.
func (p *Peer) Parse(d *wire.Delivery) (*wire.Layout, error) {
	layout, err := p.layouts.Parse(d.Table)
	if err != nil {
		return nil, err
	}
	if len(d.Inline) > 0 && int64(len(d.Inline)) != layout.Bytes {
		return nil, wire.Errorf(wire.Invalid, "a pass of %d bytes came with %d", layout.Bytes, len(d.Inline))
	}
	return layout, wire.CheckBatch(len(layout.Tensors), 1, layout.DescriptionSize(d.Metadata))
}

// Borrow stamps a pass that lies in the peer's arena into the store. The caller owns the hold.
func (p *Peer) Borrow(d *wire.Delivery) (Hold, error) {
	layout, at, err := p.Locations(d)
	if err != nil {
		return Hold{}, err
	}
	holds := &p.c.Holds
	pass := &Pass{Layout: layout, Metadata: bytes.Clone(d.Metadata), Source: p, Shipment: d.ID}
	pass.Traceparent = wire.PeerTraceparent(d.Traceparent)
	return holds.stamp(holds.Transit, pass, p.Worker, p.Generation, at), nil
}

// Locations checks that a delivery lies in the peer's segments, and says where each of its places is.
// The list is valid until the next tensors are stamped.
func (p *Peer) Locations(d *wire.Delivery) (*wire.Layout, []bookkeeping.Location, error) {
	layout, err := p.Parse(d)
	if err == nil {
		err = layout.CheckPlaces(d.Places, func(segment uint32) int64 { return p.borrowed[segment].size })
	}
	if err != nil {
		return nil, nil, err
	}
	p.c.Holders.Changed(p)
	locations := resize(p.c.Holds.locations, len(d.Places)/wire.PlaceSize)
	p.c.Holds.locations = locations
	for i := range locations {
		segment, offset := d.Places.At(i)
		locations[i] = bookkeeping.Location{Segment: segment, Offset: offset} // it has no span here to free
	}
	return layout, locations, nil
}

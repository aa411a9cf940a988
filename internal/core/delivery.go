package core

import (
	"cmp"
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// delivery is an endpoint's hold on a pass. It lasts until the pass has been ended
// and all its tensors released, in either order.
type delivery struct {
	Hold
	id      uint64
	to      *Endpoint
	request uint64 // the one that it answered
	claim   int64
	entry   *Entry // until a client ends a pass from a channel
	route   *Route // until a peer reports a shipment done
}

// scratch is the memory of descriptions that are being put into frames.
type scratch struct {
	specs      []byte
	places     wire.Places
	deliveries []wire.Delivery
}

func (s *scratch) reset() { s.specs, s.places = s.specs[:0], s.places[:0] }

func (s *scratch) addPlaces(n int) wire.Places {
	at := len(s.places)
	s.places = resize(s.places, at+n*wire.PlaceSize)
	return s.places[at:]
}

// Deliver is the one way in which an endpoint gets tensors. It gives the endpoint a hold of its own on those of
// another hold, and the segments that they lie in. It returns their description, which the caller must
// put into a frame at once. request is the id of the request that this answers, or zero.
func (e *Endpoint) Deliver(request uint64, from Hold) wire.Delivery {
	return e.deliver(request, e.c.Holds.Copy(e.holder, from))
}

// DeliverTensors is Deliver for tensors that no one hold stands for.
func (e *Endpoint) DeliverTensors(pass *Pass, ids []bookkeeping.ID) wire.Delivery {
	return e.deliver(0, e.c.Holds.Take(e.holder, pass, ids))
}

func (e *Endpoint) deliver(request uint64, own Hold) wire.Delivery {
	c, pass := e.c, own.Pass
	var claim int64
	if e.Session != nil || request != 0 { // what is shipped to a peer counts as its sender's
		claim = pass.Claim()
	}
	d := e.addDelivery(c.NextID(), own, claim)
	d.request = request
	if e.Session != nil && !pass.Tagged {
		c.totals.PassesDelivered++
		c.totals.BytesDelivered += uint64(pass.Layout.Bytes)
	}
	c.Holders.Changed(pass.Source)
	e.introduce(pass.Source)

	described := wire.Delivery{
		ID: d.id, Table: pass.Layout.Table, Metadata: pass.Metadata,
		Source: pass.Source.linkID(), Shipment: pass.Shipment, Traceparent: pass.Traceparent,
	}
	if at, whole := c.Holds.Store.Whole(own.ID); whole && e.Brief {
		described.Places = c.scratch.addPlaces(1)
		described.Places.Set(0, at.Segment, at.Offset)
		e.share(segmentKey{pass.Source, at.Segment}, readable)
		return described
	}
	ids := c.Holds.IDs(own)
	tensors := c.Holds.Describe(ids)
	described.Table.Specs, described.Places = e.describe(pass.Source, tensors)
	if e.isRemote() {
		return e.Peer.Remote.Adapt(described, ids, tensors)
	}
	return described
}

func (e *Endpoint) describe(source *Peer, tensors []bookkeeping.Descriptor) ([]byte, wire.Places) {
	s := &e.c.scratch
	specsAt := len(s.specs)
	table, places := wire.Table{Specs: s.specs}, s.addPlaces(len(tensors))
	var last uint32
	for i := range tensors {
		t := &tensors[i]
		table.AddSpec(t.DType, t.Shape, 0)
		places.Set(i, t.Segment, t.Offset)
		if t.Segment != last {
			last = t.Segment
			e.share(segmentKey{source, last}, readable)
		}
	}
	s.specs = table.Specs
	return s.specs[specsAt:], places
}

// Answer answers a request with one pass that is in no channel, unless the endpoint holds too much.
func (e *Endpoint) Answer(id uint64, from Hold) {
	if err := cmp.Or(e.Peer.CheckDTypes(from.Pass), e.Admit(from.Pass.Claim())); err != nil {
		e.Reply(id, err)
		return
	}
	e.Tell(&wire.Deliver{ID: id, Passes: []wire.Delivery{e.Deliver(id, from)}})
	e.c.scratch.reset() // a key may have many waiters
}

// Delivered returns the endpoint's hold on a delivery, whose ID is zero if there is none.
func (e *Endpoint) Delivered(id uint64) Hold {
	if d := e.deliveries[id]; d != nil && e.c.Holds.Store.Live(d.ID) {
		return d.Hold
	}
	return Hold{}
}

func (e *Endpoint) addDelivery(id uint64, held Hold, claim int64) *delivery {
	d := &delivery{Hold: held, id: id, to: e}
	e.setClaim(&d.claim, claim)
	e.deliveries[id] = d
	return d
}

// release lets go of some tensors of a delivery, or of all. A repeated release finds no delivery.
func (d *delivery) release(positions []uint32) {
	if d == nil {
		return
	}
	d.to.c.Holds.Release(d.Hold, positions...)
	d.forgetIfSpent()
}

// end takes a consumer's verdict. Only the first counts.
func (d *delivery) end(verdict wire.Verdict, reason string) {
	entry := d.entry
	d.entry = nil
	d.forgetIfSpent()
	if entry != nil {
		entry.end(d.to, verdict, reason)
	}
}

func (d *delivery) forgetIfSpent() {
	if d.entry == nil && d.route == nil && !d.to.c.Holds.Store.Live(d.ID) {
		delete(d.to.deliveries, d.id)
		d.to.setClaim(&d.claim, 0)
	}
}

// releaseAll ends the holds of an endpoint that is known to read no more.
func (e *Endpoint) releaseAll() {
	for _, d := range e.deliveries {
		d.release(nil)
	}
	e.c.Holds.Free(e.c.Holds.Store.CloseHolder(e.holder, nil))
}

// segmentKey names a segment of this worker, or of the peer source.
type segmentKey struct {
	source *Peer
	id     uint32
}

type access uint8

const (
	readable access = 1 << iota
	writable
)

func (e *Endpoint) isRemote() bool { return e.Peer != nil && e.Peer.Remote != nil }

// share sends an endpoint a segment's file, unless it has it or cannot map it.
// Segment zero, where empty tensors lie, has none.
func (e *Endpoint) share(key segmentKey, how access) {
	if key.id == 0 || e.isRemote() || e.Session != nil && e.Session.embedded || e.segments[key]&how != 0 {
		return
	}
	e.segments[key] |= how
	frame := &wire.Segment{Source: key.source.linkID(), ID: key.id, Writable: how == writable}
	if key.source == nil {
		segment := e.c.Memory.segments[key.id]
		frame.Size = segment.Size()
		e.tellWithFile(frame, segment.File(frame.Writable))
	} else if segment, ok := key.source.borrowed[key.id]; ok {
		frame.Size = segment.size
		e.tellWithFile(frame, segment.file)
	}
}

// introduce sends a client the pipe of a peer whose bytes it is about to read.
func (e *Endpoint) introduce(source *Peer) {
	if source != nil && !e.sources[source] {
		e.sources[source] = true
		e.tellWithFile(&wire.Source{ID: source.link, Name: source.Worker, Generation: source.Generation}, source.pipe)
	}
}

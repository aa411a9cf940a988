package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// A graph's tensors from another host take room that its runners need for their
// outputs. So each request has an approach of its own, and its graph says when it may land.

// mayLand reports whether a letter may take its space now. If not, it is asked again when the room changes.
func (c *Core) mayLand(a *arrival, f *wire.Mail) bool {
	var size int64
	for _, l := range a.landings {
		if !l.begun {
			size += l.layout.Bytes
		}
	}
	d, ap := c.instances[f.Instance], a.approach
	if d == nil || !d.runtime.Wants(f.Letter.Request) {
		c.revoke(a, wire.Error{})
		return true
	} else if !slices.ContainsFunc(a.landings, func(l *landing) bool { return !l.begun }) {
		return true
	} else if d.crowdedAt(c.usedBytes()+size) && (ap.placed > 0 || !d.runtime.Needs(f.Letter.Request)) {
		return false
	}
	d.enter().Begin(f.Letter.Request)
	return true
}

// mailLanded hands a letter to its graph, or fails its request.
func (c *Core) mailLanded(p *Peer, f *wire.Mail, landings []*landing, failure wire.Error) {
	d := c.instances[f.Instance]
	if d == nil {
		return
	}
	from, ours := d.graph.Worker(p.worker)
	var ids []bookkeeping.ID
	for i := 0; i < len(landings) && failure.Code == ""; i++ {
		parcel, tensors := &f.Parcels[i], landings[i].layout.Tensors
		if len(tensors) != 1 || int(parcel.Axis) > len(tensors[0].Shape) {
			failure = wire.Errorf(wire.Invalid, "a parcel is not one tensor that has its axis")
			break
		}
		hold := landings[i].hold
		if parcel.Axis != 0 {
			hold = c.tensors.AsShard(c.transit, c.store.IDs(hold)[0], runtime.Origin{Axis: spec.Axis(parcel.Axis), Continues: parcel.Continues}, c.now)
			defer c.release(grip{ownParcel, hold}, nil)
		}
		ids = append(ids, c.store.IDs(hold)[0])
	}
	if ours && failure.Code == "" {
		failure = wire.AsError(d.enter().Receive(from, &f.Letter, ids))
	}
	if ours && failure.Code != "" {
		d.enter().Undeliverable(f.Letter.Request, failure)
	}
}

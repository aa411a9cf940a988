package graph

import (
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func checkParcel(parcel *wire.Parcel, layout *wire.Layout) error {
	if len(layout.Tensors) != 1 || int(parcel.Axis) > len(layout.Tensors[0].Shape) {
		return wire.Errorf(wire.Invalid, "a parcel is not one tensor that has its axis")
	}
	return nil
}

// handleMail stores the tensors of a peer on this host, and hands the letter to its graph.
func (f *Feature) handleMail(from *core.Peer, mail *wire.Mail) error {
	f.borrowed = f.borrowed[:0]
	for i := range mail.Parcels {
		layout, at, err := from.Locations(&mail.Parcels[i].Delivery)
		if err == nil {
			err = checkParcel(&mail.Parcels[i], layout)
		}
		if err != nil {
			return err
		}
		t := &layout.Tensors[0]
		f.borrowed = append(f.borrowed, bookkeeping.Descriptor{
			DType: t.DType, Shape: t.Shape, Size: t.Size,
			Owner: from.Worker, Generation: from.Generation, Location: at[0], Staged: true,
		})
	}
	for i := range mail.Parcels {
		p := &mail.Parcels[i]
		origin := runtime.Origin{Source: from, Shipment: p.Delivery.ID, Axis: spec.Axis(p.Axis), Continues: p.Continues}
		f.borrowed[i].Tag = f.tensors.Tag(origin)
	}
	holds := &f.c.Holds
	held := core.Hold{ID: holds.Store.Put(holds.Transit, f.c.Now, f.borrowed)}
	defer holds.Release(held)
	if d := f.instances[mail.Instance]; d != nil {
		if sender, ours := d.graph.Worker(from.Worker); ours {
			return d.enter().Receive(sender, &mail.Letter, holds.IDs(held))
		}
	}
	return nil
}

// Mailbox takes the Mail frames of peers on other hosts. Their tensors take room that a graph's runners need
// for their outputs, so the graph says when they may come. Its methods need the lock.
type Mailbox struct{ f *Feature }

// Mailbox returns the feature's.
func (f *Feature) Mailbox() Mailbox { return Mailbox{f} }

func (m Mailbox) Defer(from *core.Peer, frame wire.Frame) (bool, error) {
	return m.f.compiler.hold(from, frame)
}

func (Mailbox) KeepsOrder(mail *wire.Mail) bool { return runtime.KeepsOrder(mail.Letter.Kind) }

func (m Mailbox) Wants(mail *wire.Mail) bool {
	d := m.f.instances[mail.Instance]
	return d != nil && d.runtime.Wants(mail.Letter.Request)
}

func (m Mailbox) MayReserve(mail *wire.Mail, bytes int64, first bool) bool {
	d, request := m.f.instances[mail.Instance], mail.Letter.Request
	if d.crowdedAt(m.f.c.Memory.Used()+bytes) && (!first || !d.runtime.Needs(request)) {
		return false
	}
	d.enter().Begin(request)
	return true
}

// Pulled hands a letter to its graph, or fails its request.
func (m Mailbox) Pulled(from *core.Peer, mail *wire.Mail, parcels []core.Hold, failure wire.Error) {
	d := m.f.instances[mail.Instance]
	if d == nil {
		return
	}
	if sender, ours := d.graph.Worker(from.Worker); ours {
		if failure.Code == "" {
			failure = wire.AsError(d.receivePulled(sender, mail, parcels))
		}
		if failure.Code != "" {
			d.enter().Undeliverable(mail.Letter.Request, failure)
		}
	}
}

func (d *deployment) receivePulled(sender spec.WorkerID, mail *wire.Mail, parcels []core.Hold) error {
	holds := &d.f.c.Holds
	var ids []bookkeeping.ID
	for i, held := range parcels {
		parcel := &mail.Parcels[i]
		if err := checkParcel(parcel, held.Pass.Layout); err != nil {
			return err
		}
		if parcel.Axis != 0 {
			origin := runtime.Origin{Axis: spec.Axis(parcel.Axis), Continues: parcel.Continues}
			held.ID = d.f.tensors.AsShard(holds.Transit, holds.IDs(held)[0], origin, d.f.c.Now)
			defer holds.Release(held)
		}
		ids = append(ids, holds.IDs(held)[0])
	}
	return d.enter().Receive(sender, &mail.Letter, ids)
}

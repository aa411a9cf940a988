package core

import (
	"cmp"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// A graph's tensors travel one to a delivery, since each has a life of its own.
var (
	parcelLayout = &wire.Layout{Table: wire.Table{Names: []byte{0xFF}}}
	ownParcel    = &pass{layout: parcelLayout, parcel: true}
)

// parcels gives a party a hold on each tensor that it does not have itself. The
// descriptions last until the next resetFrame.
func (c *Core) parcels(to *party, ids []bookkeeping.ID) []wire.Parcel {
	c.scratch.parcels = resize(c.scratch.parcels[:0], len(ids))
	for i := range ids {
		o, p := c.tensors.Origin(ids[i]), ownParcel
		if c.scratch.parcels[i] = (wire.Parcel{Resident: o.Resident, Axis: uint8(o.Axis), Continues: o.Continues}); o.Runner != nil {
			continue
		} else if source, borrowed := o.Source.(*Peer); borrowed {
			p = &pass{layout: parcelLayout, parcel: true, source: source, shipment: o.Shipment}
		}
		_, c.scratch.parcels[i].Delivery = c.deliver(to, grip{p, c.store.Hold(to.holder, c.now, ids[i:i+1])})
	}
	return c.scratch.parcels
}

// receiveMail stores a peer's tensors, and hands the letter to its graph.
func (c *Core) receiveMail(p *Peer, f *wire.Mail) error {
	descriptors := resize(c.scratch.borrowed[:0], len(f.Parcels))
	c.scratch.borrowed = descriptors
	for i := range f.Parcels {
		_, one, err := c.describeBorrowed(p, &f.Parcels[i].Delivery)
		if err != nil {
			return err
		} else if len(one) != 1 || int(f.Parcels[i].Axis) > len(one[0].Shape) {
			return wire.Errorf(wire.Invalid, "a parcel is not one tensor that has its axis")
		}
		descriptors[i] = one[0]
	}
	for i, parcel := range f.Parcels {
		descriptors[i].Tag = c.tensors.Tag(runtime.Origin{Source: p, Shipment: parcel.Delivery.ID, Axis: spec.Axis(parcel.Axis), Continues: parcel.Continues})
	}
	safety := grip{ownParcel, c.store.Put(c.transit, c.now, descriptors)}
	defer c.release(safety, nil)
	if d := c.instances[f.Instance]; d != nil {
		if from, ours := d.graph.Worker(p.worker); ours {
			return d.enter().Receive(from, &f.Letter, c.store.IDs(safety.hold))
		}
	}
	return nil
}

func (c *Core) giveBack(source any, shipment uint64) {
	c.tell(&source.(*Peer).party, &wire.Release{Delivery: shipment})
}

// The methods below make a deployment its runtime's graph.Host.

func (d *deployment) Post(to spec.WorkerID, l *wire.Letter, ids []bookkeeping.ID) {
	if p := d.c.peers[d.graph.Workers[to].Name]; p != nil && p.up {
		d.c.tell(&p.party, &wire.Mail{Instance: d.instance, Letter: *l, Parcels: d.c.parcels(&p.party, ids)})
		d.c.scratch.resetFrame()
	}
}

func (d *deployment) Work(r *runtime.Runner, w *wire.Work, ids []bookkeeping.ID) {
	b := r.Owner.(*binding)
	a := b.attachment
	w.ID, w.Parcels = a.id, d.c.parcels(&a.session.party, ids)
	w.Node, w.Duty = b.introduce(w.Node)
	d.c.tell(&a.session.party, w)
	d.c.scratch.resetFrame()
}

func (d *deployment) Tell(r *runtime.Runner, frame wire.Frame) {
	a := r.Owner.(*binding).attachment
	switch f := frame.(type) {
	case *wire.Stage:
		f.ID = a.id
	case *wire.Forget:
		f.ID = a.id
	}
	d.c.tell(&a.session.party, frame)
}

func (d *deployment) Output(t *runtime.Ticket, result *spec.Result, loops wire.Indices, ids []bookkeeping.ID) {
	sub, from := t.Owner.(*submission), result.From.Node
	if !sub.admitOutput(len(ids)) {
		return
	}
	d.c.tell(&sub.session.party, &wire.Output{
		ID: sub.id, Name: result.Name, Node: from.Name, Walk: from.Walk.Name, Loops: loops, Repeats: result.Repeats,
		Parcels: d.c.parcels(&sub.session.party, ids),
	})
	d.c.scratch.resetFrame()
}

func (d *deployment) Turn(t *runtime.Ticket, partition, after string) {
	sub := t.Owner.(*submission)
	d.c.tell(&sub.session.party, &wire.Turn{ID: sub.id, Partition: partition, After: after})
}

func (d *deployment) End(t *runtime.Ticket, times []wire.NodeTime, failure wire.Error) {
	sub := t.Owner.(*submission)
	stop(sub.deadline)
	sub.laden.Remove()
	if delete(sub.session.submissions, sub.id); times != nil {
		d.c.tell(&sub.session.party, &wire.Timed{ID: sub.id, Nodes: times})
	}
	d.c.settle(sub.route, cmp.Or(sub.refusal, failure))
}

func (d *deployment) Number() uint64 {
	d.c.requests++
	return d.c.requests
}

func (d *deployment) Free(freed []bookkeeping.Freed) { d.c.free(freed) }

// Warn says each thing once, since a node that errs does so at every step.
func (d *deployment) Warn(message string) {
	if !d.warned[message] && len(d.warned) < maxNotes {
		d.warned[message] = true
		d.c.config.Log.Warn(message, "graph", d.graph.Name)
		d.c.config.Events.Note(wire.KindDiagnosticWarningRaised, events.Say(message, "graph", d.graph.Name))
	}
}

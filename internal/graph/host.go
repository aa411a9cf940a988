package graph

import (
	"cmp"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// The methods in this file make a deployment its runtime's runtime.Host.

// ownParcel stands for the pass of a graph's tensor in this worker's arena. Such tensors travel one to
// a delivery, since each has a life of its own, and so nothing else counts their records.
var ownParcel = &core.Pass{
	Layout: &wire.Layout{Table: wire.Table{Names: []byte{0xFF}}}, Tagged: true, ExtraClaim: core.TensorOverhead,
}

// deliver gives an endpoint a hold on each tensor that it does not have itself.
func (f *Feature) deliver(to *core.Endpoint, ids []bookkeeping.ID) []wire.Parcel {
	clear(f.parcels)
	f.parcels = f.parcels[:0]
	for i := range ids {
		o, pass := f.tensors.Origin(ids[i]), ownParcel
		f.parcels = append(f.parcels, wire.Parcel{Resident: o.Resident, Axis: uint8(o.Axis), Continues: o.Continues})
		if o.Runner != nil {
			continue
		}
		if source, ok := o.Source.(*core.Peer); ok {
			borrowed := *ownParcel
			borrowed.Source, borrowed.Shipment = source, o.Shipment
			pass = &borrowed
		}
		f.parcels[i].Delivery = to.DeliverTensors(pass, ids[i:i+1])
	}
	return f.parcels
}

func (d *deployment) Post(to spec.WorkerID, l *wire.Letter, ids []bookkeeping.ID) {
	if p := d.f.c.Peers.Find(d.graph.Workers[to].Name); p.Up() {
		p.Tell(&wire.Mail{Instance: d.instance, Letter: *l, Parcels: d.f.deliver(&p.Endpoint, ids)})
	}
}

func (d *deployment) Work(r *runtime.Runner, w *wire.Work, ids []bookkeeping.ID) {
	b := r.Owner.(*binding)
	to := b.runner.session
	w.ID = b.runner.id
	w.Parcels = d.f.deliver(&to.Endpoint, ids)
	if d.f.c.Tracer != nil {
		b.startSpans(w)
	}
	w.Node, w.Duty = b.introduce(w.Node)
	to.Tell(w)
}

func (d *deployment) Tell(r *runtime.Runner, frame wire.Frame) {
	to := r.Owner.(*binding).runner
	switch f := frame.(type) {
	case *wire.Stage:
		f.ID = to.id
	case *wire.Forget:
		f.ID = to.id
	}
	to.session.Tell(frame)
}

func (d *deployment) Blocked(r *runtime.Runner) string {
	return r.Owner.(*binding).runner.session.WhyBlocked()
}

func (d *deployment) Output(t *runtime.Ticket, result *spec.Result, loops wire.Indices, ids []bookkeeping.ID) {
	if r, from := t.Owner.(*request), result.From.Node; r.admitOutput(len(ids)) {
		r.session.Tell(&wire.Output{
			ID: r.id, Name: result.Name, Node: from.Name, Walk: from.Walk.Name, Loops: loops, Repeats: result.Repeats,
			Parcels: d.f.deliver(&r.session.Endpoint, ids),
		})
	}
}

func (d *deployment) Turn(t *runtime.Ticket, partition, after string) {
	r := t.Owner.(*request)
	r.session.Tell(&wire.Turn{ID: r.id, Partition: partition, After: after})
}

func (d *deployment) End(t *runtime.Ticket, account wire.Account, failure wire.Error) {
	r := t.Owner.(*request)
	core.Stop(r.deadline)
	r.gated.Remove()
	delete(d.f.requests[r.session], r.id)
	if u := &account.Usage; len(account.Nodes)+len(u.Tokens)+len(u.Streams)+len(u.Resources) > 0 {
		r.session.Tell(&wire.Account{ID: r.id, Nodes: account.Nodes, Usage: account.Usage})
	}
	r.route.Settle(cmp.Or(r.refusal, failure))
}

func (d *deployment) Number() uint64 {
	d.f.lastRequest++
	return d.f.lastRequest
}

func (d *deployment) Free(freed []bookkeeping.Freed) { d.f.c.Holds.Free(freed) }

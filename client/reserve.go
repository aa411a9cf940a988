package client

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Reservation is space in the arena in which to build a pass, so that sending
// it copies nothing. End it with exactly one of Send, Start and Abort; from then
// on its tensors must not be touched.
type Reservation struct {
	// Tensors are those asked for, with writable Data. It is not zeroed.
	Tensors []tensor.Tensor

	c        *Client
	id       uint64
	layout   *wire.Layout
	mappings mappings
	ended    atomic.Bool
}

// Reserve waits for space for tensors of the given names, dtypes and shapes.
// The pass takes its place in the order of sends only when it is sent, so it
// then waits for any earlier send to the same address that still needs space.
func (c *Client) Reserve(ctx context.Context, tensors ...tensor.Tensor) (*Reservation, error) {
	request := &wire.Reserve{ID: c.sender.NextID()}
	for _, t := range tensors {
		if _, err := tensor.ByteSize(t.DType, t.Shape); err != nil {
			return nil, wire.Errorf(wire.Invalid, "tensor %q: %v", t.Name, err)
		}
		request.Table.AddName(t.Name)
		request.Table.AddSpec(t.DType, t.Shape, 0)
	}
	layout, err := wire.ParseLayout(request.Table)
	if err == nil {
		err = wire.CheckBatch(len(tensors), 0, layout.DescriptionSize(nil))
	}
	if err != nil {
		return nil, err
	}
	r := &Reservation{c: c, id: request.ID, layout: layout}
	overdue := time.AfterFunc(sender.OverdueAfter, func() {
		c.sender.ReportWait(r.id, "a reservation is still waiting")
	})
	a := c.call(ctx, request.ID, request)
	overdue.Stop()
	reserved, ok := a.frame.(*wire.Reserved)
	switch {
	case a.err != nil:
		err = a.err
	case ctx.Err() != nil:
		err = ctx.Err() // a Cancel may be on its way
	case !ok:
		err = unexpected(c.worker, request)
	default:
		err = r.open(reserved.Places)
	}
	if err != nil {
		c.home.conn.Post(&wire.Abort{ID: r.id})
		return nil, err
	}
	return r, nil
}

func (r *Reservation) open(places wire.Places) (err error) {
	r.mappings, err = r.c.beginWrite(nil, places)
	if err != nil {
		return err
	}
	if err := r.layout.CheckPlaces(places, r.mappings.size); err != nil {
		r.c.endWrite(r.mappings)
		return err
	}
	for i := range r.layout.Tensors {
		t := view(r.layout, places, r.mappings, i)
		t.Shape = slices.Clone(t.Shape)
		r.Tensors = append(r.Tensors, t)
	}
	return nil
}

// Send sends the reserved tensors as Client.Send does, with the destinations,
// metadata and ttl of m, which must list no tensors of its own.
func (r *Reservation) Send(ctx context.Context, m Message) error {
	return r.send(ctx, m, false).Accepted(context.Background())
}

// Start is Send without the wait.
func (r *Reservation) Start(ctx context.Context, m Message) *Receipt {
	return r.send(ctx, m, true)
}

func (r *Reservation) send(ctx context.Context, m Message, wantDone bool) *Receipt {
	if r.ended.Swap(true) {
		return r.c.sender.Refused(wire.Errorf(wire.Invalid, "the reservation was sent or aborted already"))
	}
	defer r.c.endWrite(r.mappings)
	b, err := describe(ctx, []Message{m})
	if err == nil {
		defer b.Release()
	}
	if n := len(m.Tensors); err == nil && n > 0 {
		err = wire.Errorf(wire.Invalid, "a reservation sends only its own tensors, but the message lists %d", n)
	}
	if err != nil {
		r.c.home.conn.Post(&wire.Abort{ID: r.id})
		return r.c.sender.Refused(err)
	}
	b.Frame.ID, b.Frame.WantDone = r.id, wantDone
	b.Frame.Passes[0].Table, b.Bytes = r.layout.Table, r.layout.Bytes
	receipt := r.c.sender.Begin(ctx, b, true)
	if r.c.closed() {
		r.c.home.conn.Post(&wire.Abort{ID: r.id}) // the Send may not have been posted
	}
	return receipt
}

// Abort gives the space back. After Send or Start it does nothing.
func (r *Reservation) Abort() {
	if !r.ended.Swap(true) {
		r.c.home.conn.Post(&wire.Abort{ID: r.id})
		r.c.endWrite(r.mappings)
	}
}

package client

import (
	"cmp"
	"context"
	"slices"

	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// inbox queues the frames about one request or job, or for one runner. Client.mu guards it.
type inbox struct {
	c           *Client
	id          uint64
	items       []inboxItem
	err         error // comes after them
	changed     chan struct{}
	beforeLeave func() // unless nil, posts what the worker must know before the client leaves
}

// inboxItem is a frame, and the passes of its parcels. A resident parcel has none.
type inboxItem struct {
	frame  wire.Frame
	passes []*Pass
}

func (item inboxItem) release() {
	_ = endPasses(slices.DeleteFunc(item.passes, func(p *Pass) bool { return p == nil }), wire.Finish, "", true)
}

func openInbox(c *Client) *inbox {
	in := &inbox{c: c, id: c.sender.NextID(), changed: make(chan struct{}, 1)}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.inboxes[in.id] = in
	in.err = c.err
	return in
}

// route puts a frame into its inbox, if it has one.
func (c *Client) route(frame wire.Frame) error {
	var id uint64
	var parcels []wire.Parcel
	switch f := frame.(type) {
	case *wire.Work:
		id, parcels = f.ID, f.Parcels
	case *wire.Output:
		id, parcels = f.ID, f.Parcels
	case *wire.JobNews:
		id, parcels = f.ID, f.Parcels
	case *wire.Assign:
		id, parcels = f.ID, f.Parcels
	case *wire.Halt:
		id = f.ID
	case *wire.Stage:
		id = f.ID
	case *wire.Forget:
		id = f.ID
	case *wire.Detached:
		id = f.ID
	case *wire.Submitted:
		id = f.ID
	case *wire.Turn:
		id = f.ID
	case *wire.Account:
		id = f.ID
	case *wire.Progress:
		if f.Step != wire.Done {
			return nil
		}
		id = f.ID
	default:
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	in := c.inboxes[id]
	wanted := in != nil && c.err == nil
	item := inboxItem{frame, make([]*Pass, len(parcels))}
	for i := range parcels {
		var err error
		switch d := &parcels[i].Delivery; {
		case d.ID == 0:
		case wanted:
			item.passes[i], err = newPass(c, d)
		default:
			c.home.conn.Post(&wire.Release{Delivery: d.ID})
		}
		if err != nil {
			return err
		}
	}
	if wanted {
		in.items = append(in.items, item)
		wait.Wake(in.changed)
	}
	return nil
}

// fail ends the inbox after what it has. The caller holds Client.mu.
func (in *inbox) fail(err error) {
	if in.err == nil {
		in.err = err
		wait.Wake(in.changed)
	}
}

// abandon releases the tensors that have not been taken, as the client shuts down. The caller holds Client.mu.
func (in *inbox) abandon(why error) {
	if n := len(in.items); n > 0 {
		if last, ok := in.items[n-1].frame.(*wire.Progress); ok && last.ID == in.id {
			return // its outputs are all there, and stay valid
		} else if last, ok := in.items[n-1].frame.(*wire.JobNews); ok && last.Last {
			return
		}
	}
	for _, item := range in.items {
		for _, p := range item.passes {
			if p != nil {
				p.end(wire.Finish, "", true)
			}
		}
	}
	in.items = nil
	in.fail(why)
}

func (in *inbox) next(ctx context.Context) (inboxItem, error) {
	for {
		in.c.mu.Lock()
		if len(in.items) > 0 {
			first := in.items[0]
			in.items[0] = inboxItem{}
			in.items = in.items[1:]
			in.c.mu.Unlock()
			return first, ctx.Err()
		}
		err := cmp.Or(ctx.Err(), in.err)
		in.c.mu.Unlock()
		if err != nil {
			return inboxItem{}, err
		}
		in.c.pump.Await(ctx, func() bool { return len(in.changed) > 0 }, func() {
			select {
			case <-in.changed:
			case <-ctx.Done():
			}
		})
		select {
		case <-in.changed:
		default:
		}
	}
}

// serve gives a runner's frames to handle, until that fails, ctx ends or the worker detaches the runner.
func (in *inbox) serve(ctx context.Context, handle func(inboxItem) error) error {
	for {
		item, err := in.next(ctx)
		if err == nil {
			err = handle(item)
		}
		if err != nil {
			item.release()
			return err
		}
		if f, ok := item.frame.(*wire.Detached); ok && f.Error.Code == wire.Closed {
			return nil
		} else if ok {
			return f.Error
		}
	}
}

// close releases what was not taken, and has later frames dropped.
func (in *inbox) close(why error) {
	in.c.mu.Lock()
	left := in.items
	delete(in.c.inboxes, in.id)
	in.items = nil
	in.fail(why)
	in.c.mu.Unlock()
	for _, item := range left {
		item.release()
	}
}

// alias has the end of another send come to this inbox too, or no longer.
func (in *inbox) alias(id uint64, on bool) {
	in.c.mu.Lock()
	defer in.c.mu.Unlock()
	delete(in.c.inboxes, id)
	if on {
		in.c.inboxes[id] = in
	}
}

// enclose sends tensors together with a frame for a graph or a job.
func (c *Client) enclose(ctx context.Context, f wire.Frame, m Message, options wire.Send) *Receipt {
	b, err := describe(ctx, []Message{m})
	if err != nil {
		return c.sender.Refused(err)
	}
	b.Frame.Passes[0].Enclosed = wire.Append(nil, f)
	return c.sendBatch(ctx, b, options)
}

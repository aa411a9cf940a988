package client

import (
	"cmp"
	"context"
	"slices"

	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// inbox queues the frames about one request or job, or for one runner. Client.mu guards it.
type inbox struct {
	c       *Client
	id      uint64
	letters []letter
	err     error // comes after them
	changed chan struct{}
	leave   func() // unless nil, posts what the worker must hear before the client leaves
}

// letter is a frame, and the passes of its parcels. A resident parcel has none.
type letter struct {
	frame  wire.Frame
	passes []*Pass
}

func (l letter) release() {
	_ = conclude(slices.DeleteFunc(l.passes, func(p *Pass) bool { return p == nil }), wire.Finish, "", true)
}

func (c *Client) openInbox() *inbox {
	in := &inbox{c: c, id: c.sender.NextID(), changed: make(chan struct{}, 1)}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.inboxes[in.id], in.err = in, c.err
	return in
}

// sort puts a frame into its inbox, if it has one.
func (c *Client) sort(frame wire.Frame) error {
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
	case *wire.Timed:
		id = f.ID
	case *wire.Progress:
		if id = f.ID; f.Step != wire.Done {
			return nil
		}
	default:
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	in, l := c.inboxes[id], letter{frame, make([]*Pass, len(parcels))}
	for i := range parcels {
		var err error
		if d := &parcels[i].Delivery; d.ID != 0 && (in == nil || c.err != nil) {
			c.home.conn.Post(&wire.Release{Delivery: d.ID})
		} else if d.ID != 0 {
			if l.passes[i], err = c.newPass(d); err != nil {
				return err
			}
		}
	}
	if in != nil && c.err == nil {
		in.letters = append(in.letters, l)
		in.signal()
	}
	return nil
}

func (in *inbox) signal() {
	select {
	case in.changed <- struct{}{}:
	default:
	}
}

// fail ends the inbox after what it has. The caller holds Client.mu.
func (in *inbox) fail(err error) {
	if in.err == nil {
		in.err = err
		in.signal()
	}
}

// abandon releases the tensors that have not been taken, as the client shuts. The caller holds Client.mu.
func (in *inbox) abandon(why error) {
	if n := len(in.letters); n > 0 {
		if last, ok := in.letters[n-1].frame.(*wire.Progress); ok && last.ID == in.id {
			return // its outputs are all there, and stay valid
		} else if last, ok := in.letters[n-1].frame.(*wire.JobNews); ok && last.Last {
			return
		}
	}
	for _, l := range in.letters {
		for _, p := range l.passes {
			if p != nil {
				p.end(wire.Finish, "", true)
			}
		}
	}
	in.letters = nil
	in.fail(why)
}

func (in *inbox) next(ctx context.Context) (letter, error) {
	for {
		in.c.mu.Lock()
		if len(in.letters) > 0 {
			first := in.letters[0]
			in.letters[0], in.letters = letter{}, in.letters[1:]
			in.c.mu.Unlock()
			return first, ctx.Err()
		}
		err := cmp.Or(ctx.Err(), in.err)
		if in.c.mu.Unlock(); err != nil {
			return letter{}, err
		}
		in.c.pump.Await(func() bool { return len(in.changed) > 0 }, func() {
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

// close releases what was not taken, and has later frames dropped.
func (in *inbox) close(why error) {
	in.c.mu.Lock()
	left := in.letters
	delete(in.c.inboxes, in.id)
	in.letters = nil
	in.fail(why)
	in.c.mu.Unlock()
	for _, l := range left {
		l.release()
	}
}

// alias has the end of another send come to this inbox too, or no longer.
func (in *inbox) alias(id uint64, on bool) {
	in.c.mu.Lock()
	defer in.c.mu.Unlock()
	if delete(in.c.inboxes, id); on {
		in.c.inboxes[id] = in
	}
}

// enclose sends tensors together with a frame for a graph or a job.
func (c *Client) enclose(ctx context.Context, f wire.Frame, m Message, options wire.Send) *Receipt {
	b, err := describeEnclosed(ctx, f, m)
	if err != nil {
		return c.sender.Refused(err)
	}
	return c.sendBatch(ctx, b, options)
}

func describeEnclosed(ctx context.Context, f wire.Frame, m Message) (*sender.Batch, error) {
	b, err := describe(ctx, []Message{m})
	if err == nil {
		b.Frame.Passes[0].Enclosed = wire.Append(nil, f)
	}
	return b, err
}

package client

import (
	"context"

	"github.com/tensorferry/tensorferry/cuda/cpu"
	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Send sends the messages as one batch, with one reservation, and returns when
// every destination has queued its pass or failed. It waits for room for as
// long as ctx lasts. When it returns, however it does, the sources may change.
// If a destination is not ok, the error is a *SendError.
func (c *Client) Send(ctx context.Context, messages ...Message) error {
	return c.send(ctx, messages, wire.Send{}).Accepted(context.Background())
}

// TrySend is Send, but fails with ErrFull rather than wait for a channel or the
// arena to drain.
func (c *Client) TrySend(ctx context.Context, messages ...Message) error {
	return c.send(ctx, messages, wire.Send{NoWait: true}).Accepted(context.Background())
}

// Start is Send without the wait. The messages may be reused at once, but the
// tensors' bytes must not change until the receipt's Staged returns. The send
// is given up if ctx ends before it is accepted.
func (c *Client) Start(ctx context.Context, messages ...Message) *Receipt {
	return c.send(ctx, messages, wire.Send{WantDone: true, Quiet: true})
}

// send takes the fields NoWait, WantDone and Quiet from options.
func (c *Client) send(ctx context.Context, messages []Message, options wire.Send) *Receipt {
	b, err := describe(ctx, messages)
	if err != nil {
		return c.sender.Refused(err)
	}
	return c.sendBatch(ctx, b, options)
}

// sendBatch takes ID from options too.
func (c *Client) sendBatch(ctx context.Context, b *sender.Batch, options wire.Send) *Receipt {
	b.Frame.ID, b.Frame.NoWait, b.Frame.WantDone = options.ID, options.NoWait, options.WantDone
	b.Frame.Quiet = options.Quiet
	receipt, written := c.begin(ctx, b)
	switch {
	case written:
		b.Release()
	case options.WantDone:
		go c.write(ctx, b, receipt)
	default:
		c.write(ctx, b, receipt)
	}
	return receipt
}

// begin posts a send. If a lease has room, it first writes the bytes there.
func (c *Client) begin(ctx context.Context, b *sender.Batch) (_ *Receipt, written bool) {
	l := &c.leases
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unplaced.Load() > 0 || !l.take(b) {
		l.unplaced.Add(1)
		return c.sender.Begin(ctx, b, false), false
	}
	// The space is taken, and the copy is short, so ctx may not interrupt it.
	if err := c.fill(context.Background(), b, sender.Target{Places: l.place[:]}); err != nil {
		l.open[0].Offset = b.Frame.Offset // the worker expects the next send there
		l.open[0].Size += b.Frame.End - b.Frame.Offset
		return c.sender.Refused(err), true
	}
	return c.sender.Begin(ctx, b, true), true
}

func describe(ctx context.Context, messages []Message) (*sender.Batch, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	b, err := sender.Describe(messages)
	if err != nil || !b.OnDevice {
		return b, err
	}
	b.Release()
	return nil, wire.Errorf(wire.Invalid, "a tensor is in device memory, which only an embedded worker can send")
}

// write fills a send's reservation when it comes.
func (c *Client) write(ctx context.Context, b *sender.Batch, receipt *Receipt) {
	defer b.Release()
	defer c.leases.unplaced.Add(-1)
	c.sender.Write(ctx, receipt, func(ctx context.Context, to sender.Target) error { return c.fill(ctx, b, to) })
}

func (c *Client) fill(ctx context.Context, b *sender.Batch, to sender.Target) error {
	var few [2]*mapping
	ms, err := c.beginWrite(few[:0], to.Places)
	if err != nil {
		return err
	}
	defer c.endWrite(ms)
	to.Segment, to.CopyHost = ms.memory, cpu.CopyAndNotify
	return b.Fill(ctx, to)
}

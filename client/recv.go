package client

import (
	"cmp"
	"context"
	"errors"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Recv waits for the next pass of a channel on the client's worker. Consumers
// of one channel share its passes.
func (c *Client) Recv(ctx context.Context, channel string) (*Pass, error) {
	return first(c.recv(ctx, channel, 1, true))
}

// RecvMany waits for a pass, and returns it with as many of those behind it as
// are there, up to limit in all.
func (c *Client) RecvMany(ctx context.Context, channel string, limit int) ([]*Pass, error) {
	return c.recv(ctx, channel, limit, false)
}

func (c *Client) recv(ctx context.Context, channel string, limit int, alone bool) ([]*Pass, error) {
	if err := wire.CheckName("channel", channel); err != nil {
		return nil, err
	}
	if limit < 1 {
		return nil, wire.Errorf(wire.Invalid, "cannot receive up to %d passes", limit)
	}
	request := &wire.Recv{ID: c.sender.NextID(), Channel: channel, Max: limit}
	return c.receive(ctx, request.ID, request, alone)
}

// Fetch returns the pass published as "worker/key", or only the named tensors
// of it. If there is none, the error matches ErrNotFound.
func (c *Client) Fetch(ctx context.Context, address string, names ...string) (*Pass, error) {
	return c.fetch(ctx, &wire.Fetch{Address: address, Names: names})
}

// Await is Fetch, but waits for the key to be published.
func (c *Client) Await(ctx context.Context, address string, names ...string) (*Pass, error) {
	return c.fetch(ctx, &wire.Fetch{Address: address, Names: names, Wait: true})
}

func (c *Client) fetch(ctx context.Context, request *wire.Fetch) (*Pass, error) {
	if err := wire.CheckAddress(request.Address); err != nil {
		return nil, err
	}
	size := 0
	for _, name := range request.Names {
		size += len(name)
	}
	if err := wire.CheckBatch(len(request.Names), 0, size); err != nil {
		return nil, err
	}
	request.ID = c.sender.NextID()
	return first(c.receive(ctx, request.ID, request, true))
}

func first(passes []*Pass, err error) (*Pass, error) {
	if err != nil {
		return nil, err
	}
	return passes[0], nil
}

// receive asks for at least one pass.
func (c *Client) receive(ctx context.Context, id uint64, request wire.Frame, alone bool) ([]*Pass, error) {
	a := c.call(ctx, id, request)
	if len(a.passes) == 0 {
		return nil, cmp.Or(a.err, unexpected(c.worker, request))
	}
	return handOver(c, a.passes, alone)
}

// handOver makes passes the caller's. A pass that was asked for alone counts as touched. If the
// client has been closed since they came, they are back in their channel, and it releases them.
func handOver(c *Client, passes []*Pass, alone bool) ([]*Pass, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !errors.Is(c.err, wire.Closed) {
		passes[0].touched.Store(alone)
		return passes, nil
	}
	for _, p := range passes {
		p.end(wire.Requeue, "", true)
	}
	c.home.conn.Flush()
	return nil, c.err
}

// deliver gives passes to the call that asked for them, or gives them back.
func (c *Client) deliver(f *wire.Deliver) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	call := c.calls[f.ID]
	if call == nil {
		for _, d := range f.Passes {
			c.home.conn.Queue(&wire.End{Delivery: d.ID, Verdict: wire.Requeue, Release: true}, nil)
		}
		c.home.conn.Flush()
		return nil
	}
	passes := make([]*Pass, len(f.Passes))
	for i := range f.Passes {
		var err error
		passes[i], err = newPass(c, &f.Passes[i])
		if err != nil {
			for _, p := range passes[:i] {
				p.end(wire.Requeue, "", true)
			}
			return err
		}
	}
	delete(c.calls, f.ID)
	call <- answer{frame: f, passes: passes}
	return nil
}

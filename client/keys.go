package client

import (
	"context"
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Exists reports whether a pass is published as "worker/key". It copies and holds nothing.
// As with Fetch, a worker that cannot be reached is an error.
func (c *Client) Exists(ctx context.Context, address string) (bool, error) {
	if err := wire.CheckAddress(address); err != nil {
		return false, err
	}
	request := &wire.Exists{ID: c.sender.NextID(), Address: address}
	reply, err := c.ask(ctx, request.ID, request)
	return err == nil && reply.Count > 0, err
}

// Keys returns, in order, the keys of the client's worker that start with prefix. They are named as they
// were published, without the worker. A key that is published or dropped meanwhile may or may not be listed.
func (c *Client) Keys(ctx context.Context, prefix string) (names []string, _ error) {
	if len(prefix) > wire.MaxName {
		return nil, wire.Errorf(wire.Invalid, "the prefix has %d bytes; the limit is %d", len(prefix), wire.MaxName)
	}
	for after := ""; ; after = names[len(names)-1] {
		request := &wire.ListKeys{ID: c.sender.NextID(), Prefix: prefix, After: after}
		reply, err := c.ask(ctx, request.ID, request)
		if err != nil {
			return nil, err
		}
		for line := range strings.Lines(string(reply.Body)) {
			names = append(names, strings.TrimSuffix(line, "\n"))
		}
		if reply.Count == 0 || len(reply.Body) == 0 {
			return names, nil
		}
	}
}

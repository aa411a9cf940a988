package core

import (
	"context"
	"errors"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// pulling is the worker's own work on a send's space: copies into it, or hashing
// it. While there is any, the space is neither freed nor committed.
type pulling struct {
	count   int
	granted chan struct{} // closed once the space is reserved
	ctx     context.Context
	cancel  context.CancelFunc
	header  string // of the file that the space was found to be, if its key is a hash
}

// Pull is permission to write into the space of a client's send, until EndPull.
type Pull struct {
	// Context ends when the send fails, and with it the need for the copy.
	Context context.Context

	send    *send
	granted <-chan struct{}
}

// BeginPull begins a copy for a send that is not committed. All pulls of one
// send must have the same ctx.
func (c *Core) BeginPull(ctx context.Context, session *Session, id uint64) (*Pull, error) {
	c.lock()
	defer c.unlock()
	s := session.sends[id]
	if s == nil || s.failed() {
		return nil, wire.Errorf(wire.Cancelled, "the send has ended")
	}
	if s.written || s.bare != nil || s.state >= staged {
		return nil, wire.Errorf(wire.Invalid, "send %d takes no more bytes", id)
	}
	if s.pulls.count++; s.pulls.count == 1 {
		s.pulls.ctx, s.pulls.cancel = context.WithCancel(ctx)
		if s.pulls.granted = make(chan struct{}); s.placed {
			close(s.pulls.granted)
		}
	}
	return &Pull{Context: s.pulls.ctx, send: s, granted: s.pulls.granted}, nil
}

// Space waits for the send's reservation, and returns each tensor's size and
// place. They are valid until EndPull.
func (p *Pull) Space() ([]arena.Item, []arena.Extent, error) {
	select {
	case <-p.granted:
		return p.send.space.items, p.send.space.extents, nil
	case <-p.Context.Done():
		return nil, nil, p.Context.Err()
	}
}

// EndPull says that none of a pull's copies is in flight. If it failed, so does
// its send.
func (c *Core) EndPull(p *Pull, err error) {
	c.lock()
	defer c.unlock()
	s := p.send
	if err != nil && !s.failed() {
		if errors.Is(err, wire.Device) {
			c.config.Events.Note(wire.KindResourceComputeFailure, events.Because(err, "client", s.session.name))
		}
		c.failUnshipped(s, wire.AsError(err))
	}
	if s.pulls.count--; s.pulls.count == 0 {
		s.pulls.cancel()
	}
	c.advance(s)
}

package core

import (
	"context"
	"errors"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// pulls are the worker's own copies from a GPU into a send's space. While there
// is any, the space is neither freed nor committed.
type pulls struct {
	count   int
	granted chan struct{} // closed once the space is reserved
	ctx     context.Context
	cancel  context.CancelFunc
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
func (c *Core) BeginPull(ctx context.Context, session *Session, id uint64) (p *Pull, err error) {
	c.Do(func() { p, err = session.sends[id].beginPull(ctx) })
	return p, err
}

func (s *send) beginPull(ctx context.Context) (*Pull, error) {
	if s == nil || s.failed() {
		return nil, wire.Errorf(wire.Cancelled, "the send has ended")
	}
	if s.written || s.bare != nil || s.state >= staged {
		return nil, wire.Errorf(wire.Invalid, "send %d takes no more bytes", s.id)
	}
	if s.pulls.count == 0 {
		s.pulls.ctx, s.pulls.cancel = context.WithCancel(ctx)
		s.pulls.granted = make(chan struct{})
		if s.placed {
			close(s.pulls.granted)
		}
	}
	s.pulls.count++
	return &Pull{Context: s.pulls.ctx, send: s, granted: s.pulls.granted}, nil
}

// Space waits for the send's reservation, and returns each tensor's size and
// place. They are valid until EndPull. It needs no lock.
func (p *Pull) Space() ([]arena.Item, []arena.Extent, error) {
	select {
	case <-p.granted:
		return p.send.space.Items, p.send.space.Extents, nil
	case <-p.Context.Done():
		return nil, nil, p.Context.Err()
	}
}

// EndPull says that none of a pull's copies is in flight. If it failed, so does its send.
func (c *Core) EndPull(p *Pull, err error) {
	c.Do(func() {
		s := p.send
		if err != nil && !s.failed() {
			if errors.Is(err, wire.Device) {
				c.Events.Note(wire.KindResourceComputeFailure, events.Because(err, "client", s.session.Name))
			}
			s.failUnshipped(wire.AsError(err))
		}
		s.pulls.count--
		if s.pulls.count == 0 {
			s.pulls.cancel()
		}
		s.advance()
	})
}

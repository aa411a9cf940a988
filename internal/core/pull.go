package core

import (
	"context"
	"errors"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Pull is permission to copy from a GPU into the space of a client's send. The copies of one send
// share it. Until each has called EndPull, the space is neither freed nor committed.
type Pull struct {
	// Context ends when the send fails, and with it the need for the copies.
	Context context.Context

	send    *send
	copies  int
	granted chan struct{} // closed once the space is reserved
	cancel  context.CancelFunc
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
	if s.pull == nil {
		s.pull = &Pull{send: s, granted: make(chan struct{})}
		s.pull.Context, s.pull.cancel = context.WithCancel(ctx)
		if s.placed {
			close(s.pull.granted)
		}
	}
	s.pull.copies++
	return s.pull, nil
}

// Space waits for the send's reservation, and returns each tensor's size and
// place. They are valid until EndPull. It needs no lock.
func (p *Pull) Space() ([]arena.Item, []arena.Extent, error) {
	select {
	case <-p.granted:
		items, extents := p.send.space.perTensor()
		return items, extents, nil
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
		p.copies--
		if p.copies == 0 {
			p.cancel()
			s.pull = nil
		}
		s.advance()
	})
}

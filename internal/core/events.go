package core

import (
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// noteReceived begins the operation of each pass of a send that has entered its lanes.
func (s *send) noteReceived() {
	routes := s.routes
	for i := range s.passes {
		p := &s.passes[i]
		p.routes, p.undone = p.unshipped, p.unshipped
		s.c.Events.Receive(&p.operation, events.Pass{
			Client: s.session.Name, To: routes[0].to.Lane.Address,
			Bytes: p.Layout.Bytes, Tensors: int32(len(p.Layout.Tensors)), Destinations: int32(p.routes),
		}, s.c.Now)
		routes = routes[p.routes:]
	}
}

// noteRejected gives each of the passes that were offered its terminal event.
func (s *Session) noteRejected(passes int, why wire.Error) {
	detail := events.Because(why)
	for range passes {
		op := new(events.Operation)
		s.c.Events.Receive(op, events.Pass{Client: s.Name}, s.c.Now)
		s.c.Events.Submit(op, wire.KindRequestRejected, s.c.Now, detail)
	}
}

// noteReached reports a state of those passes of a send that have not ended.
func (s *send) noteReached(kind wire.EventKind) {
	for i := range s.passes {
		if p := &s.passes[i]; p.undone > 0 {
			s.c.Events.Submit(&p.operation, kind, s.c.Now, nil)
		}
	}
}

// noteEnded ends a pass's operation with its last route. The first failure decides how.
func (r *Route) noteEnded() {
	c, p := r.leg.send.c, r.pass
	if p.failure == nil && r.failure.Code != "" {
		p.failure = &r.failure
	}
	p.undone--
	switch {
	case p.undone > 0:
		progress := wire.EventProgress{Done: uint64(p.routes - p.undone), Total: uint64(p.routes)}
		c.Events.Submit(&p.operation, wire.KindRequestProgress, c.Now, &events.Detail{Progress: progress})
	case p.failure == nil:
		c.Events.Submit(&p.operation, wire.KindRequestCompleted, c.Now, nil)
	default:
		c.Events.Submit(&p.operation, terminalFor(p.failure.Code, r.leg.send.noWait), c.Now, events.Because(*p.failure))
	}
}

func terminalFor(code wire.Code, noWait bool) wire.EventKind {
	switch {
	case code == wire.Cancelled, code == wire.Purged, code == wire.Closed:
		return wire.KindRequestCancelled
	case code == wire.Expired, code == wire.Full && !noWait:
		return wire.KindRequestTimedOut
	case code == wire.Full, code == wire.Unavailable, code == wire.Invalid, code == wire.TooLarge:
		return wire.KindRequestRejected
	}
	return wire.KindRequestFailed
}

// noteAllocationFailed reports that the arena had no room for a send, or could not grow.
func (s *send) noteAllocationFailed(why wire.Error) {
	kind := wire.KindResourceAllocationFailed
	if why.Code == wire.Full {
		kind = wire.KindResourceOutOfMemory
	}
	var root *events.Operation
	if len(s.passes) > 0 {
		root = &s.passes[0].operation
	}
	s.c.Events.NoteUnder(root, kind, events.Because(why, "client", s.session.Name))
}

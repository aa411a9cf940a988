package core

import (
	"fmt"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// received begins the operation of each pass of a send that has entered its lanes.
func (c *Core) received(s *send) {
	routes := s.routes
	for i := range s.passes {
		p := &s.passes[i]
		p.routes, p.undone = p.unshipped, p.unshipped
		c.config.Events.Receive(&p.operation, events.Pass{
			Client: s.session.name, To: routes[0].to.Address,
			Bytes: p.layout.Bytes, Tensors: int32(len(p.layout.Tensors)), Destinations: int32(p.routes),
		}, c.now)
		routes = routes[p.routes:]
	}
}

// rejected gives each of the passes that were offered its terminal event.
func (c *Core) rejected(s *Session, passes int, why wire.Error) {
	detail := events.Because(why)
	for range passes {
		op := new(events.Operation)
		c.config.Events.Receive(op, events.Pass{Client: s.name}, c.now)
		c.config.Events.Submit(op, wire.KindRequestRejected, c.now, detail)
	}
}

// reached reports a state of those passes of a send that have not ended.
func (c *Core) reached(s *send, kind wire.EventKind) {
	for i := range s.passes {
		if p := &s.passes[i]; p.undone > 0 {
			c.config.Events.Submit(&p.operation, kind, c.now, nil)
		}
	}
}

// routeEnded ends a pass with its last route. The first failure decides how.
func (c *Core) routeEnded(r *route) {
	p := r.pass
	if p.failure == nil && r.failure.Code != "" {
		p.failure = &r.failure
	}
	switch p.undone--; {
	case p.undone > 0:
		progress := wire.EventProgress{Done: uint64(p.routes - p.undone), Total: uint64(p.routes)}
		c.config.Events.Submit(&p.operation, wire.KindRequestProgress, c.now, &events.Detail{Progress: progress})
	case p.failure == nil:
		c.config.Events.Submit(&p.operation, wire.KindRequestCompleted, c.now, nil)
	default:
		c.config.Events.Submit(&p.operation, terminalFor(p.failure.Code, r.leg.send.noWait), c.now, events.Because(*p.failure))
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

// allocationFailed reports that the arena had no room for a send, or could not grow.
func (c *Core) allocationFailed(s *send, why wire.Error) {
	kind := wire.KindResourceAllocationFailed
	if why.Code == wire.Full {
		kind = wire.KindResourceOutOfMemory
	}
	var root *events.Operation
	if len(s.passes) > 0 {
		root = &s.passes[0].operation
	}
	c.config.Events.NoteUnder(root, kind, events.Because(why, "client", s.session.name))
}

// notePressure follows whether sends wait for an arena that cannot grow.
func (c *Core) notePressure() {
	stats := c.arena.Stats()
	pressed := c.reserving > 0 && (c.pressed || stats.Capacity >= stats.Limit)
	if pressed == c.pressed {
		return
	}
	kind, level := wire.KindResourceMemoryPressureCleared, "normal"
	if c.pressed = pressed; pressed {
		kind, level = wire.KindResourceMemoryPressureCrossed, "high"
	}
	use := fmt.Sprintf("%s of the arena's %s are in use", units.Size(stats.Used), units.Size(stats.Limit))
	c.config.Events.Note(kind, events.Say(use))
	c.config.Events.Note(wire.KindNodeResourcePressureChanged, events.Say(use, "pressure", level))
}

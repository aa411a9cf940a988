package core

import "github.com/tensorferry/tensorferry/internal/wire"

// AtRest reports whether every goroutine that reserves has ended or is in the arena's line, and has flushed.
func (c *Core) AtRest(unflushed func(wire.Outbox) bool) (atRest bool) {
	c.Do(func() {
		wanted := 0
		for s := range c.sessions {
			if unflushed(s.out) {
				return
			}
			for _, send := range s.sends {
				if send.state == reserving && !send.failed() {
					wanted++
				}
			}
		}
		for _, p := range c.Peers.byLink {
			if unflushed(p.out) {
				return
			}
		}
		atRest = c.Memory.Waiting == wanted && c.Memory.arena.Stats().Waiters == wanted
	})
	return atRest
}

// HandleLocked is Core.Handle for one frame, within Core.Do.
func (s *Session) HandleLocked(f wire.Frame) error {
	defer s.c.MovePasses()
	return s.handle(f)
}

// Requests lists those that the session's deliveries answered.
func (s *Session) Requests() (ids []uint64) {
	s.c.Do(func() {
		for _, d := range s.deliveries {
			ids = append(ids, d.request)
		}
	})
	return ids
}

package core

import (
	"maps"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxNotes = 16

// Session is a client's connection, from its greeting to its EOF.
type Session struct {
	Endpoint
	embedded bool // it shares this process's mappings
	sends    map[uint64]*send
	lanes    map[Lane]*fifo.List[*leg] // what it has yet to ship
	blocked  int                       // sends that wait for their turn, a gate or space
	backlog  load                      // of those
	notes    []string                  // its slow paths
	leases   leases
}

// Open begins a session. An embedded one is the program that the worker runs
// in: it writes through the worker's own mappings, and only sends.
func (c *Core) Open(name string, out wire.Outbox, embedded bool) *Session {
	s := &Session{embedded: embedded, sends: make(map[uint64]*send), lanes: make(map[Lane]*fifo.List[*leg])}
	s.leases.session = s
	c.Do(func() {
		s.Endpoint = newEndpoint(c, name, out)
		s.Session = s
		s.Brief = embedded
		c.sessions[s] = struct{}{}
	})
	return s
}

// Handle takes frames from a client, and may keep them. An error means that the
// client broke the protocol: the caller must Dismiss it.
func (c *Core) Handle(s *Session, frames ...wire.Frame) (err error) {
	c.Do(func() {
		for i := 0; i < len(frames) && err == nil; i++ {
			err = s.handle(frames[i])
			c.MovePasses()
		}
	})
	return err
}

func (s *Session) handle(frame wire.Frame) error {
	switch f := frame.(type) {
	case *wire.Send:
		return s.handleSend(f)
	case *wire.Reserve:
		return s.handleReserve(f)
	case *wire.Commit:
		return s.sends[f.ID].commit()
	case *wire.Abort:
		s.sends[f.ID].abort()
	case *wire.Soon:
		s.sends[f.ID].wakeConsumers()
	case *wire.Hurry:
		s.sends[f.ID].hurry()
	case *wire.Return:
		s.leases.takeBack(f.Lease)
		s.leases.recalled = false
	case *wire.Explain:
		s.Tell(&wire.Reply{ID: f.ID, Body: s.sends[f.Send].whyWaiting()})
	case *wire.Recv:
		s.c.Channels.recv(s, f)
	case *wire.End:
		return s.handleEnd(f)
	case *wire.Release:
		s.deliveries[f.Delivery].release(f.Positions)
	case *wire.Adopt:
		s.Reply(f.ID, s.adopt(f))
	case *wire.Leave:
		s.leave(wire.Requeue)
	case *wire.Note:
		s.note(f.Text)
	case *wire.Cancel:
		return s.handleCancel(f)
	default:
		return s.handleRequest(frame)
	}
	return nil
}

func (s *Session) handleEnd(f *wire.End) error {
	if f.Verdict < wire.Finish || f.Verdict > wire.Abandon {
		return wire.Errorf(wire.Invalid, "unknown verdict %d", f.Verdict)
	}
	if d := s.deliveries[f.Delivery]; d != nil {
		if f.Release {
			s.c.Holds.Release(d.Hold)
		}
		d.end(f.Verdict, f.Reason)
	}
	return nil
}

func (s *Session) handleCancel(f *wire.Cancel) error {
	if f.Undo {
		s.undo(f.ID)
	}
	_, err := s.offer(f)
	if send := s.sends[f.ID]; send != nil {
		send.cancel(f.UnlessAccepted)
	} else {
		s.waits[f.ID].cancel()
	}
	return err
}

// undo takes back the passes that answered a request which the client has
// abandoned, before the client's next request can overtake them.
func (s *Session) undo(request uint64) {
	var ids []uint64
	for id, d := range s.deliveries {
		if d.request == request && request != 0 {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	for _, id := range ids {
		d := s.deliveries[id]
		s.c.Holds.Release(d.Hold)
		d.end(wire.Requeue, "")
	}
}

func (s *Session) note(text string) {
	if len(s.notes) < maxNotes {
		s.notes = append(s.notes, Clip(text))
		s.c.Events.Note(wire.KindDiagnosticFallbackApplied, events.Say(text, "client", s.Name))
	}
}

// Dismiss says goodbye to a client that may still be reading and writing the
// arena. Its holds and reservations stay until EOF.
func (c *Core) Dismiss(s *Session, why error) {
	c.Do(func() {
		c.Events.Note(wire.KindDiagnosticInvariantViolation, events.Because(why, "client", s.Name))
		s.Tell(&wire.Bye{Error: wire.AsError(why)})
		s.silent = true
		s.leave(wire.Abandon)
	})
}

// EOF ends a session whose client has closed its socket, and so reads and
// writes no more. All that it had is freed.
func (c *Core) EOF(s *Session) {
	c.Do(func() {
		s.silent = true
		s.leave(wire.Abandon)
		for _, send := range s.sends {
			send.abort()
		}
		s.leases.takeBack(c.lastID)
		s.releaseAll()
		delete(c.sessions, s)
	})
}

// Died reports whether the client has gone, or was dropped. In ClientLeft, that tells a crash from a clean close.
func (s *Session) Died() bool { return s.silent }

// leave ends a session's waits and the sends that are not staged, and returns
// its unfinished passes to their channels.
func (s *Session) leave(verdict wire.Verdict) {
	s.Leaving = true
	for _, f := range s.c.features {
		f.ClientLeft(s)
	}
	for _, w := range s.waits {
		w.cancel()
	}
	for _, send := range s.sends {
		if send.state < staged {
			send.cancel(false)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(s.deliveries)) {
		s.deliveries[id].end(verdict, "")
	}
}

// adopt gives a client of a dead peer its own hold on what it is reading.
func (s *Session) adopt(f *wire.Adopt) error {
	c := s.c
	if f.Generation != c.Generation {
		return wire.Errorf(wire.Stale, "the descriptor is from an earlier life of worker %q", c.Name)
	}
	if !s.Leaving {
		s.leave(wire.Requeue) // no id that this worker picks can now meet the client's
	}
	if s.deliveries[f.Delivery] != nil {
		return wire.Errorf(wire.Invalid, "delivery id %d is in use", f.Delivery)
	}
	if p := c.Peers.byLink[f.Source]; p != nil && p.deliveries[f.Shipment] != nil {
		held := c.Holds.copyExcept(s.holder, p.deliveries[f.Shipment].Hold, f.Released)
		if held.ID != 0 {
			s.addDelivery(f.Delivery, held, held.Pass.Claim())
			return nil
		}
	}
	return wire.Errorf(wire.Stale, "worker %q no longer holds delivery %d", c.Name, f.Shipment)
}

// Fork begins the session of a client's forked child, which holds what is left of that client's deliveries,
// under the same ids. It may only release them, and is sent nothing. No limit refuses it, since the child is
// reading already and could not be told.
func (c *Core) Fork(parent *Session, f *wire.Fork) *Session {
	const prefix = "a forked child of "
	child := c.Open(prefix+strings.TrimPrefix(parent.Name, prefix), nil, false)
	c.Do(func() {
		child.silent, child.Leaving = true, true
		for id, d := range parent.deliveries {
			if id <= f.Last && c.Holds.Store.Live(d.ID) {
				child.addDelivery(id, c.Holds.Copy(child.holder, d.Hold), d.claim)
			}
		}
	})
	return child
}

package core

import (
	"maps"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxNotes = 16

// Session is a client's connection, from its greeting to its EOF.
type Session struct {
	party
	sends   map[uint64]*send
	lanes   map[laneKey]*lane
	blocked int      // sends that wait for their turn, a gate or space
	backlog backlog  // of those
	notes   []string // its slow paths

	runners     map[uint64]*attachment
	submissions map[uint64]*submission
	enlisted    map[uint64]*jobRunner
	jobs        map[uint64]*ownedJob

	leases     []lease
	recalled   bool // a Recall is unanswered
	leaseUsed  bool // since leaseTimer last fired
	leaseTimer *time.Timer
}

// Open begins a session. An embedded one is the program that the worker runs
// in: it writes through the worker's own mappings, and only sends.
func (c *Core) Open(name string, out Outbox, embedded bool) *Session {
	c.lock()
	defer c.unlock()
	s := &Session{
		sends: make(map[uint64]*send), lanes: make(map[laneKey]*lane),
		runners: make(map[uint64]*attachment), submissions: make(map[uint64]*submission),
		enlisted: make(map[uint64]*jobRunner), jobs: make(map[uint64]*ownedJob),
	}
	c.join(&s.party, name, out)
	s.embedded = embedded
	c.sessions[s] = struct{}{}
	return s
}

// Handle takes frames from a client, and may keep them. An error means that the
// client broke the protocol: the caller must Dismiss it.
func (c *Core) Handle(s *Session, frames ...wire.Frame) error {
	c.lock()
	defer c.unlock()
	for _, f := range frames {
		if err := c.handle(s, f); err != nil {
			return err
		}
		c.catchUp()
	}
	return nil
}

func (c *Core) handle(s *Session, f wire.Frame) error {
	switch f := f.(type) {
	case *wire.Send:
		return c.handleSend(s, f)
	case *wire.Reserve:
		return c.handleReserve(s, f)
	case *wire.Commit:
		return c.commit(s.sends[f.ID])
	case *wire.Abort:
		c.abort(s.sends[f.ID])
	case *wire.Explain:
		c.answerExplain(s, f)
	case *wire.Return:
		c.takeBackLeases(s, f.Lease)
		s.recalled = false
	case *wire.Recv:
		c.recv(s, f)
	case *wire.End:
		return c.end(s, f)
	case *wire.Adopt:
		c.tell(&s.party, &wire.Reply{ID: f.ID, Error: wire.AsError(c.adopt(s, f))})
	case *wire.Leave:
		c.quiesce(s, wire.Requeue)
	case *wire.Note:
		if len(s.notes) < maxNotes {
			s.notes = append(s.notes, clip(f.Text))
			c.config.Events.Note(wire.KindDiagnosticFallbackApplied, events.Say(f.Text, "client", s.name))
		}
	case *wire.Cancel:
		if f.Undo {
			c.undo(s, f.ID)
		}
		if o := s.jobs[f.ID]; o != nil && !f.UnlessAccepted {
			c.disown(o)
		} else if r := s.enlisted[f.ID]; r != nil {
			c.resign(r, f.Undo)
		}
		if send := s.sends[f.ID]; send != nil {
			c.cancel(send, f.UnlessAccepted)
			break
		} else if a := s.runners[f.ID]; a != nil {
			c.detach(a, "has stopped serving")
			break
		}
		return c.handleShared(&s.party, f)
	default:
		if !c.handleGraph(s, f) && !c.handleJob(s, f) {
			return c.handleShared(&s.party, f)
		}
	}
	return nil
}

// Dismiss says goodbye to a client that may still be reading and writing the
// arena. Its holds and reservations stay until EOF.
func (c *Core) Dismiss(s *Session, why error) {
	c.lock()
	defer c.unlock()
	c.config.Events.Note(wire.KindDiagnosticInvariantViolation, events.Because(why, "client", s.name))
	c.tell(&s.party, &wire.Bye{Error: wire.AsError(why)})
	s.silent = true
	c.quiesce(s, wire.Abandon)
}

// EOF ends a session whose client has closed its socket, and so reads and
// writes no more. All that it had is freed.
func (c *Core) EOF(s *Session) {
	c.lock()
	defer c.unlock()
	s.silent = true
	c.quiesce(s, wire.Abandon)
	for _, send := range s.sends {
		c.abort(send)
	}
	c.takeBackLeases(s, c.lastID)
	c.releaseAll(&s.party)
	delete(c.sessions, s)
}

// quiesce ends a session's waits and the sends that are not staged, and returns
// its unfinished passes to their channels.
func (c *Core) quiesce(s *Session, verdict wire.Verdict) {
	s.leaving = true
	c.leaveGraphs(s)
	c.leaveJobs(s)
	for _, r := range s.requests {
		c.cancelRequest(r)
	}
	for _, send := range s.sends {
		if send.state < staged {
			c.cancel(send, false)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(s.deliveries)) {
		c.endDelivery(s.deliveries[id], verdict, "")
	}
}

// undo takes back the passes that answered a request which its client has
// abandoned, before the client's next request can overtake them.
func (c *Core) undo(s *Session, request uint64) {
	var ids []uint64
	for id, d := range s.deliveries {
		if d.request == request && request != 0 {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	for _, id := range ids {
		d := s.deliveries[id]
		c.release(d.grip, nil)
		c.endDelivery(d, wire.Requeue, "")
	}
}

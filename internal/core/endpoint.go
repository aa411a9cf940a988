package core

import (
	"fmt"
	"os"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Endpoint is what clients and peers have in common: they are sent frames, hold
// deliveries and wait for answers.
type Endpoint struct {
	Name    string
	Session *Session // one of these two is nil
	Peer    *Peer
	Leaving bool // it may only finish what it has begun
	Brief   bool // it takes one place for tensors that lie together

	c         *Core
	out       wire.Outbox
	unflushed bool
	silent    bool // it is gone or dropped, and is sent nothing more

	holder     bookkeeping.Holder
	deliveries map[uint64]*delivery
	waits      map[uint64]*Wait
	claimed    int64                 // the overhead of those two
	segments   map[segmentKey]access // those it has been sent
	sources    map[*Peer]bool        // likewise
	layouts    wire.LayoutCache
}

func newEndpoint(c *Core, name string, out wire.Outbox) Endpoint {
	return Endpoint{
		Name:       name,
		c:          c,
		out:        out,
		holder:     c.Holds.Store.NewHolder(name),
		deliveries: make(map[uint64]*delivery),
		waits:      make(map[uint64]*Wait),
		segments:   make(map[segmentKey]access),
		sources:    make(map[*Peer]bool),
	}
}

// Tell queues a frame, which is sent when the lock is let go.
func (e *Endpoint) Tell(f wire.Frame) { e.tellWithFile(f, nil) }

func (e *Endpoint) tellWithFile(f wire.Frame, file *os.File) {
	if e.silent {
		return
	}
	e.out.Queue(f, file)
	if !e.unflushed {
		e.unflushed = true
		e.c.unflushed = append(e.c.unflushed, e)
	}
}

// Reply answers a request with an error, or with nil.
func (e *Endpoint) Reply(id uint64, err error) {
	e.Tell(&wire.Reply{ID: id, Error: wire.AsError(err)})
}

// CheckOpen refuses new work of a client that is leaving.
func (e *Endpoint) CheckOpen() error {
	if e.Leaving {
		return wire.Errorf(wire.Closed, "%s is closing", e.Name)
	}
	return nil
}

// Clip cuts a user's text to the length of a reason.
func Clip(text string) string { return wire.Clip(text, wire.MaxReason) }

// handleRequest handles the frames that clients and peers may both send, and
// returns an error for any other that no feature wants.
func (e *Endpoint) handleRequest(frame wire.Frame) error {
	switch f := frame.(type) {
	case *wire.Fetch:
		if name, here := e.Locate(f, &f.ID, f.Address); here {
			e.c.Keys.fetch(e, f, name)
		}
	case *wire.Drop:
		if name, here := e.Locate(f, &f.ID, f.Address); here {
			return e.c.Keys.drop(e, f, name)
		}
	case *wire.Exists:
		if name, here := e.Locate(f, &f.ID, f.Address); here {
			e.c.Keys.exists(e, f, name)
		}
	case *wire.Purge:
		if name, here := e.Locate(f, &f.ID, f.Address); here {
			e.Tell(&wire.Reply{ID: f.ID, Count: e.c.Channels.purge(name)})
		}
	case *wire.Unknown:
		e.c.Log.Debug("skipping a frame of an unknown kind", "from", e.Name, "kind", f.Kind)
		summary := fmt.Sprint("skipped a frame of kind ", f.Kind)
		e.c.Events.Note(wire.KindEventsUnknownNativeEvent, events.Say(summary, "from", e.Name))
	default:
		if e.Session != nil { // a peer's frames have been offered already
			if handled, err := e.offer(f); handled {
				return err
			}
		}
		return wire.Errorf(wire.Invalid, "%s may not send a %s frame", e.Name, wire.Name(f))
	}
	return nil
}

package core

import (
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// runningLane takes the passes of requests that are running. It has no gate, and
// stays open in a drain, since those requests cannot end without it.
const runningLane = "(graph)"

// submission is a client's request. Its pass is done when it is.
type submission struct {
	*deployment
	session  *Session
	id       uint64
	ticket   *runtime.Ticket
	route    *route
	deadline *time.Timer
	inputs   []bookkeeping.ID
	laden    fifo.Node[*submission]
	refusal  wire.Error // of an output, after which it gets no other
}

// handleGraph handles a client's frames about graphs, and reports whether f was one.
func (c *Core) handleGraph(s *Session, f wire.Frame) bool {
	switch f := f.(type) {
	case *wire.Undeploy:
		l, err := c.lineageOf(f.Graph)
		if err == nil {
			c.undeploy(f.Graph, l.newest().instance)
		}
		c.tell(&s.party, &wire.Reply{ID: f.ID, Error: wire.AsError(err)})
	case *wire.Attach:
		body, err := c.attach(s, f)
		c.tell(&s.party, &wire.Reply{ID: f.ID, Body: body, Error: wire.AsError(err)})
	case *wire.Complete, *wire.Stage, *wire.Steer:
		c.goOn(s, f, nil, nil)
	default:
		return false
	}
	return true
}

// leaveGraphs ends a session's runners and requests.
func (c *Core) leaveGraphs(s *Session) {
	for _, a := range s.runners {
		c.detach(a, "went away")
	}
	for _, sub := range s.submissions {
		sub.cancel(wire.Errorf(wire.Closed, "%s went away", s.name))
	}
}

// shipToGraph hands a staged pass to the frame that it encloses.
func (c *Core) shipToGraph(r *route) {
	s, ids := r.leg.send, c.store.IDs(r.pass.safety.hold)
	if f, ok := s.enclosed.(*wire.Submit); !ok {
		c.goOn(s.session, s.enclosed, r.pass.layout, ids)
		c.settle(r, wire.Error{})
	} else if err := c.submit(r, f, ids); err != nil {
		c.settle(r, wire.AsError(err))
	}
}

func namesOf(layout *wire.Layout) (names []string) {
	for i := 0; layout != nil && i < len(layout.Tensors); i++ {
		names = append(names, layout.Tensors[i].Name)
	}
	return names
}

// goOn takes a frame that a running request waits for. One for a runner or a request that has gone is dropped.
func (c *Core) goOn(s *Session, frame wire.Frame, layout *wire.Layout, ids []bookkeeping.ID) {
	switch f := frame.(type) {
	case *wire.Complete:
		for _, b := range s.runners[f.ID].bound() { // only one knows the step
			b.enter().Complete(b.runner, f, ids)
		}
	case *wire.Stage:
		for _, b := range s.runners[f.ID].bound() {
			b.enter().Staged(b.runner, f, ids)
		}
	case *wire.Steer:
		if sub := s.submissions[f.ID]; sub != nil {
			sub.enter().Steer(sub.ticket, f, namesOf(layout), ids)
		}
	}
}

func (c *Core) submit(r *route, f *wire.Submit, ids []bookkeeping.ID) error {
	s := r.leg.send.session
	d, err := c.deployed(f.Graph)
	if err != nil {
		return err
	} else if s.leaving || s.submissions[f.ID] != nil {
		return wire.Errorf(wire.Closed, "%s is closing, or uses id %d already", s.name, f.ID)
	}
	ticket, err := d.enter().Submit(f, namesOf(r.pass.layout), ids)
	if err != nil {
		return err
	}
	sub := &submission{deployment: d, session: s, id: f.ID, ticket: ticket, route: r, inputs: slices.Clone(ids)}
	d.laden.Push(&sub.laden, sub)
	ticket.Owner, s.submissions[f.ID], r.submission = sub, sub, sub
	if ttl := wire.Duration(r.pass.ttl); ttl > 0 {
		sub.deadline = c.after(ttl, func() {
			if r.submission != nil {
				sub.cancel(wire.Errorf(wire.Expired, "request %s reached its deadline%s", ticket.Name, sub.waiting()))
			}
		})
	}
	c.tell(&s.party, &wire.Submitted{ID: f.ID, Request: ticket.Name})
	c.accept(r)
	return nil
}

func (sub *submission) cancel(why wire.Error) { sub.enter().Cancel(sub.ticket, why) }

// admitOutput reports whether the client may hold an output's tensors. If not, the request fails.
func (sub *submission) admitOutput(tensors int) bool {
	if sub.refusal.Code != "" {
		return false
	}
	sub.refusal = wire.AsError(sub.c.admitClaim(&sub.session.party, int64(tensors)*parcelClaim))
	if sub.refusal.Code == "" {
		return true
	}
	sub.c.after(0, func() { // the runtime, which is calling, cannot be called
		if sub.route.submission != nil {
			sub.cancel(sub.refusal)
		}
	})
	return false
}

func (sub *submission) waiting() string {
	return clip(strings.Join(append([]string{""}, sub.enter().Explain(sub.ticket)...), "; "))
}

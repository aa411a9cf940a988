package graph

import (
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// request is a client's. Its pass is done when it is.
type request struct {
	d        *deployment
	session  *core.Session
	id       uint64
	ticket   *runtime.Ticket
	route    *core.Route
	deadline *time.Timer
	inputs   []bookkeeping.ID
	gated    fifo.Node[*request]
	refusal  wire.Error // of an output, after which it gets no other
}

func (f *Feature) handleClient(s *core.Session, frame wire.Frame) bool {
	switch frame := frame.(type) {
	case *wire.Undeploy:
		h, err := f.historyOf(frame.Graph)
		if err == nil {
			f.undeploy(frame.Graph, h.newest().instance)
		}
		s.Reply(frame.ID, err)
	case *wire.Attach:
		body, err := f.attach(s, frame)
		s.Tell(&wire.Reply{ID: frame.ID, Body: body, Error: wire.AsError(err)})
	case *wire.Complete, *wire.Stage, *wire.Steer:
		f.resume(s, frame, nil, nil)
	case *wire.Cancel:
		if r := f.runners[s][frame.ID]; r != nil {
			r.detach("has stopped serving")
		}
		return false
	default:
		return false
	}
	return true
}

func (f *Feature) ClientLeft(s *core.Session) {
	for _, r := range f.runners[s] {
		r.detach("went away")
	}
	for _, r := range f.requests[s] {
		r.cancel(wire.Errorf(wire.Closed, "%s went away", s.Name))
	}
	delete(f.runners, s)
	delete(f.requests, s)
}

func (f *Feature) laneOf(graph string) core.Lane {
	return core.Lane{Address: wire.Address{Worker: f.c.Name, Name: graph}, Kind: "graph"}
}

func (f *Feature) Route(pass core.Outgoing) (core.Target, error) {
	switch frame := pass.Enclosed.(type) {
	case *wire.Submit:
		if _, err := f.serving(frame.Graph); err != nil {
			return core.Target{}, err
		}
		submit := func(r *core.Route) {
			if err := f.submit(r, frame); err != nil {
				r.Settle(wire.AsError(err))
			}
		}
		// The share keeps the inputs of a graph's requests from taking the room that their outputs need.
		target := core.Target{Lane: f.laneOf(frame.Graph), Share: "graph " + frame.Graph, Destination: submit}
		return target, pass.From.Admit(ownParcel.Claim())
	case *wire.Complete, *wire.Stage, *wire.Steer:
		resume := func(r *core.Route) {
			f.resume(r.From(), frame, r.Tensors().Pass.Layout, f.c.Holds.IDs(r.Tensors()))
			r.Settle(wire.Error{})
		}
		return core.Target{Lane: f.laneOf("(graph)"), Exempt: true, Destination: resume}, nil
	}
	return core.Target{}, nil
}

func namesOf(layout *wire.Layout) (names []string) {
	for i := 0; layout != nil && i < len(layout.Tensors); i++ {
		names = append(names, layout.Tensors[i].Name)
	}
	return names
}

// resume takes a frame that a running request waits for. One for a runner or a request that has gone is dropped.
func (f *Feature) resume(s *core.Session, frame wire.Frame, layout *wire.Layout, ids []bookkeeping.ID) {
	switch frame := frame.(type) {
	case *wire.Complete:
		f.runners[s][frame.ID].endSpans(frame)
		for _, b := range f.runners[s][frame.ID].bound() { // only one knows the step
			b.d.enter().Complete(b.inRuntime, frame, ids)
		}
	case *wire.Stage:
		for _, b := range f.runners[s][frame.ID].bound() {
			b.d.enter().Staged(b.inRuntime, frame, ids)
		}
	case *wire.Steer:
		if r := f.requests[s][frame.ID]; r != nil {
			r.d.enter().Steer(r.ticket, frame, namesOf(layout), ids)
		}
	}
}

func (f *Feature) submit(route *core.Route, frame *wire.Submit) error {
	s, ids := route.From(), f.c.Holds.IDs(route.Tensors())
	d, err := f.serving(frame.Graph)
	if err != nil {
		return err
	}
	if s.Leaving || f.requests[s][frame.ID] != nil {
		return wire.Errorf(wire.Closed, "%s is closing, or uses id %d already", s.Name, frame.ID)
	}
	ticket, err := d.enter().Submit(frame, namesOf(route.Tensors().Pass.Layout), ids)
	if err != nil {
		return err
	}
	r := &request{d: d, session: s, id: frame.ID, ticket: ticket, route: route, inputs: slices.Clone(ids)}
	d.gated.Push(&r.gated, r)
	ticket.Owner = r
	ticket.Traceparent = route.Tensors().Pass.Traceparent
	route.Annotate("tensorferry.request", ticket.Name)
	f.requests.Add(s, r.id, r)
	route.OnCancel = func(wire.Error) { r.giveUp(wire.Cancelled, "was cancelled") }
	if ttl := route.TTL(); ttl > 0 {
		r.deadline = f.c.After(ttl, func() { r.giveUp(wire.Expired, "reached its deadline") })
	}
	s.Tell(&wire.Submitted{ID: r.id, Request: ticket.Name})
	route.Accept()
	return nil
}

func (r *request) cancel(why wire.Error) {
	if !r.route.Settled() {
		r.d.enter().Cancel(r.ticket, why)
	}
}

// giveUp cancels a request with an error that says what it was waiting for.
func (r *request) giveUp(code wire.Code, what string) {
	if !r.route.Settled() {
		waiting := core.Clip(strings.Join(append([]string{""}, r.d.enter().Explain(r.ticket)...), "; "))
		r.cancel(wire.Errorf(code, "request %s %s%s", r.ticket.Name, what, waiting))
	}
}

// admitOutput reports whether the client may hold an output's tensors. If not, the request fails.
func (r *request) admitOutput(tensors int) bool {
	if r.refusal.Code != "" {
		return false
	}
	r.refusal = wire.AsError(r.session.Admit(int64(tensors) * ownParcel.Claim()))
	if r.refusal.Code != "" {
		r.d.f.c.After(0, func() { r.cancel(r.refusal) }) // the runtime, which is calling, cannot be called
	}
	return r.refusal.Code == ""
}

package graph

import (
	"encoding/json"
	"slices"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// nodesApart separates the numbers by which a runner knows the nodes of different instances.
const nodesApart = 1 << 16

// runner is a client's. It serves every instance that places one of its nodes here.
type runner struct {
	f        *Feature
	history  *history
	session  *core.Session
	id       uint64
	offers   []wire.Offer
	bindings []*binding
	spans    stepSpans
}

// binding is a runner in one instance.
type binding struct {
	d         *deployment
	runner    *runner
	inRuntime *runtime.Runner
	base      uint32      // of its nodes' numbers
	untold    wire.Duties // that the runner has yet to learn
}

func (r *runner) bound() []*binding {
	if r == nil {
		return nil
	}
	return r.bindings
}

func (f *Feature) attach(s *core.Session, frame *wire.Attach) ([]byte, error) {
	h, err := f.historyOf(frame.Graph)
	if err != nil {
		return nil, err
	}
	if s.Leaving || f.runners[s][frame.ID] != nil {
		return nil, wire.Errorf(wire.Invalid, "%s is closing, or uses id %d already", s.Name, frame.ID)
	}
	if err := h.check(frame.Nodes); err != nil {
		return nil, err
	}
	r := &runner{f: f, history: h, session: s, id: frame.ID, offers: frame.Nodes, spans: make(stepSpans)}
	for _, d := range h.instances {
		err = r.bind(d)
	}
	if len(r.bindings) == 0 {
		if h.newest().graph.Vacancies() > 0 { // so it waits, as a spare
			return nil, wire.Errorf(wire.NotFound, "%v", err)
		}
		return nil, err
	}
	duties := make(wire.Duties)
	for _, b := range r.bindings {
		for node, duty := range b.untold {
			duties[b.base+node] = duty
		}
		b.untold = nil
	}
	f.runners.Add(s, r.id, r)
	h.runners = append(slices.Clip(h.runners), r)
	f.noteStages()
	return json.Marshal(duties)
}

// check refuses an offer that an instance with its node refuses, or whose node none has.
func (h *history) check(offers []wire.Offer) error {
	for i, offer := range offers {
		having := except(h.instances, func(d *deployment) bool { return !d.runtime.Has(offer.Node) })
		if len(having) == 0 {
			having = append(having, h.newest())
		}
		for _, d := range having {
			if err := d.runtime.Check(offers[i : i+1]); err != nil {
				return err
			}
		}
	}
	return nil
}

// bind has the runner serve an instance, but for the nodes that are another runner's in any.
func (r *runner) bind(d *deployment) error {
	offers := except(r.offers, func(offer wire.Offer) bool {
		takes := func(other *runner) bool { return other != r && other.serves(offer.Node) }
		return !d.runtime.Has(offer.Node) || slices.ContainsFunc(r.history.runners, takes)
	})
	inRuntime, duties, err := d.enter().Attach(r.session.Name, offers)
	if err != nil {
		return err
	}
	b := &binding{d: d, runner: r, inRuntime: inRuntime, untold: duties}
	for slices.ContainsFunc(r.bindings, func(other *binding) bool { return other.base == b.base }) {
		b.base += nodesApart
	}
	inRuntime.Owner = b
	r.bindings = append(slices.Clip(r.bindings), b)
	return nil
}

func (r *runner) serves(node string) bool {
	return slices.ContainsFunc(r.bindings, func(b *binding) bool { return b.inRuntime.Serves(node) })
}

// introduce returns the runner's number for a node, and the node's duty if that is news to it.
func (b *binding) introduce(node uint32) (number uint32, encoded []byte) {
	if duty, news := b.untold[node]; news {
		delete(b.untold, node)
		encoded, _ = json.Marshal(duty)
	}
	return b.base + node, encoded
}

// unbind takes a closed instance from a runner. The runner is dismissed if it has no
// other, or if requests have ended without its being told.
func (r *runner) unbind(d *deployment, untold bool, why wire.Error) {
	before := len(r.bindings)
	r.bindings = except(r.bindings, func(b *binding) bool { return b.d == d })
	if len(r.bindings) < before && (untold || len(r.bindings) == 0) {
		r.dismiss(why, "was dismissed")
	}
}

func (r *runner) detach(cause string) {
	r.dismiss(wire.Errorf(wire.Cancelled, "the runner %s", cause), cause)
	r.f.noteStages()
}

func (r *runner) dismiss(why wire.Error, cause string) {
	delete(r.f.runners[r.session], r.id)
	r.history.runners = except(r.history.runners, func(other *runner) bool { return other == r })
	r.session.Tell(&wire.Detached{ID: r.id, Error: why})
	r.failSpans(why)
	for _, b := range r.bindings {
		if !b.d.closed {
			b.d.enter().Detach(b.inRuntime, cause)
		}
	}
}

package core

import (
	"encoding/json"
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// nodesApart separates the numbers by which a runner knows the nodes of different instances.
const nodesApart = 1 << 16

// attachment is a client's runner. It serves every instance that places one of its nodes here.
type attachment struct {
	lineage  *lineage
	session  *Session
	id       uint64
	offers   []wire.Offer
	bindings []*binding
}

// binding is a runner in one instance.
type binding struct {
	*deployment
	attachment *attachment
	runner     *runtime.Runner
	base       uint32      // of its nodes' numbers
	untold     wire.Duties // that the runner has yet to learn
}

func (a *attachment) bound() []*binding {
	if a == nil {
		return nil
	}
	return a.bindings
}

func (c *Core) attach(s *Session, f *wire.Attach) ([]byte, error) {
	l, err := c.lineageOf(f.Graph)
	if err != nil {
		return nil, err
	} else if s.leaving || s.runners[f.ID] != nil {
		return nil, wire.Errorf(wire.Invalid, "%s is closing, or uses id %d already", s.name, f.ID)
	} else if err := l.check(f.Nodes); err != nil {
		return nil, err
	}
	a, duties := &attachment{lineage: l, session: s, id: f.ID, offers: f.Nodes}, make(wire.Duties)
	for _, d := range l.instances {
		err = a.bind(d)
	}
	if len(a.bindings) == 0 && l.newest().graph.Vacancies() > 0 { // so it waits, as a spare
		return nil, wire.Errorf(wire.NotFound, "%v", err)
	} else if len(a.bindings) == 0 {
		return nil, err
	}
	for _, b := range a.bindings {
		for node, duty := range b.untold {
			duties[b.base+node] = duty
		}
		b.untold = nil
	}
	s.runners[f.ID], l.runners = a, append(slices.Clip(l.runners), a)
	c.noteStages()
	return json.Marshal(duties)
}

// check refuses an offer that an instance with its node refuses, or whose node none has.
func (l *lineage) check(offers []wire.Offer) error {
	for i, offer := range offers {
		judges := except(l.instances, func(d *deployment) bool { return !d.runtime.Has(offer.Node) })
		if len(judges) == 0 {
			judges = append(judges, l.newest())
		}
		for _, d := range judges {
			if err := d.runtime.Check(offers[i : i+1]); err != nil {
				return err
			}
		}
	}
	return nil
}

// bind has the runner serve an instance, but for the nodes that are another runner's in any.
func (a *attachment) bind(d *deployment) error {
	offers := except(a.offers, func(offer wire.Offer) bool {
		return !d.runtime.Has(offer.Node) ||
			slices.ContainsFunc(a.lineage.runners, func(other *attachment) bool { return other != a && other.serves(offer.Node) })
	})
	runner, duties, err := d.enter().Attach(a.session.name, offers)
	if err != nil {
		return err
	}
	b := &binding{deployment: d, attachment: a, runner: runner, untold: duties}
	for slices.ContainsFunc(a.bindings, func(other *binding) bool { return other.base == b.base }) {
		b.base += nodesApart
	}
	runner.Owner, a.bindings = b, append(slices.Clip(a.bindings), b)
	return nil
}

func (a *attachment) serves(node string) bool {
	return slices.ContainsFunc(a.bindings, func(b *binding) bool { return b.runner.Serves(node) })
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
func (c *Core) unbind(a *attachment, d *deployment, untold bool, why wire.Error) {
	left := except(a.bindings, func(b *binding) bool { return b.deployment == d })
	bound := len(left) < len(a.bindings)
	if a.bindings = left; bound && (untold || len(left) == 0) {
		c.dismissRunner(a, why, "was dismissed")
	}
}

func (c *Core) detach(a *attachment, cause string) {
	c.dismissRunner(a, wire.Errorf(wire.Cancelled, "the runner %s", cause), cause)
	c.noteStages()
}

func (c *Core) dismissRunner(a *attachment, why wire.Error, cause string) {
	delete(a.session.runners, a.id)
	a.lineage.runners = except(a.lineage.runners, func(other *attachment) bool { return other == a })
	c.tell(&a.session.party, &wire.Detached{ID: a.id, Error: why})
	for _, b := range a.bindings {
		if !b.closed {
			b.enter().Detach(b.runner, cause)
		}
	}
}

// except returns a new list, without some elements.
func except[T any](list []T, drop func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(list), drop)
}

package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// lineage is the instances of one graph on this worker. Exactly one takes new
// requests. Once that has been ready, only a later one can take its place, so no
// client goes back to an older text.
//
// Each worker switches by itself, since a client has only one. An instance that
// has been replaced stays until all its workers have switched, and their requests have ended.
type lineage struct {
	shared    runtime.Lineage
	instances []*deployment // oldest first; like Core.graphs, it is never changed
	serving   *deployment
	runners   []*attachment // likewise

	ready, proven bool // the serving one can admit a request; it has been able to
}

func (l *lineage) newest() *deployment { return l.instances[len(l.instances)-1] }

// tend switches to an instance that has become ready, and retires those that will not serve again.
func (l *lineage) tend() {
	if !l.shared.Stirred() || len(l.instances) == 0 {
		return
	}
	if d := l.newest(); d.runtime.Superseded() { // by an instance that this worker is not in
		d.runtime.Retire()
	}
	l.appraise()
	for _, d := range slices.Backward(l.instances) {
		if l.prefers(d) {
			l.switchTo(d)
			break
		}
	}
	for _, d := range l.instances {
		if d != l.serving && d != l.newest() && (l.proven || d.instance > l.serving.instance) {
			d.runtime.Retire()
		}
		d.enter()
	}
}

func (l *lineage) appraise() {
	rt := l.serving.runtime
	l.ready = !rt.Retired() && rt.Ready()
	l.proven = l.proven || l.ready || rt.Admitted()
}

// prefers reports whether an instance should take the serving one's place. One that
// lacks some replicas does only if nothing would be served otherwise.
func (l *lineage) prefers(d *deployment) bool {
	switch later := d.instance > l.serving.instance; {
	case d == l.serving || d.runtime.Retired() || !later && l.proven:
		return false
	case later && l.serving.runtime.Retired():
		return true
	}
	return d.runtime.Ready() && (!l.ready || len(d.runtime.Missing()) == 0)
}

func (l *lineage) switchTo(d *deployment) {
	for _, t := range l.serving.enter().HandOver(d.enter()) {
		sub := t.Owner.(*submission)
		if sub.deployment = d; sub.laden.Listed() {
			sub.laden.Remove()
			d.laden.Push(&sub.laden, sub)
		}
	}
	l.serving, l.proven = d, false
	l.appraise()
	d.c.config.Log.Info("new requests go to another instance of a graph", "graph", d.graph.Name, "instance", d.instance)
}

// status is that of the serving instance, with the others' requests, and with what a later one lacks.
func (l *lineage) status() wire.GraphStatus {
	s := l.serving.enter().Status()
	for _, d := range l.instances {
		if d == l.serving {
			continue
		}
		other := d.enter().Status()
		s.Active, s.Queued, s.Handles, s.ParkedPlans = s.Active+other.Active, s.Queued+other.Queued, s.Handles+other.Handles, s.ParkedPlans+other.ParkedPlans
		if s.Requests = append(s.Requests, other.Requests...); d == l.newest() {
			for _, why := range other.Missing {
				s.Missing = append(s.Missing, "its replacement waits: "+why)
			}
		}
	}
	return s
}

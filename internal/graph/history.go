package graph

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// history is the instances of one graph on this worker. Exactly one takes new
// requests. Once that has been ready, only a later one can take its place, so no
// client goes back to an older text.
//
// Each worker switches by itself, since a client has only one. An instance that
// has been replaced stays until all its workers have switched, and their requests have ended.
type history struct {
	shared    runtime.Lineage
	instances []*deployment // oldest first; like Feature.deployments, it is never changed
	serving   *deployment
	runners   []*runner // likewise

	ready, wasReady bool // the serving one can admit a request; it has been able to
}

func (f *Feature) historyOf(name string) (*history, error) {
	if h := f.histories[name]; h != nil {
		return h, nil
	}
	return nil, wire.Errorf(wire.NotFound, "no graph %.80q is deployed on worker %q", name, f.c.Name)
}

// serving returns the instance that takes a graph's new requests.
func (f *Feature) serving(name string) (*deployment, error) {
	h, err := f.historyOf(name)
	if err != nil {
		return nil, err
	}
	if h.serving.runtime.Retired() {
		return nil, wire.Errorf(wire.NotFound, "graph %q has moved away from worker %q", name, f.c.Name)
	}
	return h.serving, nil
}

func (h *history) newest() *deployment { return h.instances[len(h.instances)-1] }

// update switches to an instance that has become ready, and retires those that will not serve again.
func (h *history) update() {
	if !h.shared.TakeChanged() || len(h.instances) == 0 {
		return
	}
	if d := h.newest(); d.runtime.Superseded() { // by an instance that this worker is not in
		d.runtime.Retire()
	}
	h.checkReady()
	for _, d := range slices.Backward(h.instances) {
		if h.prefers(d) {
			h.switchTo(d)
			break
		}
	}
	for _, d := range h.instances {
		if d != h.serving && d != h.newest() && (h.wasReady || d.instance > h.serving.instance) {
			d.runtime.Retire()
		}
		d.enter()
	}
}

func (h *history) checkReady() {
	rt := h.serving.runtime
	h.ready = !rt.Retired() && rt.Ready()
	h.wasReady = h.wasReady || h.ready || rt.Admitted()
}

// prefers reports whether an instance should take the serving one's place. One that
// lacks some replicas does only if nothing would be served otherwise.
func (h *history) prefers(d *deployment) bool {
	switch later := d.instance > h.serving.instance; {
	case d == h.serving || d.runtime.Retired() || !later && h.wasReady:
		return false
	case later && h.serving.runtime.Retired():
		return true
	}
	missing, _ := d.runtime.Missing()
	return d.runtime.Ready() && (!h.ready || len(missing) == 0)
}

func (h *history) switchTo(d *deployment) {
	for _, t := range h.serving.enter().HandOver(d.enter()) {
		r := t.Owner.(*request)
		r.d = d
		if r.gated.Listed() {
			r.gated.Remove()
			d.gated.Push(&r.gated, r)
		}
	}
	h.serving, h.wasReady = d, false
	h.checkReady()
	d.f.c.Log.Info("new requests go to another instance of a graph", "graph", d.graph.Name, "instance", d.instance)
}

// status is that of the serving instance, with the others' requests, and with what a later one lacks.
func (h *history) status() wire.GraphStatus {
	s := h.serving.enter().Status()
	for _, d := range h.instances {
		if d == h.serving {
			continue
		}
		other := d.enter().Status()
		s.Active += other.Active
		s.Queued += other.Queued
		s.Handles += other.Handles
		s.ParkedPlans += other.ParkedPlans
		s.Requests = append(s.Requests, other.Requests...)
		if d == h.newest() {
			s.Linking = s.Linking || other.Linking
			for _, why := range other.Missing {
				s.Missing = append(s.Missing, "its replacement waits: "+why)
			}
		}
	}
	return s
}

func (h *history) appendNodes(nodes []label.PlacedNode) []label.PlacedNode {
	busy := slices.ContainsFunc(h.instances, func(d *deployment) bool { return d.runtime.Busy() })
	seen := make(map[string]bool)
	for _, d := range slices.Backward(h.instances) {
		d.runtime.Runners(func(node string, labels *label.Selector, running bool, lastEnd string) {
			if !seen[node] {
				seen[node] = true
				nodes = append(nodes, label.PlacedNode{
					Graph: d.graph.Name, Node: node, Running: running, Busy: busy, LastEnd: lastEnd, Labels: labels,
				})
			}
		})
	}
	return nodes
}

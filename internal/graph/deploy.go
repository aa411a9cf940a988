package graph

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxGraphs  = 256
	maxAliases = 4096
	// maxInstances bounds a graph's, since a request that never ends keeps a replaced one.
	maxInstances = 64
)

// Deploy deploys a client's graph without a pool, with the workers that fill its
// vacancies. It does nothing if the same text is the latest already.
func (f *Feature) Deploy(g *spec.Graph, workers []string, replace bool) (err error) {
	f.c.Do(func() { err = f.deployForClient(g, workers, replace) })
	return err
}

func (f *Feature) deployForClient(g *spec.Graph, workers []string, replace bool) error {
	placement := wire.Placement{Workers: workers}
	instance := max(uint64(f.c.Now.UnixNano()), f.removed[g.Name]+1)
	h := f.histories[g.Name]
	switch {
	case h == nil:
	case bytes.Equal(h.newest().graph.Source, g.Source):
		return nil
	case !replace:
		return wire.Errorf(wire.Invalid, "another graph named %q is deployed; replace it, or remove it first", g.Name)
	default:
		placement.Takers = f.runningWorkers(h)
		instance = max(instance, slices.Max(h.newest().numbers)+1)
	}
	if err := g.Place(placement); err != nil {
		return err
	}
	return f.deploy(g, instance, h != nil)
}

// runningWorkers lists those of a graph. A replacement keeps them all, for their clients' sake.
func (f *Feature) runningWorkers(h *history) (names []string) {
	for _, d := range h.instances {
		for _, w := range d.graph.Workers {
			if (w.Name == f.c.Name || f.c.Peers.Find(w.Name).Up()) && !slices.Contains(names, w.Name) {
				names = append(names, w.Name)
			}
		}
	}
	return names[:min(len(names), wire.MaxGraphWorkers)]
}

// Install deploys an instance that a pool has recorded.
func (f *Feature) Install(frame *wire.Deploy) error {
	g, err := compile(frame)
	if err != nil {
		return err
	}
	f.c.Do(func() {
		if !f.spent[frame.Instance] && f.instances[frame.Instance] == nil && frame.Instance > f.removed[g.Name] {
			err = f.deploy(g, frame.Instance, frame.Replace)
		}
	})
	return err
}

// deployForPeer takes what came of compiling a peer's graph.
func (f *Feature) deployForPeer(p *core.Peer, frame *wire.Deploy, g *spec.Graph, err error) {
	switch {
	case err != nil:
	case frame.Instance <= f.removed[g.Name]:
		p.Tell(&wire.Undeploy{Graph: g.Name, Instance: f.removed[g.Name]})
	case f.spent[frame.Instance]:
		p.Tell(leftFrame(frame.Instance))
	case !f.alias(g, frame):
		err = f.deploy(g, frame.Instance, frame.Replace)
	}
	if err != nil {
		f.c.Log.Warn("cannot take a graph from a peer", "peer", p.Worker, "cause", err)
	}
}

// alias reports whether a peer's instance is the latest one here under another number, and records that.
func (f *Feature) alias(g *spec.Graph, frame *wire.Deploy) bool {
	h := f.histories[g.Name]
	if h == nil {
		return false
	}
	d := h.newest()
	same := bytes.Equal(d.graph.Source, g.Source) && slices.Equal(d.graph.Placement.Workers, g.Placement.Workers) &&
		slices.Equal(d.graph.Placement.Layers, g.Placement.Layers) &&
		slices.EqualFunc(d.graph.Workers, g.Workers, func(a, b spec.Worker) bool { return a.Name == b.Name })
	oneReplaces := frame.Instance > d.instance && frame.Replace || frame.Instance < d.instance && d.replaces
	if !same || oneReplaces || len(d.numbers) > maxAliases {
		return false
	}
	d.numbers = append(d.numbers, frame.Instance)
	f.instances[frame.Instance] = d
	return true
}

// deploy adds an instance. One that is no replacement ends those before it, and keeps them out.
func (f *Feature) deploy(g *spec.Graph, instance uint64, replaces bool) error {
	self, ours := g.Worker(f.c.Name)
	isLater := func(d *deployment) bool { return d.instance > instance }
	switch h := f.histories[g.Name]; {
	case !ours:
		return wire.Errorf(wire.Invalid, "graph %q does not name worker %q", g.Name, f.c.Name)
	case f.c.Refusal.Code != "":
		return f.c.Refusal
	case h == nil && len(f.histories) >= maxGraphs:
		return wire.Errorf(wire.TooLarge, "worker %q has %d graphs, which is the limit", f.c.Name, maxGraphs)
	case h == nil:
	case slices.ContainsFunc(h.instances, func(d *deployment) bool { return isLater(d) && !d.replaces }):
		return nil
	case !replaces:
		closeAll(except(h.instances, isLater), wire.Errorf(wire.Closed, "graph %q was deployed anew", g.Name))
	case len(h.instances) >= maxInstances:
		return wire.Errorf(wire.TooLarge,
			"%d instances of graph %q are in use on worker %q, which is the limit", maxInstances, g.Name, f.c.Name)
	}
	d := &deployment{f: f, graph: g, instance: instance, numbers: []uint64{instance}, replaces: replaces}
	d.runtime = runtime.New(g, self, f.c.Generation, f.tensors, d)
	d.history = cmp.Or(f.histories[g.Name], &history{serving: d})
	d.history.shared.Add(d.enter())
	d.history.instances = withInstance(d.history.instances, d)
	f.deployments = withInstance(f.deployments, d)
	f.histories[g.Name] = d.history
	f.instances[instance] = d
	for _, r := range d.history.runners {
		_ = r.bind(d) // none of its nodes may be here any more
	}
	for p := range f.c.Peers.Linked() {
		d.link(p)
	}
	f.dialWorkers()
	f.noteStages()
	return nil
}

func withInstance(list []*deployment, d *deployment) []*deployment {
	byInstance := func(a, b *deployment) int { return cmp.Compare(a.instance, b.instance) }
	return slices.SortedFunc(slices.Values(append(slices.Clip(list), d)), byInstance)
}

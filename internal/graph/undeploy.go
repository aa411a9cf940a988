package graph

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxRemembered bounds the names whose removal is remembered, and the spent instances.
const maxRemembered = 4096

// closeUpTo closes a graph's instances up to the given one, and returns them.
func (f *Feature) closeUpTo(name string, instance uint64) []*deployment {
	closed := except(f.deployments, func(d *deployment) bool {
		return d.graph.Name != name || d.instance > instance && f.instances[instance] != d
	})
	closeAll(closed, wire.Errorf(wire.Closed, "graph %q was removed", name))
	return closed
}

// undeploy removes a graph's instances up to the given one, here and on their other workers.
func (f *Feature) undeploy(name string, instance uint64) {
	closed := f.closeUpTo(name, instance)
	if len(closed) == 0 {
		return
	}
	for _, d := range closed {
		instance = max(instance, slices.Max(d.numbers))
	}
	if len(f.removed) >= maxRemembered {
		clear(f.removed)
	}
	f.removed[name] = instance
	for _, d := range closed {
		d.tellWorkers(&wire.Undeploy{Graph: name, Instance: instance})
	}
	f.noteStages()
}

// leftFrame tells a peer that this worker has left an instance. Unlike an Undeploy,
// it spares the requests that can do without this worker.
func leftFrame(instance uint64) wire.Frame {
	return &wire.Mail{Instance: instance, Letter: wire.Letter{Kind: wire.LetterLeft}}
}

// Uninstall leaves a graph's instances up to the given one, which a pool has deleted or
// moved away. The other workers may still have a use for them.
func (f *Feature) Uninstall(name string, instance uint64) {
	f.c.Do(func() {
		for _, d := range f.closeUpTo(name, instance) {
			f.noteSpent(d.instance)
			d.tellWorkers(leftFrame(d.instance))
		}
		f.noteSpent(instance)
		f.noteStages()
	})
}

// closeSpent closes an instance that has been replaced, and has no request left.
func (d *deployment) closeSpent() {
	for _, instance := range d.numbers {
		d.f.noteSpent(instance)
	}
	d.close(wire.Errorf(wire.Closed, "graph %q was replaced", d.graph.Name))
	d.f.noteStages()
}

func (f *Feature) noteSpent(instance uint64) {
	if len(f.spent) >= maxRemembered {
		clear(f.spent)
	}
	f.spent[instance] = true
}

func (d *deployment) tellWorkers(frame wire.Frame) {
	for _, w := range d.graph.Workers {
		if p := d.f.c.Peers.Find(w.Name); p.Up() {
			p.Tell(frame)
		}
	}
}

// closeAll marks them all first, so that their requests fail for the given reason, and not for the loss of a runner.
func closeAll(deployments []*deployment, why wire.Error) {
	for _, d := range deployments {
		d.closed = true
	}
	for _, d := range deployments {
		d.close(why)
	}
}

func (d *deployment) close(why wire.Error) {
	f, h := d.f, d.history
	isIt := func(other *deployment) bool { return other == d }
	f.deployments = except(f.deployments, isIt)
	h.instances = except(h.instances, isIt)
	for _, instance := range d.numbers {
		delete(f.instances, instance)
	}
	abrupt := d.closed || !d.runtime.Spent()
	d.closed = true
	d.runtime.Close(why)
	for _, r := range h.runners {
		r.unbind(d, abrupt, why)
	}
	if len(h.instances) == 0 {
		delete(f.histories, d.graph.Name)
		return
	}
	if h.serving == d {
		i := slices.IndexFunc(h.instances, func(other *deployment) bool { return !other.runtime.Retired() })
		h.serving = h.instances[max(i, 0)]
		h.ready, h.wasReady = false, false
	}
	h.newest().enter()
}

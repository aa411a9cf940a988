package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// partition is where one partition of a request stands, at its conductor.
type partition struct {
	steered bool
	walk    *spec.Walk // the latest
	pass    uint32
	started int // walks of the file's order

	running []spec.WorkerID // that have yet to report
	again   bool            // a stream has more for the walk
	asked   bool
	over    bool

	owners map[string][]spec.WorkerID // of the signals that it has persisted
	drop   []string                   // those to let go of once the walk needs them no more
}

func (rt *Runtime) partitionNamed(name string) (*spec.Partition, error) {
	for _, p := range rt.graph.Partitions {
		if p.Name == name {
			return p, nil
		}
	}
	return nil, wire.Errorf(wire.Invalid, "graph %q has no partition %.80q", rt.graph.Name, name)
}

// goOn starts a partition's next walk, or asks the client for it, or ends the partition.
func (rt *Runtime) goOn(t *Ticket, p *spec.Partition) {
	switch ps := &t.partitions[p.Index]; {
	case t.removing != nil:
	case ps.again:
		rt.startWalk(t, ps.walk, nil)
	case ps.steered:
		after := ""
		ps.asked = true
		if ps.walk != nil {
			after = ps.walk.Name
		}
		rt.host.Turn(t, p.Name, after)
	case ps.started < len(p.Order):
		ps.started++
		rt.startWalk(t, p.Order[ps.started-1], nil)
	default:
		rt.endPartition(t, p)
	}
}

// Steer takes a client's choice of a walk, and the named live ids as its new inputs.
func (rt *Runtime) Steer(t *Ticket, f *wire.Steer, names []string, ids []bookkeeping.ID) {
	if t.removing != nil || t.routing == nil {
		return
	}
	p, err := rt.partitionNamed(f.Partition)
	if err != nil || !t.partitions[p.Index].asked {
		rt.Cancel(t, wire.Errorf(wire.Invalid, "it is not the client's turn in partition %.80q", f.Partition))
		return
	}
	ps, r := &t.partitions[p.Index], rt.requests[t.handle]
	ps.asked = false
	if f.Walk == "" {
		rt.endPartition(t, p)
		return
	}
	i := slices.IndexFunc(p.Order, func(w *spec.Walk) bool { return w.Name == f.Walk })
	if i < 0 {
		rt.Cancel(t, wire.Errorf(wire.Invalid, "partition %q has no walk %.80q", p.Name, f.Walk))
		return
	}
	for j, name := range names {
		known := slices.ContainsFunc(p.Order, func(w *spec.Walk) bool { return w.Takes(name) })
		if axis := rt.graph.AxisOf(name); !known || axis > 1 {
			rt.Cancel(t, wire.Errorf(wire.Invalid, "no walk of partition %q can take an input %.80q from the client", p.Name, name))
			return
		}
		rt.setOwners(t, p, name, r.conductor)
		hold := rt.store.Hold(r.holder, rt.now, ids[j:j+1])
		rt.persist(r, signal{p.Index, name}, persisted{hold, r.conductor, rt.graph.AxisOf(name)})
		rt.release(&hold)
	}
	for _, name := range f.Drop {
		if !slices.ContainsFunc(p.Order, func(w *spec.Walk) bool { return w.Takes(name) || w.Persists[name] != nil }) {
			rt.Cancel(t, wire.Errorf(wire.Invalid, "partition %q has no signal %.80q to drop", p.Name, name))
			return
		}
	}
	rt.startWalk(t, p.Order[i], f.Drop)
}

// setOwners notes who has a persisted signal now, and has those who had it let go.
func (rt *Runtime) setOwners(t *Ticket, p *spec.Partition, name string, owners []spec.WorkerID) {
	ps := &t.partitions[p.Index]
	for _, w := range ps.owners[name] {
		if !slices.Contains(owners, w) {
			rt.post(w, &wire.Letter{Kind: wire.LetterUnpersist, Request: t.handle, Walk: uint32(p.Order[0].Index), Body: []byte(name)})
		}
	}
	ps.owners[name] = owners
	if owners == nil {
		delete(ps.owners, name)
	}
}

func (rt *Runtime) startWalk(t *Ticket, walk *spec.Walk, drop []string) {
	p := walk.Partition
	ps := &t.partitions[p.Index]
	ps.walk, ps.again = walk, false
	ps.pass++
	ps.drop = append(ps.drop, drop...)
	l := wire.Letter{Kind: wire.LetterFeed, Request: t.handle, Walk: uint32(walk.Index), Pass: ps.pass}
	for i, in := range walk.Inputs {
		l.Index = uint32(i)
		_, given := t.inputs[in.Name]
		if owners := ps.owners[in.Name]; owners != nil {
			l.Flag = false
			rt.postAll(owners, &l)
		} else if given {
			l.Flag = true
			rt.post(rt.self, &l)
		} else {
			rt.Cancel(t, wire.Errorf(wire.Invalid, "walk %q needs %q, which the request has not given or persisted", walk.Name, in.Name))
			return
		}
	}
	if len(walk.Drives) == 0 { // else it may need them again
		rt.letGo(t, p)
	}
	start := wire.Letter{Kind: wire.LetterStart, Request: t.handle, Walk: l.Walk, Pass: l.Pass}
	for _, s := range walk.Feeds {
		start.Numbers = append(start.Numbers, t.items[s.Index])
	}
	ps.running = append(ps.running[:0], t.routing.loops[walk.Index][0].workers...)
	rt.postAll(ps.running, &start)
}

// letGo unpersists what the client has dropped, and what no later walk takes.
// Each walk that was fed a signal has its own hold by then.
func (rt *Runtime) letGo(t *Ticket, p *spec.Partition) {
	ps := &t.partitions[p.Index]
	for name := range ps.owners {
		if slices.Contains(ps.drop, name) || !ps.mayTake(p, name) {
			rt.setOwners(t, p, name, nil)
		}
	}
	for name := range t.inputs {
		wanted := slices.ContainsFunc(rt.graph.Partitions, func(other *spec.Partition) bool {
			return t.partitions[other.Index].mayTake(other, name) && (other != p || !slices.Contains(ps.drop, name))
		})
		if !wanted {
			delete(t.inputs, name)
			rt.post(rt.self, &wire.Letter{Kind: wire.LetterUnpersist, Request: t.handle, Body: []byte(name), Flag: true})
		}
	}
	ps.drop = nil
}

// mayTake reports whether a walk that has yet to start could take a signal.
func (ps *partition) mayTake(p *spec.Partition, name string) bool {
	repeats := ps.walk != nil && len(ps.walk.Drives) > 0 && ps.walk.Takes(name)
	return !ps.over && (repeats || slices.ContainsFunc(p.Order[ps.started:], func(w *spec.Walk) bool { return w.Takes(name) }))
}

func (rt *Runtime) fragmentDone(t *Ticket, from spec.WorkerID, l *wire.Letter) {
	walk := rt.graph.Walks[l.Walk]
	ps := &t.partitions[walk.Partition.Index]
	if walk != ps.walk || l.Pass != ps.pass || !slices.Contains(ps.running, from) {
		return
	}
	ps.running, _ = without(ps.running, from)
	ps.again = ps.again || l.Flag
	for i, s := range walk.Feeds {
		t.items[s.Index] = max(t.items[s.Index], l.Numbers[i])
	}
	if len(ps.running) == 0 {
		for name, out := range walk.Persists {
			rt.setOwners(t, walk.Partition, name, t.routing.groupOf(out.Node))
		}
		if !ps.again && len(walk.Drives) > 0 {
			rt.letGo(t, walk.Partition)
		}
		rt.goOn(t, walk.Partition)
	}
}

func (rt *Runtime) endPartition(t *Ticket, p *spec.Partition) {
	t.partitions[p.Index].over = true
	if !slices.ContainsFunc(t.partitions, func(ps partition) bool { return !ps.over }) {
		rt.tearDown(t)
		return
	}
	rt.letGo(t, p)
	for _, s := range rt.graph.Streams {
		if s.Producer == p {
			l := wire.Letter{Kind: wire.LetterClose, Request: t.handle, Index: uint32(s.Index), Count: t.items[s.Index]}
			rt.postAll(t.routing.groups[s.Stage.Index], &l)
		}
	}
}

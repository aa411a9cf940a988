package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// partition is where one partition of a request stands, at its conductor.
type partition struct {
	steered bool
	walk    *spec.Walk // the latest
	pass    uint32
	started int // walks of the file's order

	running []spec.WorkerID // the workers that have yet to report
	again   bool            // a stream has more for the walk
	asked   bool
	over    bool

	owners map[string][]spec.WorkerID // the workers that have each persisted signal; nil once it is unpersisted
	drop   []string                   // the signals to unpersist once the walk needs them no more
}

// nextWalk starts a partition's next walk, or asks the client for it, or ends the partition.
func (t *Ticket) nextWalk(p *spec.Partition) {
	switch ps := &t.partitions[p.Index]; {
	case t.removing != nil:
	case ps.again:
		t.startWalk(ps.walk, nil)
	case ps.steered:
		after := ""
		ps.asked = true
		if ps.walk != nil {
			after = ps.walk.Name
		}
		t.rt.host.Turn(t, p.Name, after)
	case ps.started < len(p.Order):
		ps.started++
		t.startWalk(p.Order[ps.started-1], nil)
	default:
		t.endPartition(p)
	}
}

// Steer takes a client's choice of a walk, and the named live ids as its new inputs.
func (rt *Runtime) Steer(t *Ticket, f *wire.Steer, names []string, ids []bookkeeping.ID) {
	if t.removing != nil || t.routing == nil {
		return
	}
	p := rt.graph.Partition(f.Partition)
	if p == nil || !t.partitions[p.Index].asked {
		rt.Cancel(t, invalidf("it is not the client's turn in partition %.80q", f.Partition))
		return
	}
	ps, r := &t.partitions[p.Index], rt.requests[t.handle]
	ps.asked = false
	if f.Walk == "" {
		t.endPartition(p)
		return
	}
	i := slices.IndexFunc(p.Order, func(w *spec.Walk) bool { return w.Name == f.Walk })
	if i < 0 {
		rt.Cancel(t, invalidf("partition %q has no walk %.80q", p.Name, f.Walk))
		return
	}
	for j, name := range names {
		if !spec.AnyTakes(p.Order, name) || rt.graph.AxisOf(name) > 1 {
			rt.Cancel(t, invalidf("no walk of partition %q can take an input %.80q from the client", p.Name, name))
			return
		}
		t.setOwners(p, name, r.conductor)
		hold := r.hold(ids[j : j+1])
		r.persist(signal{p.Index, name}, persisted{hold, r.conductor, rt.graph.AxisOf(name)})
		rt.release(&hold)
	}
	for _, name := range f.Drop {
		if !spec.AnyTakes(p.Order, name) && !spec.AnyPersists(p.Order, name) {
			rt.Cancel(t, invalidf("partition %q has no signal %.80q to drop", p.Name, name))
			return
		}
	}
	t.startWalk(p.Order[i], f.Drop)
}

// setOwners notes which workers have a persisted signal now, and has its former owners unpersist it.
func (t *Ticket) setOwners(p *spec.Partition, name string, owners []spec.WorkerID) {
	ps := &t.partitions[p.Index]
	for _, w := range ps.owners[name] {
		if !slices.Contains(owners, w) {
			walk := uint32(p.Order[0].Index)
			t.rt.post(w, &wire.Letter{Kind: wire.LetterUnpersist, Request: t.handle, Walk: walk, Body: []byte(name)})
		}
	}
	ps.owners[name] = owners
}

func (t *Ticket) startWalk(walk *spec.Walk, drop []string) {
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
			t.rt.postAll(owners, &l)
		} else if given {
			l.Flag = true
			t.rt.post(t.rt.self, &l)
		} else {
			why := invalidf("walk %q needs %q, which the request has not given or persisted", walk.Name, in.Name)
			t.rt.Cancel(t, why)
			return
		}
	}
	if len(walk.Drives) == 0 { // else it may need them again
		t.dropUnneeded(p)
	}
	start := wire.Letter{Kind: wire.LetterStart, Request: t.handle, Walk: l.Walk, Pass: l.Pass}
	for _, s := range walk.Feeds {
		start.Numbers = append(start.Numbers, t.items[s.Index])
	}
	ps.running = append(ps.running[:0], t.routing.loops[walk.Index][0].workers...)
	t.rt.postAll(ps.running, &start)
}

// dropUnneeded unpersists what the client has dropped, and what no later walk takes.
// Each walk that was fed a signal has its own hold by then.
func (t *Ticket) dropUnneeded(p *spec.Partition) {
	ps := &t.partitions[p.Index]
	for name := range ps.owners {
		if slices.Contains(ps.drop, name) || !ps.mayTake(p, name) {
			t.setOwners(p, name, nil)
		}
	}
	for name := range t.inputs {
		wanted := slices.ContainsFunc(t.rt.graph.Partitions, func(other *spec.Partition) bool {
			return t.partitions[other.Index].mayTake(other, name) && (other != p || !slices.Contains(ps.drop, name))
		})
		if !wanted {
			delete(t.inputs, name)
			l := wire.Letter{Kind: wire.LetterUnpersist, Request: t.handle, Body: []byte(name), Flag: true}
			t.rt.post(t.rt.self, &l)
		}
	}
	ps.drop = nil
}

// mayTake reports whether a walk that has yet to start could take a signal.
func (ps *partition) mayTake(p *spec.Partition, name string) bool {
	repeats := ps.walk != nil && len(ps.walk.Drives) > 0 && ps.walk.Takes(name)
	return !ps.over && (repeats || spec.AnyTakes(p.Order[ps.started:], name))
}

func (t *Ticket) fragmentDone(from spec.WorkerID, l *wire.Letter) {
	walk := t.rt.graph.Walks[l.Walk]
	ps := &t.partitions[walk.Partition.Index]
	if walk != ps.walk || l.Pass != ps.pass || !slices.Contains(ps.running, from) {
		return
	}
	ps.running = without(ps.running, from)
	ps.again = ps.again || l.Flag
	for i, s := range walk.Feeds {
		t.items[s.Index] = max(t.items[s.Index], l.Numbers[i])
	}
	if len(ps.running) == 0 {
		for name, out := range walk.Persists {
			t.setOwners(walk.Partition, name, t.routing.groupOf(out.Node))
		}
		if !ps.again && len(walk.Drives) > 0 {
			t.dropUnneeded(walk.Partition)
		}
		t.nextWalk(walk.Partition)
	}
}

func (t *Ticket) endPartition(p *spec.Partition) {
	t.partitions[p.Index].over = true
	if !slices.ContainsFunc(t.partitions, func(ps partition) bool { return !ps.over }) {
		t.tearDown()
		return
	}
	t.dropUnneeded(p)
	for _, s := range t.rt.graph.Streams {
		if s.Producer == p {
			l := wire.Letter{Kind: wire.LetterClose, Request: t.handle, Index: uint32(s.Index), Count: t.items[s.Index]}
			t.rt.postAll(t.routing.groups[s.Stage.Index], &l)
		}
	}
}

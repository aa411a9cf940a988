package runtime

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// world is some workers and their runners, between which messages travel in
// order on each line, and in any order otherwise.
type world struct {
	crowds bool // arenas run short now and then
	t      testing.TB
	rng    *rand.Rand
	graph  *spec.Graph
	hosts  []*host
	lines  []*line
	named  map[string]*line

	function func(duty wire.Duty, c call) answer
	letters  []string // all that were posted
}

type line struct{ events []func() }

// answer is what a node's function returns. A nil output is left out.
type answer struct {
	outputs  [][][]int64
	stops    []string
	outcome  wire.TaskOutcome
	attached []wire.Resource
}

// host is a worker: a Runtime, and as little around it as can be.
type host struct {
	lastNumber uint64
	*world
	rt      *Runtime
	id      spec.WorkerID
	memory  []int64 // its arena, which is never reused; zero once it is freed
	lent    bookkeeping.Holder
	lentTo  map[spec.WorkerID][]bookkeeping.Hold
	runners []*process
	dead    bool
	staged  int // passes
}

// order is a request, as its client sees it.
type order struct {
	conductor *host
	ticket    *Ticket
	results   results
	turns     []string
	times     []wire.NodeTime
	usage     wire.Usage
	ended     bool
	failure   wire.Error
}

func newWorld(t testing.TB, rng *rand.Rand, file string, function func(wire.Duty, call) answer) *world {
	g, err := spec.Compile("graph.yaml", []byte(file))
	require.NoError(t, err, file)
	w := &world{t: t, rng: rng, graph: g, named: map[string]*line{}, function: function}
	for id := range g.Workers {
		h, store := &host{world: w, id: spec.WorkerID(id), lentTo: map[spec.WorkerID][]bookkeeping.Hold{}}, bookkeeping.New()
		h.rt, h.lent = New(g, h.id, uint64(1000+id), NewTensors(store), h), store.NewHolder("peers")
		w.hosts = append(w.hosts, h)
	}
	for _, h := range w.hosts {
		for _, other := range w.hosts {
			if other != h {
				h.rt.Linked(other.id, uint64(1000+other.id))
			}
		}
		h.rt.Advance()
	}
	return w
}

func (w *world) host(name string) *host {
	id, _ := w.graph.Worker(name)
	return w.hosts[id]
}

func (w *world) later(name string, event func()) {
	if w.named[name] == nil {
		w.named[name] = new(line)
		w.lines = append(w.lines, w.named[name])
	}
	w.named[name].events = append(w.named[name].events, event)
}

// tick delivers a few messages of a random line, but for the one named, and reports whether there was one.
func (w *world) tick(stalled string) bool {
	var busy []*line
	for _, l := range w.lines {
		if len(l.events) > 0 && l != w.named[stalled] {
			busy = append(busy, l)
		}
	}
	if len(busy) > 0 {
		l := busy[min(w.rng.IntN(len(busy)), w.rng.IntN(len(busy)))] // some lines are much slower than others
		for burst := 1 + w.rng.IntN(3); burst > 0 && len(l.events) > 0; burst-- {
			event := l.events[0]
			l.events = l.events[1:]
			event()
		}
	}
	deferred := false
	for _, h := range w.hosts {
		if h.dead {
			continue
		} else if h.rt.Deferred() && (len(busy) == 0 || w.rng.IntN(20) == 0) {
			deferred = true
			h.rt.Retry()
		}
		if w.crowds && w.rng.IntN(100) == 0 {
			h.rt.SetCrowded(!h.rt.crowded)
		}
		h.rt.Advance()
	}
	return len(busy) > 0 || deferred
}

func (w *world) run(stalled ...string) {
	stalled = append(stalled, "")
	for ticks, quiet := 0, 0; quiet < 2; ticks++ { // a quiet tick can still post something
		if quiet++; w.tick(stalled[0]) {
			quiet = 0
		}
		require.Less(w.t, ticks, 1_000_000, "the world never comes to rest")
	}
}

// requireEmpty checks that nothing is left of any request.
func (w *world) requireEmpty() {
	for _, h := range w.hosts {
		if s := h.rt.Status(); !h.dead {
			require.Empty(w.t, s.Requests, "on worker %d", h.id)
			require.Equal(w.t, []int{0, 0, 0, 0, 0}, []int{s.Active, s.Handles, s.ParkedPlans, h.rt.store.Len(), h.rt.tensors.Len()}, "on worker %d: %v", h.id, h.rt.store.Usage())
			require.False(w.t, slices.ContainsFunc(h.memory, func(row int64) bool { return row != 0 }), "bytes are left on worker %d", h.id)
			for _, p := range h.runners {
				require.True(w.t, p.dead || len(p.kept)+len(p.known) == 0, "a runner on worker %d keeps %v of %v", h.id, p.kept, p.known)
			}
		}
	}
}

// put stages tensors in the arena, lends their ids to use, and lets go of them.
func (h *host) put(tensors [][]int64, use func(ids []bookkeeping.ID)) {
	var descriptors []bookkeeping.Descriptor
	for _, rows := range tensors {
		size := int64(8 * len(rows))
		descriptors = append(descriptors, bookkeeping.Descriptor{
			DType: tensor.I64, Shape: []int64{int64(len(rows))}, Size: size, Generation: uint64(h.id), Staged: true,
			Location: bookkeeping.Location{Segment: 1, Offset: int64(8 * len(h.memory)), Span: size},
		})
		h.memory = append(h.memory, rows...)
	}
	if len(tensors) > 0 {
		h.staged++
	}
	h.lend(descriptors, use)
}

func (h *host) lend(descriptors []bookkeeping.Descriptor, use func(ids []bookkeeping.ID)) {
	hold := h.rt.store.Put(h.lent, h.rt.now, descriptors)
	use(slices.Clone(h.rt.store.IDs(hold)))
	h.Free(h.rt.store.Release(hold, nil))
}

// piece is a tensor as it reaches a runner or a client.
type piece struct {
	rows      []int64
	resident  wire.Resident
	sharded   bool
	continues bool
}

func (h *host) pieces(ids []bookkeeping.ID) (pieces []piece) {
	var described bookkeeping.Descriptors
	h.rt.store.Describe(ids, &described)
	for i, d := range described.List {
		o := h.rt.tensors.Origin(ids[i])
		p := piece{resident: o.Resident, sharded: o.Axis != 0, continues: o.Continues}
		if o.Runner == nil {
			require.True(h.t, d.Staged && d.Size == 8*d.Shape[0], "the descriptor %+v", d)
			require.False(h.t, h.hosts[d.Generation].dead && !h.rt.workers[d.Generation].linked, "a tensor of a lost worker was delivered")
			p.rows = slices.Clone(h.hosts[d.Generation].memory[d.Offset/8:][:d.Shape[0]])
			require.NotContains(h.t, p.rows, int64(0), "a tensor was freed under its reader")
		}
		pieces = append(pieces, p)
	}
	return pieces
}

func (h *host) submit(f wire.Submit, inputs map[string]value) (o *order, err error) {
	var names []string
	var tensors [][]int64
	for _, name := range slices.Sorted(maps.Keys(inputs)) {
		names, tensors = append(names, name), append(tensors, inputs[name].tensors[0])
	}
	o = &order{conductor: h, results: results{}}
	h.put(tensors, func(ids []bookkeeping.ID) {
		if o.ticket, err = h.rt.Submit(&f, names, ids); err == nil {
			o.ticket.Owner = o
		}
	})
	return o, err
}

// kill ends a worker. The others find out after its last messages.
func (h *host) kill() {
	h.dead = true
	for _, other := range h.hosts {
		h.send(other, func() {
			other.rt.Unlinked(h.id, wire.Errorf(wire.Lost, "worker %q was lost", h.rt.workerName(h.id)))
			for _, hold := range other.lentTo[h.id] {
				other.Free(other.rt.store.Release(hold, nil))
			}
		})
	}
}

func (h *host) send(to *host, event func()) {
	h.later(h.rt.workerName(h.id)+">"+h.rt.workerName(to.id), func() {
		if !to.dead {
			event()
		}
	})
}

func (h *host) Post(to spec.WorkerID, l *wire.Letter, ids []bookkeeping.ID) {
	if !h.rt.workers[to].linked {
		return
	}
	frame, _, err := new(wire.Codec).Decode(wire.Append(nil, &wire.Mail{Letter: *l}))
	require.NoError(h.t, err)
	h.letters = append(h.letters, fmt.Sprint(h.rt.workerName(h.id), ">", h.rt.workerName(to), " ", l.Kind, " ", l.Loops.List(), " ", l.Flag))
	var described bookkeeping.Descriptors
	h.rt.store.Describe(ids, &described)
	var origins []Origin
	for i, d := range described.List {
		require.True(h.t, d.Staged && d.Generation == uint64(h.id), "only its owner may send a tensor: %+v", d)
		o, hold := h.rt.tensors.Origin(ids[i]), h.rt.store.Hold(h.lent, h.rt.now, ids[i:i+1])
		origins, h.lentTo[to] = append(origins, Origin{Source: h, Shipment: uint64(hold), Axis: o.Axis, Continues: o.Continues}), append(h.lentTo[to], hold)
	}
	other := h.hosts[to]
	h.send(other, func() {
		for i := range origins {
			described.List[i].Tag = other.rt.tensors.Tag(origins[i])
		}
		other.lend(described.List, func(ids []bookkeeping.ID) {
			require.NoError(h.t, other.rt.Receive(h.id, &frame.(*wire.Mail).Letter, ids))
		})
	})
}

func (h *host) Free(freed []bookkeeping.Freed) {
	for _, f := range h.rt.tensors.Collect(freed, func(source any, shipment uint64) {
		owner := source.(*host)
		h.send(owner, func() { owner.Free(owner.rt.store.Release(bookkeeping.Hold(shipment), nil)) })
	}) {
		clear(h.memory[f.Offset/8:][:f.Span/8])
	}
}

func (h *host) Output(t *Ticket, result *spec.Result, loops wire.Indices, ids []bookkeeping.ID) {
	o := t.Owner.(*order)
	require.False(h.t, o.ended, "an output came after the end")
	o.results.add(result.Name, loops.List(), join(h.pieces(ids)).tensors)
}

func (h *host) Turn(t *Ticket, partition, after string) {
	t.Owner.(*order).turns = append(t.Owner.(*order).turns, partition+" after "+after)
}

func (h *host) End(t *Ticket, account wire.Account, failure wire.Error) {
	o := t.Owner.(*order)
	require.False(h.t, o.ended, "a request ended twice")
	o.ended, o.times, o.usage, o.failure = true, account.Nodes, account.Usage, failure
}

func (h *host) Number() uint64 {
	h.lastNumber++
	return h.lastNumber
}

func (h *host) Blocked(*Runner) string { return "" }

func join(pieces []piece) (v value) {
	for _, p := range pieces {
		if v.sharded = v.sharded || p.sharded; p.continues {
			v.tensors[len(v.tensors)-1] = append(v.tensors[len(v.tensors)-1], p.rows...)
		} else {
			v.tensors = append(v.tensors, p.rows)
		}
	}
	return v
}

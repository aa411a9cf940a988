package core_test

import (
	"bytes"
	"cmp"
	"errors"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// world is two workers, the links between them and their clients. Frames wait
// in their boxes until a step moves them, so that they cross.
type world struct {
	t       *rapid.T
	nodes   [2]*coretest.Node
	links   []*modelLink // the last may be up
	players []*player

	passes     []*player // the sender of each pass, by its serial number
	deliveries map[string][]incoming
	finished   map[routeID]int
}

type modelLink struct {
	id       uint64
	peers    [2]*core.Peer   // as each node sees the other
	boxes    [2]coretest.Box // what each node has sent
	down     [2]bool
	released [2]bool
}

type incoming struct {
	delivery uint64
	serial   int
}

type routeID struct {
	serial  int
	address string
}

func TestModel(t *testing.T) {
	coretest.Check(t, func(t *rapid.T) {
		limit := rapid.SampledFrom([]int64{1, 4 << 10, 24 << 10, 1 << 20}).Draw(t, "channel limit")
		w := &world{t: t, deliveries: map[string][]incoming{}, finished: map[routeID]int{}}
		for i, name := range []string{"a", "b"} {
			w.nodes[i] = coretest.NewNode(t, name, limit)
			defer func() { require.NoError(t, w.nodes[i].Close()) }()
		}
		for _, side := range []int{0, 0, 1, 1} {
			w.open(side)
		}
		// Steps take their choices from one number, so that any list of them is
		// valid, and a failing one shrinks well.
		for _, step := range rapid.SliceOfN(rapid.Uint64(), 150, 300).Draw(t, "steps") {
			w.step(coretest.NewDice(step))
			w.checkMemory()
		}
		w.drain()
		w.checkOrder()
		w.finish()
	})
}

func (w *world) step(d coretest.Dice) {
	live := slices.DeleteFunc(slices.Clone(w.players), func(p *player) bool { return p.state == gone })
	p := coretest.Pick(d, live)
	switch n := d.IntN(100); {
	case n < 84:
		p.act(d)
	case n < 85:
		p.leave()
	case n < 86:
		p.dismiss()
	case n < 88:
		p.eof()
		w.open(p.side)
	case n < 89:
		w.cut(d.IntN(2))
	case n < 90:
		w.nodes[p.side].Unreachable(w.nodes[1-p.side].Name, wire.Errorf(wire.Unreachable, "not running"))
	case n < 94:
		w.adopt(p)
	default:
		w.releaseOrphans()
		w.connect()
	}
	for side, n := range w.nodes {
		if rest(w.t, n); d.IntN(3) > 0 {
			w.carry(side)
		}
	}
	for _, p := range w.players {
		if d.IntN(3) > 0 {
			p.read()
		}
	}
}

func (w *world) link() *modelLink {
	if len(w.links) == 0 {
		return &modelLink{down: [2]bool{true, true}}
	}
	return w.links[len(w.links)-1]
}

func (w *world) connect() {
	if old := w.link(); old.down[0] || old.down[1] {
		w.cut(0)
		w.cut(1)
		l := &modelLink{id: uint64(len(w.links) + 1)}
		for side, n := range w.nodes {
			l.peers[side] = n.PeerUp(&wire.PeerHello{Name: w.nodes[1-side].Name, Generation: w.nodes[1-side].Generation, Link: l.id, Brief: l.id%3 != 0}, &l.boxes[side], nil, nil)
		}
		w.links = append(w.links, l)
	}
}

// cut has one side notice the link's end. Frames on their way to it are lost.
func (w *world) cut(side int) {
	if l := w.link(); !l.down[side] {
		l.down[side] = true
		w.nodes[side].PeerDown(l.peers[side], errors.New("cut"))
	}
}

// carry takes a node's frames to its peer, and returns how many there were.
func (w *world) carry(from int) int {
	l := w.link()
	frames := l.boxes[from].Take()
	if !l.down[1-from] {
		require.NoError(w.t, w.nodes[1-from].FromPeer(l.peers[1-from], frames...))
	}
	return len(frames)
}

// releaseOrphans reports the EOF of each pipe that nobody has any more.
func (w *world) releaseOrphans() {
	for _, l := range w.links {
		for side := range w.nodes {
			open := !l.down[0] || !l.down[1] || l.released[side]
			for _, p := range w.players {
				p.read()
				for _, v := range p.views {
					open = open || p.side != side && v.source == l.id && len(v.tensors) > 0
				}
			}
			if !open {
				l.released[side] = true
				w.nodes[side].PeerReleased(l.peers[side])
			}
		}
	}
}

// adopt moves a client's views through a broken link to a session with their owner.
func (w *world) adopt(p *player) {
	var heir *player
	for _, id := range sorted(p.views) {
		v := p.views[id]
		if v.source == 0 || len(v.tensors) == 0 || !w.links[v.source-1].down[p.side] {
			continue
		}
		if heir == nil {
			heir = w.open(1 - p.side)
			heir.state = leaving
		}
		f := &wire.Adopt{ID: heir.request(""), Generation: heir.node.Generation, Source: v.source, Shipment: v.shipment, Delivery: id}
		for i := range uint32(v.count) {
			if _, held := v.tensors[i]; !held {
				f.Released = append(f.Released, i)
			}
		}
		heir.post(f)
		require.Equal(w.t, []wire.Frame{&wire.Reply{ID: f.ID, Body: []byte{}}}, heir.box.Take())
		delete(heir.waits, f.ID)
		heir.views[id] = &view{count: v.count, tensors: v.tensors, ended: true}
		v.tensors = nil
	}
}

// checkMemory checks that nobody's bytes have changed, and that only views of
// the same tensor overlap.
func (w *world) checkMemory() {
	var all []region
	for _, p := range w.players {
		all = append(all, p.regions()...)
	}
	all = slices.DeleteFunc(all, func(r region) bool { return r.size == 0 })
	slices.SortFunc(all, func(a, b region) int { return cmp.Or(a.side-b.side, int(a.offset-b.offset)) })
	for i, r := range all {
		if bytes.Count(w.bytes(r), []byte{r.value()}) != int(r.size) {
			w.t.Fatalf("the bytes of %+v have changed", r)
		}
		if i == 0 {
			continue
		}
		if before := all[i-1]; before.side == r.side && before.offset+before.size > r.offset && (before != r || r.writable) {
			w.t.Fatalf("%+v overlaps %+v", before, r)
		}
	}
}

func (w *world) bytes(r region) []byte { return w.nodes[r.side].Bytes[r.offset:][:r.size] }

// drain has every client cooperate, and requires that all sends then end: no
// order of events may have led to a deadlock or lost a wake-up.
func (w *world) drain() {
	w.connect()
	for _, p := range w.players {
		if p.state != open {
			p.eof()
		}
	}
	consumers := [2]*player{w.open(0), w.open(1)}
	coretest.Await(w.t, "every send to end", func() bool {
		busy := w.carry(0) + w.carry(1)
		for _, p := range w.players {
			p.read()
			busy += p.cooperate()
		}
		w.releaseOrphans()
		w.checkMemory()
		for side, n := range w.nodes {
			rest(w.t, n)
			status := n.Status()
			for _, channel := range status.Channels {
				consumers[side].recv(channel.Name, 8)
			}
			for _, key := range status.Keys {
				consumers[side].post(&wire.Drop{ID: consumers[side].request(""), Address: n.Name + "/" + key.Name})
			}
			busy += status.Tensors + status.WaitingSends + len(status.Channels) + len(status.Keys)
		}
		return busy == 0
	})
}

// checkOrder checks that each channel first delivered each client's passes in
// the order of their sends.
func (w *world) checkOrder() {
	for address, arrivals := range w.deliveries {
		slices.SortFunc(arrivals, func(a, b incoming) int { return cmp.Compare(a.delivery, b.delivery) })
		seen, last := map[int]bool{}, map[*player]int{}
		for _, a := range arrivals {
			if sender := w.passes[a.serial]; !seen[a.serial] {
				require.GreaterOrEqual(w.t, a.serial, last[sender], "order at %s", address)
				seen[a.serial], last[sender] = true, a.serial
			}
		}
	}
}

func (w *world) finish() {
	for _, p := range w.players {
		p.eof()
	}
	w.cut(0)
	w.cut(1)
	w.releaseOrphans()
	for _, n := range w.nodes {
		n.RequireEmpty(w.t)
	}
	for _, p := range w.players {
		p.node.RequireZero(w.t, p.session, "lanes", "deliveries", "waits", "blocked")
	}
}

func sorted[K cmp.Ordered, V any](m map[K]V) []K { return slices.Sorted(maps.Keys(m)) }

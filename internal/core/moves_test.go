package core_test

import (
	"slices"
	"strconv"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

var (
	channels  = []string{"x", "y"}
	addresses = []string{"a/x", "a/y", "b/x", "b/y"}
)

// act makes one move that the protocol allows.
func (p *player) act(d coretest.Dice) {
	send, held := coretest.Pick(d, sorted(p.sends)), coretest.Pick(d, sorted(p.views))
	switch n := d.IntN(100); {
	case n < 24:
		p.send(d)
	case n < 28:
		p.reserve(d)
	case n < 54:
		if i := slices.IndexFunc(sorted(p.sends), func(id uint64) bool { return p.sends[id].writing && !d.OneIn(4) }); i >= 0 {
			p.commit(d, sorted(p.sends)[i])
		}
	case n < 56 && send != 0 && !p.sends[send].written:
		p.conclude(send, &wire.Abort{ID: send})
	case n < 59:
		p.post(&wire.Cancel{ID: send, UnlessAccepted: d.OneIn(2)})
	case n < 61:
		p.post(&wire.Cancel{ID: coretest.Pick(d, sorted(p.waits))})
	case n < 63:
		p.undo(coretest.Pick(d, sorted(p.waits)))
	case n < 73:
		if p.recv(coretest.Pick(d, channels), 1+d.IntN(3)); d.OneIn(8) {
			p.undo(p.lastID)
		}
	case n < 84 && held != 0:
		p.end(held, coretest.Pick(d, []wire.Verdict{wire.Finish, wire.Finish, wire.Fail, wire.Requeue, wire.Abandon}), d.OneIn(2))
	case n < 91 && held != 0:
		f := &wire.Release{Delivery: held}
		for range d.IntN(3) {
			f.Positions = append(f.Positions, d.Uint32N(4))
			delete(p.views[held].tensors, f.Positions[len(f.Positions)-1])
		}
		if f.Positions == nil {
			p.views[held].tensors = nil
		}
		p.post(f)
	case n < 92:
		p.post(&wire.Hurry{ID: p.lastID})
	case n < 96:
		names := coretest.Pick(d, [][]string{nil, {"a"}, {"b", "a"}})
		p.post(&wire.Fetch{ID: p.request(""), Address: coretest.Pick(d, addresses), Names: names, Wait: d.OneIn(2)})
	case n < 98:
		p.post(&wire.Drop{ID: p.request(""), Address: coretest.Pick(d, addresses)})
	default:
		p.post(&wire.Purge{ID: p.request(""), Address: coretest.Pick(d, addresses)})
	}
}

func (p *player) newSent(d coretest.Dice) *sent {
	p.lastID++
	s := &sent{frame: &wire.Send{ID: p.lastID, NoWait: d.OneIn(6), WantDone: !d.OneIn(4), Quiet: d.OneIn(2)}}
	p.sends[p.lastID] = s
	return s
}

// addPass adds a pass without destinations to a send.
func (p *player) addPass(d coretest.Dice, s *sent) (items []arena.Item) {
	largest := coretest.Pick(d, []int64{100, 100, 300, 4 << 10, coretest.ArenaSize / 2})
	var sizes []int64
	for i := range d.IntN(4) {
		item := arena.Item{Size: d.Int64N(largest) * int64(min(d.IntN(8), 1))}
		item.Joined = i > 0 && item.Size > 0 && sizes[i-1] != 0 && d.OneIn(2)
		if items, sizes = append(items, item), append(sizes, item.Size); item.Joined {
			sizes[i] = -item.Size
		}
		s.tensors = append(s.tensors, region{side: p.side, size: item.Size, serial: len(p.passes), name: byte('a' + i), writable: true})
	}
	s.frame.Passes = append(s.frame.Passes, wire.Pass{Table: coretest.Table(sizes...)})
	return items
}

// address gives a send's last pass its destinations and the next serial number.
func (p *player) address(d coretest.Dice, s *sent) {
	pass, serial := &s.frame.Passes[len(s.frame.Passes)-1], len(p.passes)
	p.passes = append(p.passes, p)
	var err error
	pass.Metadata, err = wire.EncodeMetadata(map[string]string{"serial": strconv.Itoa(serial)})
	require.NoError(p.t, err)
	for _, i := range d.Perm(len(addresses))[:coretest.Pick(d, []int{0, 1, 1, 1, 2, 3})] {
		pass.To = append(pass.To, addresses[i])
		s.routes = append(s.routes, routeID{serial, addresses[i]})
	}
	if pass.To == nil || d.OneIn(8) {
		pass.Key = coretest.Pick(d, channels)
		s.routes = append(s.routes, routeID{serial: serial})
	}
}

func (p *player) send(d coretest.Dice) {
	mayLease := len(p.leases) > 0 && !p.unplaced()
	s := p.newSent(d)
	var items []arena.Item
	for range coretest.Pick(d, []int{1, 1, 1, 2, 3}) {
		items = append(items, p.addPass(d, s)...)
		p.address(d, s)
	}
	span := arena.Span(items)
	if i := slices.IndexFunc(p.leases, func(l wire.Lend) bool { return l.Size >= span }); mayLease && i >= 0 {
		p.leases = p.leases[i:]
		l, extents := &p.leases[0], make([]arena.Extent, len(items))
		arena.Lay(items, l.Segment, l.Offset, extents)
		for i, e := range extents {
			s.tensors[i].offset = e.Offset
			p.write(s.tensors[i])
		}
		s.frame.Lease, s.frame.Offset, s.frame.End, s.written = l.ID, l.Offset, l.Offset+span, true
		l.Offset, l.Size = l.Offset+span, l.Size-span
	}
	p.post(s.frame)
}

func (p *player) reserve(d coretest.Dice) {
	s := p.newSent(d)
	s.bare = true
	p.addPass(d, s)
	p.post(&wire.Reserve{ID: s.frame.ID, Table: s.frame.Passes[0].Table})
}

func (p *player) commit(d coretest.Dice, id uint64) {
	if s := p.sends[id]; !s.bare {
		p.conclude(id, &wire.Commit{ID: id})
	} else if !p.unplaced() {
		for i := range s.tensors {
			s.tensors[i].serial = len(p.passes)
			p.write(s.tensors[i])
		}
		if p.address(d, s); d.OneIn(2) {
			p.keep(s)
		}
		p.conclude(id, s.frame)
	}
}

// keep goes on reading a reservation's tensors, whatever becomes of its send.
func (p *player) keep(s *sent) {
	v := &view{count: len(s.tensors), tensors: map[uint32]region{}, ended: true}
	for i, r := range s.tensors {
		r.writable = false
		v.tensors[uint32(i)] = r
	}
	require.Nil(p.t, p.views[s.keptAs], "a delivery id was reused")
	s.frame.Keep, p.views[s.keptAs] = true, v
}

// undo abandons a request. Whatever has answered it must be taken back at once.
func (p *player) undo(id uint64) {
	p.undone[id] = true
	p.post(&wire.Cancel{ID: id, Undo: true})
	if id == 0 || p.state >= dismissed {
		return
	}
	require.NotContains(p.t, p.session.Requests(), id, "a delivery outlived its request")
}

package core

import (
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	minLease  = 64 << 10
	maxLease  = 8 << 20
	leaseIdle = time.Second // unused for this long, leases are recalled
)

// A lease is space lent to a client ahead of need, so that a small send costs no round trip.
type lease struct {
	id        uint64
	segment   uint32
	next, end int64 // what is left
	since     time.Time
}

// leases are one client's. It has at most two: the one that it is filling, and the next.
type leases struct {
	session  *Session
	list     []lease
	recalled bool // a Recall is unanswered
	used     bool // since the timer last fired
	timer    *time.Timer
}

// lend tops up a client that has just sent span bytes. One lease is at most a 32nd of the arena,
// and all are an eighth. It lends nothing while that client or the arena has a send waiting: sends
// from a lease could then pile up past their channel's limit, or take what the waiter needs.
func (ls *leases) lend(span int64) {
	s, c := ls.session, ls.session.c
	m := &c.Memory
	size := min(max(8*span, minLease), min(maxLease, m.Limit/32)&^(arena.Align-1))
	if s.Leaving || ls.recalled || s.blocked > 0 || span == 0 || 2*span > size || len(ls.list) > 1 {
		return
	}
	if len(ls.list) == 1 && ls.list[0].end-ls.list[0].next >= size/2 {
		return
	}
	var at [1]arena.Extent
	if m.lent+size > m.Limit/8 || m.Waiting > 0 || !m.arena.TryReserve([]arena.Item{{Size: size}}, at[:]) {
		return
	}
	l := lease{id: c.NextID(), segment: at[0].Segment, next: at[0].Offset, end: at[0].Offset + size, since: c.Now}
	ls.list = append(ls.list, l)
	ls.used = true
	m.lent += size
	s.share(segmentKey{id: l.segment}, writable)
	s.Tell(&wire.Lend{ID: l.id, Segment: l.segment, Offset: l.next, Size: size})
	if ls.timer == nil {
		ls.timer = c.After(leaseIdle, ls.recallIfIdle)
	}
}

func (ls *leases) recallIfIdle() {
	if !ls.used || len(ls.list) == 0 {
		ls.timer = nil
		ls.recall()
		return
	}
	ls.used = false
	ls.timer.Reset(leaseIdle)
}

func (ls *leases) recall() {
	if len(ls.list) > 0 && !ls.recalled {
		ls.recalled = true
		ls.session.Tell(&wire.Recall{})
	}
}

func (m *Memory) recallLeases() {
	if m.lent > 0 {
		for s := range m.c.sessions {
			s.leases.recall()
		}
	}
}

// use takes the range that a Send has filled out of its lease.
func (ls *leases) use(f *wire.Send) (arena.Extent, error) {
	i := slices.IndexFunc(ls.list, func(l lease) bool { return l.id == f.Lease })
	if i < 0 || f.Offset != ls.list[i].next || f.End < f.Offset || f.End > ls.list[i].end || f.End%arena.Align != 0 {
		return arena.Extent{},
			wire.Errorf(wire.Invalid, "bytes %d to %d are not the next of lease %d", f.Offset, f.End, f.Lease)
	}
	ls.takeBack(f.Lease - 1)
	ls.list[0].next = f.End
	ls.used = true
	ls.session.c.Memory.lent -= f.End - f.Offset
	return arena.Extent{Segment: ls.list[0].segment, Offset: f.Offset, Size: f.End - f.Offset}, nil
}

// takeBack frees what is left of the leases up to the given id.
func (ls *leases) takeBack(through uint64) {
	m := &ls.session.c.Memory
	for len(ls.list) > 0 && ls.list[0].id <= through {
		l := ls.list[0]
		ls.list = slices.Delete(ls.list, 0, 1)
		m.lent -= l.end - l.next
		m.Free(arena.Extent{Segment: l.segment, Offset: l.next, Size: l.end - l.next})
	}
}

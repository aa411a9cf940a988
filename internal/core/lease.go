package core

import (
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// A lease is space lent to a client ahead of need, so that a small send costs
// no round trip. A client has at most two, the one it is filling and the next.
type lease struct {
	id        uint64
	segment   uint32
	next, end int64 // what is left
	since     time.Time
}

const (
	minLease  = 64 << 10
	maxLease  = 8 << 20
	leaseIdle = time.Second // unused for this long, leases are recalled
)

// setLendLimits lends a sixteenth of a small arena to one client, and an eighth
// of any arena to all.
func (c *Core) setLendLimits(arenaLimit int64) {
	c.leaseLimit = min(maxLease, arenaLimit/32) &^ (arena.Align - 1)
	c.lendLimit = arenaLimit / 8
}

// lend tops up a client that has just sent span bytes. It lends nothing while
// that client or the arena has a send waiting: sends from a lease could then
// pile up past their channel's limit, or take what the waiter needs.
func (c *Core) lend(s *Session, span int64) {
	size := min(max(8*span, minLease), c.leaseLimit)
	if s.leaving || s.recalled || s.blocked > 0 || span == 0 || 2*span > size || len(s.leases) > 1 {
		return
	}
	if len(s.leases) == 1 && s.leases[0].end-s.leases[0].next >= size/2 {
		return
	}
	var extent [1]arena.Extent
	if c.lent+size > c.lendLimit || c.reserving > 0 || !c.arena.TryReserve([]arena.Item{{Size: size}}, extent[:]) {
		return
	}
	l := lease{id: c.nextID(), segment: extent[0].Segment, next: extent[0].Offset, end: extent[0].Offset + size, since: c.now}
	s.leases, s.leaseUsed = append(s.leases, l), true
	c.lent += size
	c.share(&s.party, segmentKey{id: l.segment}, writable)
	c.tell(&s.party, &wire.Lend{ID: l.id, Segment: l.segment, Offset: l.next, Size: size})
	if s.leaseTimer == nil {
		s.leaseTimer = c.after(leaseIdle, func() { c.checkIdleLeases(s) })
	}
}

func (c *Core) checkIdleLeases(s *Session) {
	if !s.leaseUsed || len(s.leases) == 0 {
		s.leaseTimer = nil
		c.recall(s)
		return
	}
	s.leaseUsed = false
	s.leaseTimer.Reset(leaseIdle)
}

func (c *Core) recall(s *Session) {
	if len(s.leases) > 0 && !s.recalled {
		s.recalled = true
		c.tell(&s.party, &wire.Recall{})
	}
}

func (c *Core) recallLeases() {
	if c.lent > 0 {
		for s := range c.sessions {
			c.recall(s)
		}
	}
}

// useLease takes the range that a Send has filled out of its lease.
func (c *Core) useLease(s *Session, f *wire.Send) (arena.Extent, error) {
	i := slices.IndexFunc(s.leases, func(l lease) bool { return l.id == f.Lease })
	if i < 0 || f.Offset != s.leases[i].next || f.End < f.Offset || f.End > s.leases[i].end || f.End%arena.Align != 0 {
		return arena.Extent{}, wire.Errorf(wire.Invalid, "bytes %d to %d are not the next of lease %d", f.Offset, f.End, f.Lease)
	}
	c.takeBackLeases(s, f.Lease-1)
	l := &s.leases[0]
	l.next, s.leaseUsed = f.End, true
	c.lent -= f.End - f.Offset
	return arena.Extent{Segment: l.segment, Offset: f.Offset, Size: f.End - f.Offset}, nil
}

// placeInLease gives a send the range that it has filled. If the send has
// failed with err, or does not match the range, it frees the range instead.
func (c *Core) placeInLease(s *send, filled arena.Extent, err error) error {
	if span := arena.Span(s.space.items); err == nil && span != filled.Size {
		err = wire.Errorf(wire.Invalid, "the tensors take %d bytes, but %d of the lease were used", span, filled.Size)
	}
	if err != nil {
		c.arena.Free([]arena.Extent{filled})
		return err
	}
	arena.Lay(s.space.items, filled.Segment, filled.Offset, s.space.extents)
	s.placed, s.written = true, true
	return nil
}

// takeBackLeases frees what is left of a client's leases up to the given id.
func (c *Core) takeBackLeases(s *Session, through uint64) {
	for len(s.leases) > 0 && s.leases[0].id <= through {
		l := s.leases[0]
		s.leases = slices.Delete(s.leases, 0, 1)
		c.lent -= l.end - l.next
		c.arena.Free([]arena.Extent{{Segment: l.segment, Offset: l.next, Size: l.end - l.next}})
	}
}

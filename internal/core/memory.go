package core

import (
	"context"
	"errors"
	"fmt"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Memory is the worker's arena, and those who wait for it.
type Memory struct {
	Limit         int64
	Waiting       int  // reservations that wait for the arena
	UnderPressure bool // they wait for an arena that cannot grow
	Starved       int  // of them, those for which Reclaim has nothing left

	// Reclaim, if set, frees some bytes of what gives way to passes, and reports whether it freed any.
	Reclaim func(bytes int64) bool
	// Reclaimable is the most that Reclaim could free.
	Reclaimable int64

	c        *Core
	arena    *arena.Arena
	segments map[uint32]*arena.Segment
	lent     int64 // to clients, as leases
}

// TryReserve reserves a space if it fits now, in one range if it can.
func (m *Memory) TryReserve(sp *Space) bool {
	for !m.place(sp) {
		if !m.mayReclaimFor(sp) || m.arena.Stats().Capacity < m.Limit || !m.Reclaim(sp.Span) {
			return false
		}
	}
	return true
}

// mayReclaimFor reports whether the space might fit once Reclaim has freed all that it can.
func (m *Memory) mayReclaimFor(sp *Space) bool {
	return m.Reclaim != nil && sp.Span <= m.Limit-m.Used()
}

func (m *Memory) place(sp *Space) bool {
	sp.placeTogether(arena.Extent{})
	if m.arena.TryReserve([]arena.Item{{Size: sp.Span}}, sp.Extents) {
		return true
	}
	sp.Extents = resize(sp.Extents, sp.tensors)
	return sp.tensors > 1 && m.arena.TryReserve(sp.items(), sp.Extents)
}

// ReserveAsync is the one way to wait for a space. The arena grows or spills if it can, and
// otherwise waits for room, unless noWait. done is called under the lock, even after cancel.
// If its error is empty, the space is reserved. Until then, the caller must leave the space alone.
func (m *Memory) ReserveAsync(sp *Space, noWait bool, done func(wire.Error)) (cancel context.CancelFunc) {
	m.Waiting++
	m.recallLeases()
	m.notePressure()
	reserve := m.arena.Reserve
	if noWait {
		reserve = m.arena.ReserveNow
	}
	sp.Extents = resize(sp.Extents, sp.tensors)
	var err error
	waitsForFrees := !noWait && sp.Span <= m.Limit
	reclaims := m.mayReclaimFor(sp) || waitsForFrees && m.Reclaim != nil
	starved := 0
	starve := func() {
		if waitsForFrees {
			starved = 1
			m.Starved++
		}
	}
	if !reclaims {
		starve()
	}
	return m.c.Go(func(ctx context.Context) {
		items := sp.items()
		if reclaims {
			if m.growOrReclaim(ctx, sp, items) {
				return
			}
			m.c.Do(starve)
		}
		err = reserve(ctx, items, sp.Extents)
	}, func() {
		m.Waiting--
		m.Starved -= starved
		m.notePressure()
		done(m.classify(sp, err))
	})
}

// growOrReclaim reserves a space if the arena can grow, or Reclaim can make room. It is called without the lock.
func (m *Memory) growOrReclaim(ctx context.Context, sp *Space, items []arena.Item) bool {
	for freed := true; freed; {
		err := m.arena.ReserveInMemory(ctx, items, sp.Extents)
		if err == nil || ctx.Err() != nil || errors.Is(err, arena.ErrTooLarge) {
			return err == nil
		}
		m.c.Do(func() { freed = m.Reclaim(sp.Span) })
	}
	return false
}

func (m *Memory) classify(sp *Space, err error) wire.Error {
	code := wire.NoMemory
	switch {
	case err == nil:
		return wire.Error{}
	case errors.Is(err, arena.ErrFull):
		return m.NoRoom(sp)
	case errors.Is(err, arena.ErrTooLarge):
		code = wire.TooLarge
	case errors.Is(err, context.Canceled):
		code = wire.Cancelled
	}
	return wire.Errorf(code, "worker %q: %v", m.c.Name, err)
}

// Free gives back space that is not the store's.
func (m *Memory) Free(extents ...arena.Extent) { m.arena.Free(extents) }

// CanHold reports whether so many bytes could ever be reserved together.
func (m *Memory) CanHold(bytes int64) bool { return bytes <= m.Limit || m.c.Arena.SpillDir != "" }

// Used returns how many bytes are reserved, not counting leases and what gives way to passes.
func (m *Memory) Used() int64 { return max(m.arena.Stats().Used-m.lent-m.Reclaimable, 0) }

// NoRoom is the error for a space that does not fit now. It names who holds the arena.
func (m *Memory) NoRoom(sp *Space) wire.Error {
	stats := m.arena.Stats()
	return wire.Errorf(wire.Full,
		"the arena of worker %q has no room for %s: %s of %s are in use, and the largest free run is %s; %s",
		m.c.Name, units.Size(sp.Span), units.Size(stats.Used), units.Size(stats.Limit),
		units.Size(stats.LargestFree), m.c.Holders.Top())
}

// Runs returns the bytes of a reserved space, with neighbours joined.
func (m *Memory) Runs(sp *Space) (runs [][]byte) {
	items, extents := sp.perTensor()
	for i, e := range extents {
		runs = m.appendRun(runs, e.Segment, e.Offset, items[i].Size)
	}
	return runs
}

// RunsOf is Runs for tensors that lie in this worker's arena.
func (m *Memory) RunsOf(tensors []bookkeeping.Descriptor) (runs [][]byte) {
	for i := range tensors {
		runs = m.appendRun(runs, tensors[i].Segment, tensors[i].Offset, tensors[i].Size)
	}
	return runs
}

func (m *Memory) appendRun(runs [][]byte, segment uint32, offset, size int64) [][]byte {
	if size == 0 {
		return runs
	}
	run := m.segments[segment].Bytes()[offset:][:size]
	if n := len(runs); n > 0 {
		if last := runs[n-1]; cap(last) > len(last) && &last[:len(last)+1][len(last)] == &run[0] {
			runs[n-1] = last[:len(last)+len(run)]
			return runs
		}
	}
	return append(runs, run)
}

// addSegment and retireSegment are called by the arena, without the lock.
func (m *Memory) addSegment(segment *arena.Segment) error {
	m.c.Pin(segment)
	size := units.Size(segment.Size())
	kind, summary := wire.KindResourceAllocationCompleted, "the arena grew by "+size
	if segment.Spilled {
		kind, summary = wire.KindDiagnosticFallbackApplied, "the arena is full, so a spill file takes up to "+size
	}
	m.c.Events.Note(kind, events.Say(summary, "segment", fmt.Sprint(segment.ID)))
	m.c.Do(func() { m.segments[segment.ID] = segment })
	return nil
}

func (m *Memory) retireSegment(segment *arena.Segment) {
	m.c.Do(func() {
		delete(m.segments, segment.ID)
		m.announceRetired(segmentKey{nil, segment.ID})
	})
	m.c.Unpin(segment)
}

func (m *Memory) announceRetired(key segmentKey) {
	announce := func(e *Endpoint) {
		if e.segments[key] != 0 {
			delete(e.segments, key)
			e.Tell(&wire.Retire{Source: key.source.linkID(), ID: key.id})
		}
	}
	for s := range m.c.sessions {
		announce(&s.Endpoint)
	}
	for _, p := range m.c.Peers.byLink {
		announce(&p.Endpoint)
	}
}

func (m *Memory) notePressure() {
	stats := m.arena.Stats()
	under := m.Waiting > 0 && (m.UnderPressure || stats.Capacity >= stats.Limit)
	if under == m.UnderPressure {
		return
	}
	m.UnderPressure = under
	kind, level := wire.KindResourceMemoryPressureCleared, "normal"
	if under {
		kind, level = wire.KindResourceMemoryPressureCrossed, "high"
	}
	use := fmt.Sprintf("%s of the arena's %s are in use", units.Size(stats.Used), units.Size(stats.Limit))
	m.c.Events.Note(kind, events.Say(use))
	m.c.Events.Note(wire.KindNodeResourcePressureChanged, events.Say(use, "pressure", level))
}

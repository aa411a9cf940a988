package weights

import (
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// growthTimeout is how long a wait for the arena may be put down to its growing.
const growthTimeout = 2 * time.Second

func (f *Feature) heldByOthers(w *file) bool {
	return slices.ContainsFunc(f.c.Holds.Counts(f.c.Holds.IDs(w.held)), func(holds int) bool { return holds > 1 })
}

// evictable lists the pulled copies that nobody holds, least recently asked for first.
func (f *Feature) evictable() (idle []*file, bytes int64) {
	for _, w := range f.files {
		if w.from != "" && !f.heldByOthers(w) {
			idle = append(idle, w)
			bytes += w.size()
		}
	}
	slices.SortFunc(idle, func(a, b *file) int { return a.asked.Compare(b.asked) })
	return idle, bytes
}

// evict evicts copies until they add up to some bytes, and reports whether there was any.
func (f *Feature) evict(bytes int64, why string) (evicted bool) {
	if bytes <= 0 {
		return false
	}
	idle, _ := f.evictable()
	for i := 0; i < len(idle) && bytes > 0; i++ {
		w := idle[i]
		f.evictions++
		f.c.Events.Note(wire.KindWeightsEvicted, events.Say("evicted "+units.Size(w.size())+" "+why, "hash", w.hash))
		bytes -= w.size()
		f.remove(w, wire.Error{})
	}
	return len(idle) > 0
}

func (f *Feature) evictForArena() bool { return f.evict(1, "to make room in the arena") }
func (f *Feature) evictToBudget()      { f.evict(f.used-f.budget, "to keep within the budget") }

// charge takes room in the budget for a pull. It evicts nothing unless that is enough.
func (f *Feature) charge(hash string, size int64) error {
	if size > f.budget {
		return wire.Errorf(wire.TooLarge,
			"weights %s take %s, and the cache of worker %q holds at most %s; raise --cache",
			brief(hash), units.Size(size), f.c.Name, units.Size(f.budget))
	}
	if _, idle := f.evictable(); f.used-idle > f.budget-size {
		return wire.Errorf(wire.Full, "the cache of worker %q has no room for the %s of weights %s: "+
			"%s of its %s are copies that are held or on their way; %s",
			f.c.Name, units.Size(size), brief(hash), units.Size(f.used-idle), units.Size(f.budget), f.c.Holders.Top())
	}
	f.evict(f.used+size-f.budget, "for weights "+brief(hash))
	f.used += size
	return nil
}

// SetBudget changes the budget. Copies above it go as soon as nobody holds them. It takes the lock.
func (f *Feature) SetBudget(budget int64) {
	f.c.Do(func() {
		f.budget = budget
		f.evictToBudget()
	})
}

// Step only watches for a reason to evict.
func (f *Feature) Step() bool {
	waiting := f.c.Memory.Waiting > 0
	if !waiting {
		f.arenaWait = 0
	}
	if f.used > 0 && !f.trimming && (waiting || f.used > f.budget) {
		f.trimming = true
		f.c.After(tick, f.trim)
	}
	return false
}

// trim gives up idle copies that are above the budget, or that keep something out of the arena.
func (f *Feature) trim() {
	f.trimming = false
	f.arenaWait += tick
	f.evictToBudget()
	if f.c.Memory.Waiting > 0 && (f.c.Memory.UnderPressure || f.arenaWait > growthTimeout) {
		f.evictForArena()
	}
}

// Used returns the bytes of the budget that weights take.
func (f *Feature) Used() int64 { return f.used }

// Oldest returns when the copy that EvictOldest would evict was last asked for, or false if there is none.
func (f *Feature) Oldest() (time.Time, bool) {
	idle, _ := f.evictable()
	if len(idle) == 0 {
		return time.Time{}, false
	}
	return idle[0].asked, true
}

// EvictOldest makes room in the budget for what shares it.
func (f *Feature) EvictOldest() { f.evict(1, "to keep within the budget") }

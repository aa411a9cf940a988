package cache

import "time"

// tick is how often the cache looks again while what it should evict is being read.
const tick = 50 * time.Millisecond

// maxOverhead bounds the heap of entries that are too small for the budget to.
func (f *Feature) maxOverhead() int64 { return max(512<<20, f.c.Memory.Limit/16) }

func (f *Feature) overBudget() bool { return f.used+f.config.Weights.Used() > f.config.Budget }

// Step evicts, so that a request has taken its holds by then.
func (f *Feature) Step() bool {
	if f.overhead == 0 {
		return false
	}
	grown := f.grown
	if grown {
		f.grown = false
		f.trim()
	}
	if !f.ticking && f.recent.Len()+f.disk.waiting.Len() > 0 && (f.c.Memory.Starved > 0 || f.overBudget()) {
		f.ticking = true
		f.c.After(tick, func() {
			f.ticking, f.grown = false, true
			if f.c.Memory.Starved > 0 {
				f.reclaim(f.c.Memory.Limit)
			}
		})
	}
	return grown
}

// coldest returns the least recently used entry that nobody reads, or nil.
// Those that it passes over become the most recent, and keep their order.
func (f *Feature) coldest() *entry {
	for range f.recent.Len() {
		e := f.recent.Front().Value
		if !f.isRead(e) {
			return e
		}
		f.touch(e)
	}
	return nil
}

// trim brings the entries and the weights within the budget.
func (f *Feature) trim() {
	tooMany := func() bool { return f.overhead > f.maxOverhead() }
	for tooMany() && f.disk.files.Len() > 0 {
		f.disk.dropOldest()
	}
	if !f.overBudget() && !tooMany() {
		return
	}
	defer f.disk.write()
	weights := f.config.Weights
	oldest, hasWeights := weights.Oldest()
	for f.overBudget() || tooMany() {
		switch e := f.coldest(); {
		case hasWeights && f.overBudget() && (e == nil || oldest.UnixNano() < e.used):
			weights.EvictOldest()
			oldest, hasWeights = weights.Oldest()
		case e == nil:
			return
		default:
			e.cache.status.Evictions++
			if tooMany() || e.saved != nil || !f.disk.enqueue(e) {
				f.unload(e)
			}
		}
	}
}

// reclaim frees so many bytes for a pass, which must not wait for the disk. It reports whether it freed any.
func (f *Feature) reclaim(bytes int64) bool {
	var freed int64
	for e := range f.disk.waiting.All() {
		if freed >= bytes {
			return true
		}
		freed += e.size()
		f.unload(e)
	}
	for freed < bytes {
		e := f.coldest()
		if e == nil {
			break
		}
		freed += e.size()
		e.cache.status.Evictions++
		f.unload(e)
	}
	return freed > 0
}

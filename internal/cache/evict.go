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

// coldest yields the recent entries that nobody reads, least recently used first. The caller must
// evict each, or stop. Those that are being read become the most recent, and keep their order.
func (f *Feature) coldest(yield func(*entry) bool) {
	for read := 0; read < f.recent.Len(); {
		e := f.recent.Front().Value
		if f.isRead(e) {
			f.touch(e)
			read++
		} else if !yield(e) {
			return
		}
	}
}

// trim brings the entries and the weights within the budget.
func (f *Feature) trim() {
	for f.overhead > f.maxOverhead() && f.disk.files.Len() > 0 {
		f.disk.dropOldest()
	}
	if !f.overBudget() && f.overhead <= f.maxOverhead() {
		return
	}
	weights := f.config.Weights
	oldest, hasWeights := weights.Oldest()
	for e := range f.coldest {
		for hasWeights && oldest.UnixNano() < e.used && f.overBudget() {
			weights.EvictOldest()
			oldest, hasWeights = weights.Oldest()
		}
		tooMany := f.overhead > f.maxOverhead()
		if !f.overBudget() && !tooMany {
			break
		}
		e.cache.status.Evictions++
		if tooMany || e.saved != nil || !f.disk.enqueue(e) {
			f.unload(e)
		}
	}
	for hasWeights && f.overBudget() {
		weights.EvictOldest()
		_, hasWeights = weights.Oldest()
	}
	f.disk.write()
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
	for e := range f.coldest {
		if freed >= bytes {
			break
		}
		freed += e.size()
		e.cache.status.Evictions++
		f.unload(e)
	}
	return freed > 0
}

package arena

import "time"

// The methods in this file need a.mu.

// lookAhead asks for another segment once little is free, so that no request
// waits while it is prefaulted and pinned. span is what was just reserved.
func (a *Arena) lookAhead(span int64) {
	if !a.config.GrowAhead || a.job != nil || a.queue.head != nil {
		return
	}
	standard := a.limits.standard
	if a.memory.freeBytes() >= max(a.spare(), min(span, standard)) || a.memory.size()+standard > a.limits.capacity {
		return
	}
	if time.Now().After(a.noGrowthUntil) {
		a.start(&job{sizes: []int64{standard}})
	}
}

// spare returns how much the arena tries to keep free.
func (a *Arena) spare() int64 {
	if a.config.GrowAhead {
		return a.limits.standard / 4
	}
	return 0
}

// isSpare reports whether an empty region is one that lookAhead would bring
// straight back.
func (a *Arena) isSpare(r *region) bool {
	return r.size == a.limits.standard && a.memory.freeBytes()-r.size < a.spare()
}

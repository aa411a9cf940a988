package lobby

import (
	"sync"
	"time"
)

// Tally counts by address, afresh each minute or when it has too many addresses. It is safe for concurrent use.
type Tally struct {
	mu     sync.Mutex
	since  time.Time
	counts map[string]int
}

// Add adds to an address's count, and returns the sum. Adding zero stores nothing.
func (t *Tally) Add(address string, more int, now time.Time) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now.Sub(t.since) >= time.Minute || len(t.counts) > 1<<16 {
		t.since, t.counts = now, make(map[string]int)
	}
	if more > 0 {
		t.counts[address] += more
	}
	return t.counts[address]
}

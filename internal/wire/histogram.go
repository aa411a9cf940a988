package wire

import (
	"math/bits"
	"time"
)

// Histogram counts durations in buckets whose bounds double from 8 µs to 67 s.
type Histogram struct {
	// Counts has one element for each bucket, and a last one for longer durations.
	Counts [25]uint64
	Sum    time.Duration
}

const firstBound = 8 * time.Microsecond

// Bound returns the longest duration that bucket i counts.
func (*Histogram) Bound(i int) time.Duration { return firstBound << i }

// Observe counts a duration n times.
func (h *Histogram) Observe(d time.Duration, n int) {
	bucket := bits.Len64(uint64(max(d-1, 0) / firstBound))
	h.Counts[min(bucket, len(h.Counts)-1)] += uint64(n)
	h.Sum += d * time.Duration(n)
}

// Latencies are a worker's histograms. All but the last count passes.
type Latencies struct {
	Stage Histogram // from a send's arrival until its bytes are in the arena
	Queue Histogram // from entering a channel until a consumer takes it
	Done  Histogram // from a send's arrival until its end at a channel
	Lock  Histogram // from taking the worker's lock until letting it go
}

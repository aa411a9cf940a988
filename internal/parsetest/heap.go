// Package parsetest has what the tests of several parsers share.
package parsetest

import (
	"runtime"
	"testing"
)

// slack covers buffers of a fixed size, and what other goroutines allocate meanwhile.
const slack = 256 << 10

// BoundHeap fails the test if parse allocates more than about limit bytes in all.
// No other test may run beside it.
func BoundHeap(t testing.TB, limit int, parse func()) {
	t.Helper()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	parse()
	runtime.ReadMemStats(&after)
	if used := after.TotalAlloc - before.TotalAlloc; used > uint64(limit)+slack {
		t.Fatalf("parsing allocated %d bytes, and may take %d", used, limit+slack)
	}
}

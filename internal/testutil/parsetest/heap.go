// Package parsetest has what the tests of several parsers share.
package parsetest

import (
	"bytes"
	"runtime"
	"runtime/metrics"
	"testing"
)

// slack covers buffers of a fixed size, and what other goroutines allocate meanwhile.
const slack = 256 << 10

// BoundHeap fails the test if parse allocates more than about limit bytes in all.
// It may call parse twice, and no other test may run beside it.
func BoundHeap(t testing.TB, limit int, parse func()) {
	t.Helper()
	start := roughlyAllocated()
	parse()
	if roughlyAllocated()-start <= uint64(limit)+slack {
		return
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	parse()
	runtime.ReadMemStats(&after)
	if used := after.TotalAlloc - before.TotalAlloc; used > uint64(limit)+slack {
		t.Fatalf("parsing allocated %d bytes, and may take %d", used, limit+slack)
	}
}

// roughlyAllocated counts small objects late. Unlike the exact figure, it does not stop the world.
func roughlyAllocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// YAMLHeap is what reading a YAML file may allocate. Only aliases can make that
// more than a multiple of its size.
func YAMLHeap(source []byte) int {
	if bytes.IndexByte(source, '*') >= 0 {
		return 1 << 30
	}
	return 1<<20 + 4096*len(source)
}

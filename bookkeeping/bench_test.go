package bookkeeping

import (
	"fmt"
	"slices"
	"sync"
	"testing"
)

const batchLen = 256

// benchStore runs bench on an empty store and on one with a million tensors.
func benchStore(b *testing.B, bench func(b *testing.B, s *Store, h Holder)) {
	for _, live := range []int{0, 1_000_000} {
		b.Run(fmt.Sprintf("live=%d", live), func(b *testing.B) {
			s := New()
			others, descs := s.NewHolder("others"), batch(1000)
			for s.Len() < live {
				s.Put(others, epoch, descs)
			}
			b.ReportAllocs()
			bench(b, s, s.NewHolder("bench"))
			reportPerTensor(b)
		})
	}
}

func reportPerTensor(b *testing.B) {
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N)/batchLen, "ns/tensor")
}

// BenchmarkHoldRelease takes 256 holds and drops them, locking once for each.
func BenchmarkHoldRelease(b *testing.B) {
	benchStore(b, func(b *testing.B, s *Store, h Holder) {
		var mu sync.Mutex
		ids := slices.Clone(s.IDs(s.Put(h, epoch, batch(batchLen, 1, 4096))))
		for b.Loop() {
			mu.Lock()
			hold := s.Hold(h, epoch, ids)
			mu.Unlock()
			mu.Lock()
			s.Release(hold, nil)
			mu.Unlock()
		}
	})
}

// BenchmarkHoldReleaseLockedMap is the baseline: the same counting in a Go map,
// without a record of who holds what.
func BenchmarkHoldReleaseLockedMap(b *testing.B) {
	for _, perLock := range []int{batchLen, 1} {
		b.Run(fmt.Sprintf("tensorsPerLock=%d", perLock), func(b *testing.B) {
			var mu sync.Mutex
			counts := make(map[ID]*int)
			for id := range ID(batchLen) {
				counts[id] = new(int)
			}
			add := func(delta int) {
				for first := 0; first < batchLen; first += perLock {
					mu.Lock()
					for id := first; id < first+perLock; id++ {
						*counts[ID(id)] += delta
					}
					mu.Unlock()
				}
			}
			for b.Loop() {
				add(1)
				add(-1)
			}
			reportPerTensor(b)
		})
	}
}

// BenchmarkPutHoldRelease is the whole life of 256 tensors with one reader.
func BenchmarkPutHoldRelease(b *testing.B) {
	benchStore(b, func(b *testing.B, s *Store, h Holder) {
		descs := batch(batchLen, 1, 4096)
		var freed []Freed
		for b.Loop() {
			safety := s.Put(h, epoch, descs)
			delivery := s.Hold(h, epoch, s.IDs(safety))
			freed = s.Release(delivery, s.Release(safety, freed[:0]))
		}
	})
}

func BenchmarkStampDescribe(b *testing.B) {
	benchStore(b, func(b *testing.B, s *Store, h Holder) {
		ids, at := s.IDs(s.Put(h, epoch, batch(batchLen, 1, 4096))), make([]Location, batchLen)
		var into Descriptors
		for b.Loop() {
			s.Stamp(ids, at)
			s.Describe(ids, &into)
		}
	})
}

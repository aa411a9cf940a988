package arena

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const aheadSegment = 1 << 20

func growingAhead(t *testing.T, onAdd func(*Segment) error) *Arena {
	a, err := New(Config{Capacity: 2 * aheadSegment, SegmentSize: aheadSegment, GrowAhead: true, RetireAfter: 200 * time.Millisecond, OnAdd: onAdd})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	return a
}

func takeEighths(t *testing.T, a *Arena, n int) []Extent {
	out := make([]Extent, n)
	for i := range out {
		require.True(t, a.TryReserve([]Item{{Size: aheadSegment / 8}}, out[i:i+1]))
	}
	return out
}

func TestASegmentIsReadyBeforeItIsNeeded(t *testing.T) {
	a := growingAhead(t, nil)
	segments := func(n int) func() bool { return func() bool { return a.Stats().Segments == n } }
	taken := takeEighths(t, a, 6)
	require.Never(t, segments(2), 50*time.Millisecond, time.Millisecond)

	taken = append(taken, takeEighths(t, a, 1)...)
	require.Eventually(t, segments(2), 10*time.Second, time.Millisecond)
	require.Never(t, segments(1), 400*time.Millisecond, time.Millisecond, "the spare stays while it is one")

	taken = append(taken, takeEighths(t, a, 9)...)
	require.Never(t, segments(3), 50*time.Millisecond, time.Millisecond, "the capacity binds")
	a.Free(taken)
	require.Eventually(t, segments(1), 10*time.Second, time.Millisecond)
}

func TestFailedGrowthAheadIsNotRepeatedAtOnce(t *testing.T) {
	var attempts atomic.Int32
	a := growingAhead(t, func(s *Segment) error {
		if s.ID > 1 {
			attempts.Add(1)
			return errors.New("no")
		}
		return nil
	})
	a.config.RetireAfter = time.Hour
	takeEighths(t, a, 7)
	require.Eventually(t, func() bool { return attempts.Load() == 1 }, 10*time.Second, time.Millisecond)
	require.Never(t, func() bool {
		out := make([]Extent, 1)
		if a.TryReserve([]Item{{Size: 64}}, out) {
			a.Free(out)
		}
		return attempts.Load() > 1
	}, 100*time.Millisecond, time.Millisecond)
}

func TestASmallFirstSegmentDoublesAndIsAllThatStays(t *testing.T) {
	const first = aheadSegment / 8
	added := make(chan int64, 16)
	a, err := New(Config{
		Capacity: 3 * aheadSegment, SegmentSize: aheadSegment, FirstSegment: first, GrowAhead: true,
		RetireAfter: 50 * time.Millisecond,
		OnAdd:       func(s *Segment) error { added <- s.Size(); return nil },
	})
	require.NoError(t, err)
	defer func() { require.NoError(t, a.Close()) }()
	taken := make([]Extent, 24)
	for i := range taken {
		require.NoError(t, a.Reserve(t.Context(), []Item{{Size: first}}, taken[i:i+1]))
	}
	for _, size := range []int64{first, first, 2 * first, 4 * first, 8 * first, 8 * first} {
		require.Equal(t, size, <-added)
	}
	a.Free(taken)
	require.Eventually(t, func() bool { return a.Stats().Capacity == first }, 10*time.Second, time.Millisecond)
}

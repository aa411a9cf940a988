package arena

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFullArena(t *testing.T) {
	inBubble(t, Config{Capacity: 4 * kib}, func(t *testing.T, f *fixture) {
		held := f.must(kib, kib, 2*kib)
		assert.Nil(t, f.try(1))
		_, err := f.now(kib)
		require.ErrorIs(t, err, ErrFull)
		assert.ErrorContains(t, err, "need 1.0 KiB, but 4.0 KiB of 4.0 KiB is in use")
		assert.Zero(t, f.Stats().Waiters)

		first, second := f.start(kib), f.start(kib)
		sleep(time.Hour)
		assert.Equal(t, 2, f.Stats().Waiters)

		f.Free(held[1:2])
		require.NoError(t, first.ended(t))
		assert.Equal(t, held[1:2], first.out)
		assert.True(t, second.waits())
		f.Free(held[:1])
		require.NoError(t, second.ended(t))
		assert.Zero(t, f.Stats().Waiters)
	})
}

func TestCancellation(t *testing.T) {
	inBubble(t, Config{Capacity: kib}, func(t *testing.T, f *fixture) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		assert.Equal(t, context.Canceled, f.Reserve(ctx, sized(1), make([]Extent, 1)))

		// The grant lands before the cancelled waiter has withdrawn.
		for range 100 {
			held := f.must(kib)
			c := f.start(kib)
			f.mu.Lock()
			c.cancel()
			f.release(held[0])
			f.review()
			f.mu.Unlock()
			if err := c.ended(t); err == nil {
				f.Free(c.out)
			} else {
				require.Equal(t, context.Canceled, err)
			}
			require.Zero(t, f.Stats().Used)
		}
	})
}

func TestClose(t *testing.T) {
	inBubble(t, Config{Capacity: kib}, func(t *testing.T, f *fixture) {
		held := f.must(kib)
		c := f.start(1)
		require.NoError(t, f.Close())
		assert.ErrorIs(t, c.ended(t), ErrClosed)
		f.Free(held)
		assert.Nil(t, f.try(1))
		_, err := f.now(1)
		assert.ErrorIs(t, err, ErrClosed)
		assert.Equal(t, Stats{Limit: kib}, f.Stats())
	})
}

func TestSmallDoesNotWaitBehindLarge(t *testing.T) {
	inBubble(t, Config{Capacity: 4 * kib}, func(t *testing.T, f *fixture) {
		held := f.must(3*kib, kib)
		large, small := f.start(4*kib), f.start(kib)
		f.Free(held[1:])
		require.NoError(t, small.ended(t))
		f.Free(small.out)
		for range 100 {
			out := f.try(kib)
			require.NotNil(t, out)
			f.Free(out)
			sleep(time.Second)
		}
		assert.True(t, large.waits())
	})
}

func TestSmallDoesNotStarveLarge(t *testing.T) {
	for name, segment := range map[string]int64{"one segment": 4 * kib, "needs growth": kib} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, Config{Capacity: 4 * kib, SegmentSize: segment}, func(t *testing.T, f *fixture) {
				old := f.must(kib)
				large := f.start(4 * kib)
				overtaker := f.must(kib)
				f.Free(old)

				assert.Nil(t, f.try(1))
				_, err := f.now(1)
				assert.ErrorIs(t, err, ErrFull)
				late := f.start(1)
				assert.True(t, late.waits())

				f.Free(overtaker)
				require.NoError(t, large.ended(t))
				f.Free(large.out)
				assert.NoError(t, late.ended(t))
			})
		})
	}
}

func TestOvertakingResumesWhenLargeIsCancelled(t *testing.T) {
	inBubble(t, Config{Capacity: 4 * kib}, func(t *testing.T, f *fixture) {
		old := f.must(kib)
		large := f.start(4 * kib)
		f.must(kib)
		f.Free(old)
		first, second := f.start(kib), f.start(kib)
		require.True(t, first.waits())
		large.cancel()
		assert.NoError(t, first.ended(t))
		assert.NoError(t, second.ended(t))
	})
}

func TestTheBlockOnOvertakingDoubles(t *testing.T) {
	inBubble(t, Config{Capacity: 4 * kib}, func(t *testing.T, f *fixture) {
		old := f.must(kib)
		large := f.start(4 * kib)
		overtaker := f.must(kib)
		for _, timeout := range []time.Duration{250 * time.Millisecond, 500 * time.Millisecond, time.Second} {
			f.Free(old)
			small := f.start(kib)
			sleep(timeout - 1)
			require.True(t, small.waits())
			sleep(1)
			require.NoError(t, small.ended(t))
			old, overtaker = overtaker, small.out
		}
		f.Free(slices.Concat(old, overtaker))
		assert.NoError(t, large.ended(t))
	})
}

func TestCrowdIsNotScannedAtEveryFree(t *testing.T) {
	const crowd = maxWaste + 100
	inBubble(t, Config{Capacity: 2 * Align}, func(t *testing.T, f *fixture) {
		held := f.must(Align)
		calls := make([]*call, crowd)
		for i := range calls {
			calls[i] = f.start(2 * Align)
		}
		for _, c := range calls {
			f.Free(held)
			require.NoError(t, c.ended(t))
			require.False(t, f.pause.armed, "a review went through the whole queue")
			held = c.out
		}
	})
}

func TestHugeWaiterIsNotRehearsedAtEveryFree(t *testing.T) {
	const n = 20_000
	inBubble(t, Config{Capacity: 4 * n * Align}, func(t *testing.T, f *fixture) {
		// The holes add up to enough, but the first item takes the only one
		// that suits the last.
		pins := f.must(slices.Repeat([]int64{Align}, 4*n)...)
		f.Free(pins[:2])
		for i := 3; i < 3*n; i += 2 {
			f.Free(pins[i : i+1])
		}
		huge := f.start(append(slices.Repeat([]int64{Align}, n), 2*Align)...)

		wasted := func() (steps int) { // since the last call
			f.mu.Lock()
			defer f.mu.Unlock()
			steps, f.queue.Front().Value.undone = f.queue.Front().Value.undone, 0
			return steps
		}
		require.Equal(t, n, wasted())
		for i := 3*n + 1; i < 3*n+200; i += 2 {
			f.Free(pins[i : i+1])
		}
		f.Free(pins[4*n-2:])
		assert.Zero(t, wasted())
		assert.True(t, huge.waits())

		sleep(100 * time.Millisecond)
		assert.NoError(t, huge.ended(t), "the review that was put off must follow")
	})
}

package arena

import (
	"context"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/shm"
)

func TestGrowth(t *testing.T) {
	for name, c := range map[string]struct {
		request, added []int64
		retired        []uint32
	}{
		"standard segments":          {request: []int64{3000, 3000, 3000}, added: []int64{4096, 4096}},
		"the last reaches the cap":   {request: []int64{4096, 4096, 4096, 1000}, added: []int64{4096, 4096, 1712}},
		"a segment of its own":       {request: []int64{64, 5000}, added: []int64{5056}},
		"an empty segment gives way": {request: []int64{12000}, added: []int64{12032}, retired: []uint32{1}},
		"one segment for all":        {request: []int64{3200, 3200, 3200, 3200}, added: []int64{12800}, retired: []uint32{1}},
	} {
		t.Run(name, func(t *testing.T) {
			f := open(t, Config{Capacity: 14000, SegmentSize: 4096})
			assert.Nil(t, f.try(c.request...))
			for range 3 { // repeating the request changes nothing more
				f.Free(f.must(c.request...))
				added, retired := f.history()
				assert.Equal(t, c.added, added[1:])
				assert.Equal(t, c.retired, retired)
			}
		})
	}
}

// slowGrowth runs a test in which each new segment takes a second.
func slowGrowth(t *testing.T, c Config, test func(*testing.T, *fixture)) {
	c.OnAdd = func(*Segment) error {
		time.Sleep(time.Second)
		return nil
	}
	inBubble(t, c, test)
}

func TestOthersGoOnDuringGrowth(t *testing.T) {
	slowGrowth(t, Config{Capacity: 16 * kib, SegmentSize: 4 * kib, SpillDir: t.TempDir()}, func(t *testing.T, f *fixture) {
		held := f.must(4 * kib)
		large, small := f.start(8*kib), f.start(kib)
		f.Free(held)
		require.NoError(t, small.ended(t))
		assert.NotNil(t, f.try(kib))
		assert.True(t, large.waits())

		sleep(time.Second)
		require.NoError(t, large.ended(t))
		assert.Zero(t, f.Stats().Spilled, "slow growth is no reason to spill")
	})
}

func TestWaitersShareOneGrowth(t *testing.T) {
	slowGrowth(t, Config{SegmentSize: 4 * kib}, func(t *testing.T, f *fixture) {
		f.must(4 * kib)
		calls := []*call{f.start(kib), f.start(kib), f.start(kib)}
		sleep(time.Second)
		for _, c := range calls {
			assert.NoError(t, c.ended(t))
		}
		assert.Equal(t, 2, f.Stats().Segments)
	})
}

func TestCancelStopsGrowth(t *testing.T) {
	slowGrowth(t, Config{SegmentSize: kib}, func(t *testing.T, f *fixture) {
		c := f.start(kib, kib, kib, kib)
		c.cancel()
		assert.ErrorIs(t, c.ended(t), context.Canceled)
		sleep(10 * time.Second)
		assert.Equal(t, 2, f.Stats().Segments)
		assert.Zero(t, f.Stats().Used)
	})
}

func TestCloseDuringGrowth(t *testing.T) {
	slowGrowth(t, Config{SegmentSize: kib}, func(t *testing.T, f *fixture) {
		c := f.start(2 * kib)
		require.NoError(t, f.Close())
		assert.ErrorIs(t, c.ended(t), ErrClosed)
		_, retired := f.history()
		assert.Equal(t, []uint32{1, 2}, retired)
	})
}

func TestGrowthFails(t *testing.T) {
	refuseMemory := func(s *Segment) error {
		if s.Spilled {
			return nil
		}
		return assert.AnError
	}
	t.Run("with the hook's error", func(t *testing.T) {
		f := open(t, Config{SegmentSize: kib, OnAdd: refuseMemory})
		assert.ErrorIs(t, f.Reserve(t.Context(), sized(kib, kib), make([]Extent, 2)), assert.AnError)
		assert.NotNil(t, f.try(kib))
	})
	t.Run("for lack of memory", func(t *testing.T) {
		_, err := open(t, Config{Capacity: 1 << 61, SegmentSize: kib}).now(1 << 60)
		assert.ErrorIs(t, err, shm.ErrNoMemory)
	})
	t.Run("and spills at once", func(t *testing.T) {
		inBubble(t, Config{SegmentSize: kib, OnAdd: refuseMemory, SpillDir: t.TempDir()}, func(t *testing.T, f *fixture) {
			c := f.start(2 * kib)
			require.NoError(t, c.ended(t))
			assert.EqualValues(t, 3, c.out[0].Segment, "the refused segment has used up an id")
			assert.EqualValues(t, 2*kib, f.Stats().Spilled)
		})
	})
}

// watch maps a segment as another process would, and marks its first byte.
func (f *fixture) watch(id uint32) []byte {
	s := f.segment(id)
	m, err := shm.Map(s.File(false), s.Size(), false)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { assert.NoError(f.t, m.Close()) })
	s.Bytes()[0] = 1
	return m.Bytes()
}

func TestIdleSegmentsAreRetired(t *testing.T) {
	inBubble(t, Config{SegmentSize: 4 * kib, RetireAfter: time.Minute}, func(t *testing.T, f *fixture) {
		held := f.must(4*kib, 4*kib, 4*kib, 4*kib)
		f.Free(held[:2])
		second := f.watch(2)
		sleep(time.Minute - 1)
		f.Free(held[2:3])
		assert.Equal(t, 4, f.Stats().Segments)

		sleep(1)
		_, retired := f.history()
		assert.Equal(t, []uint32{2}, retired)
		assert.Zero(t, second[0], "its pages must be gone")

		sleep(time.Hour)
		_, retired = f.history()
		assert.Equal(t, []uint32{2, 3}, retired, "the first is kept and the last is in use")
		f.mu.Lock()
		assert.False(t, f.idle.armed, "nothing is left to wait for")
		f.mu.Unlock()
		assert.EqualValues(t, 5, f.must(4*kib, 4*kib)[1].Segment)

		last := f.watch(4)
		require.NoError(t, f.Close())
		assert.EqualValues(t, 1, last[0], "Close must not punch")
	})
}

func TestIdleArenaReturnsToOneStandardSegment(t *testing.T) {
	inBubble(t, Config{Capacity: 16 * kib, SegmentSize: 4 * kib}, func(t *testing.T, f *fixture) {
		f.Free(f.must(16 * kib))
		sleep(time.Hour)
		added, retired := f.history()
		assert.Equal(t, []int64{4 * kib, 16 * kib, 4 * kib}, added)
		assert.Equal(t, []uint32{1, 2}, retired)
	})
}

func TestSpill(t *testing.T) {
	dir := t.TempDir()
	inBubble(t, Config{Capacity: 4 * kib, SpillDir: dir}, func(t *testing.T, f *fixture) {
		f.must(4 * kib)
		var spilled []Extent
		for range 3 { // a file with room does not shorten the wait
			c := f.start(kib)
			sleep(DefaultSpillAfter - 1)
			require.True(t, c.waits())
			sleep(1)
			require.NoError(t, c.ended(t))
			spilled = append(spilled, c.out...)
		}
		assert.Nil(t, f.try(1))
		spilled = append(spilled, f.must(kib)...)
		assert.Equal(t, []Extent{{2, 0, kib}, {2, kib, kib}, {2, 2 * kib, kib}, {2, 3 * kib, kib}}, spilled)
		assert.True(t, f.segment(2).Spilled)
		assert.Equal(t, Stats{Limit: 4 * kib, Capacity: 4 * kib, Used: 4 * kib, Spilled: 4 * kib, Segments: 1}, f.Stats())

		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.Empty(t, entries)

		slices.Reverse(spilled)
		f.Free(spilled)
		synctest.Wait()
		assert.Nil(t, f.segment(2))
		assert.Zero(t, f.Stats().Spilled)
	})
}

func TestOversizeSpillsAtOnce(t *testing.T) {
	inBubble(t, Config{Capacity: kib, SpillDir: t.TempDir()}, func(t *testing.T, f *fixture) {
		require.NoError(t, f.start(minSpillFile, 1).ended(t))
		assert.EqualValues(t, minSpillFile+Align, f.Stats().Spilled)

		err := f.start(1 << 60).ended(t)
		assert.ErrorIs(t, err, syscall.ENOSPC)
		assert.ErrorContains(t, err, "1.0 EiB")
	})
}

func TestUnwantedSpillFileIsRetired(t *testing.T) {
	slowGrowth(t, Config{Capacity: kib, SpillDir: t.TempDir()}, func(t *testing.T, f *fixture) {
		held := f.must(kib)
		c := f.start(kib)
		sleep(DefaultSpillAfter)
		f.Free(held)
		require.NoError(t, c.ended(t))
		assert.Equal(t, held, c.out)
		sleep(time.Second)
		_, retired := f.history()
		assert.Equal(t, []uint32{2}, retired)
	})
}

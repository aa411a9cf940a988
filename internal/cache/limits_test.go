package cache_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// putSized puts entries that each have one tensor of the given name and size.
func (w *worker) putSized(keys [][]byte, name string, size int64) error {
	pass := coretest.Pass("", 1)
	for i := range keys {
		pass.Table.AddName(fmt.Sprint(i, "/", name))
		pass.Table.AddSpec(tensor.U8, []int64{size}, 0)
	}
	pass.Enclosed = wire.Append(nil, &wire.CachePut{Cache: "m", Keys: keys, Sent: slices.Repeat([]byte{1}, len(keys))})
	return w.client.TrySend(pass)
}

// oneHost returns two workers of one host, which know of each other's cache.
func oneHost(s *coretest.Script, dir string) (a, b *worker) {
	a, b = newWorker(s, "a", dir, "b"), newWorker(s, "b", "", "a")
	a.beside, b.beside = b, a
	s.Link(a.Worker.Worker, b.Worker.Worker)
	require.Zero(s, a.match("a")+b.match("a"))
	return a, b
}

func TestAnEntryAboveTheBudgetEvictsNoOther(t *testing.T) {
	for _, dir := range []string{"", t.TempDir()} {
		coretest.Run(t, func(s *coretest.Script) {
			w := newWorker(s, "a", dir)
			defer w.caches.Close()
			w.put(1, "ab")
			require.NoError(t, w.putSized(keysOf("X"), "x", budget+64))
			require.Equal(t, 2, w.match("ab"))
			require.Zero(t, w.match("X"), "no get could bring it back")
		})
	}
}

func TestWhatCannotFitEvenWithoutTheEntriesEvictsNone(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		w := newWorker(s, "a", "")
		w.client.Send(coretest.Pass(w.At("in"), 1, coretest.ArenaSize-8<<10))
		w.put(2, "ab")
		require.ErrorIs(t, w.putSized(keysOf("WXYZ"), "x", 4<<10), wire.Full)
		require.Equal(t, 2, w.match("ab"))
		require.ErrorIs(t, w.client.TrySend(coretest.Pass(w.At("other"), 3, 16<<10)), wire.Full)
		s.Sleep(time.Second)
		require.Equal(t, 2, w.match("ab"))
		require.NoError(t, w.client.TrySend(coretest.Pass(w.At("other"), 3, 8<<10)))
	})
}

// Graphs hold their requests back by this figure.
func TestEntriesLeaveTheRoomForPassesAsItWas(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		w := newWorker(s, "a", "")
		w.client.Send(coretest.Pass(w.At("in"), 1, 4096))
		w.put(2, large)
		var used int64
		w.Do(func() { used = w.Memory.Used() })
		require.EqualValues(t, 4096, used)
	})
}

func TestAClearDoesNotPassOverAWorkerThatWasSilent(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := oneHost(s, "")
		b.put(1, "a")
		b.Stopped = true
		a.call(wire.CacheMatch, "a")
		s.Sleep(1100 * time.Millisecond)
		cleared := a.call(wire.CacheClear, "")
		s.Sleep(1100 * time.Millisecond)
		require.ErrorIs(t, cleared.Err(), wire.Unreachable)
		b.Stopped = false
		s.Settle()
		require.Zero(t, b.match("a"))
	})
}

func TestAGetHoldsNoMoreThanItCanDeliver(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := oneHost(s, "")
		require.NoError(t, a.putSized(keysOf("a"), strings.Repeat("x", 4000), 64))
		b.call(wire.CacheGet, "a")
		var entry bookkeeping.ID
		a.Do(func() { // b's delivery is the last thing that a has numbered
			entry = a.Holds.IDs(a.Peer(b.Worker.Worker).Delivered(a.NextID() - 1))[0]
		})
		most := 0
		core.Add(a.Core, &nextStep{run: func() { most = max(most, a.Holds.Store.Count(entry)) }})
		b.put(1, "b")
		call := a.call(wire.CacheGet, "b"+strings.Repeat("a", 20_000))
		require.Less(t, most, len(call.Deliver.Passes)+10)
	})
}

func TestALargeClearLetsGoOfTheLockAndHidesItsEntriesAtOnce(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		const count = 10_000
		w := newWorker(s, "a", "")
		keys := make([][]byte, count)
		for i := range keys {
			keys[i] = fmt.Append(nil, i)
		}
		require.NoError(t, w.putSized(keys, "x", 0))
		left, most := count, 0
		core.Add(w.Core, &nextStep{run: func() {
			most = max(most, left-w.Holds.Store.Len())
			left = w.Holds.Store.Len()
		}})
		// One turn of the lock clears the cache, commits a new entry, and looks for the old one that is next to it.
		clear, match := w.call(wire.CacheMatch, ""), w.call(wire.CacheMatch, "")
		w.client.Slow = true
		require.ErrorIs(t, w.putSized(keysOf("1"), "x", 0), coretest.ErrWaiting)
		w.client.Post(
			&wire.CacheCall{ID: clear.ID, Cache: "m", Verb: wire.CacheClear},
			&wire.Commit{ID: w.client.LastID},
			&wire.CacheCall{ID: match.ID, Cache: "m", Verb: wire.CacheMatch, Keys: keysOf("10")},
		)
		require.Equal(t, [3]int{count, 1, 1}, [3]int{clear.Reply.Count, match.Reply.Count, w.match("1")})
		w.call(wire.CacheClear, "")
		require.Less(t, most, count/2)
		s.RequireIdle()
		w.RequireZero(t, w.caches, "used", "overhead")
	})
}

func TestAnEntryInLineForTheDiskStaysOnceAWaitingGetHoldsIt(t *testing.T) {
	dir := t.TempDir()
	coretest.Run(t, func(s *coretest.Script) {
		a, b := oneHost(s, dir)
		defer a.caches.Close()
		a.put(1, "d")
		a.caches.SetBudget(0)
		s.Settle()
		a.caches.SetBudget(budget)
		a.put(2, "a")
		steps := 0 // the first is that of Add
		core.Add(a.Core, &nextStep{run: func() {
			steps++
			if steps == 2 {
				get := &wire.CacheCall{ID: 1 << 40, Cache: "m", Verb: wire.CacheGet, Keys: keysOf("da")}
				_, err := a.caches.Handle(&a.Peer(b.Worker.Worker).Endpoint, get)
				require.NoError(t, err)
				a.Memory.Reclaim(coretest.ArenaSize)
			}
		}})
		a.caches.SetBudget(sizeOf("d"))
		s.Settle()
		require.Equal(t, 1, a.match("a"))
	})
}

package cache_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// These keys have entries of 2 KiB, so eight fill the budget.
const large = "abefijmnqruv"

func TestEntriesAndWeightsShareTheBudgetAndTheOlderGoFirst(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		w := newWorker(s, "a", "")
		w.put(1, large[:2])
		s.Sleep(time.Second)
		w.Do(func() { w.weights.copies = []time.Time{time.Now()} })
		s.Sleep(time.Second)
		w.put(2, large[2:8])
		require.Equal(t, [2]int{0, 1}, [2]int{w.match(large[:2]), len(w.weights.copies)})
		w.put(3, large[8:10])
		require.Equal(t, [2]int{8, 0}, [2]int{w.match(large[2:10]), len(w.weights.copies)})

		w.Do(func() { w.weights.copies = []time.Time{time.Now().Add(time.Second)} })
		s.Sleep(time.Second)
		require.Equal(t, 6, w.match(large[2:10]))
		w.caches.SetBudget(8 << 10)
		require.Equal(t, 2, w.match(large[2:10]))
	})
}

func TestTwoCachesShareNoEntryEvenIfTheirsWereUsedInTurn(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		w := newWorker(s, "a", "")
		w.put(1, "b")
		pass := coretest.Pass("", 2)
		pass.Table.AddName("0/x")
		pass.Table.AddSpec(tensor.U8, []int64{64}, 0)
		pass.Enclosed = wire.Append(nil, &wire.CachePut{Cache: "other", Keys: keysOf("a"), Sent: []byte{1}})
		require.NoError(t, w.client.TrySend(pass))
		match := w.client.Call(&wire.CacheCall{Cache: "other", Verb: wire.CacheMatch, Keys: keysOf("ab")})
		require.Equal(t, 1, match.Reply.Count)
	})
}

// nextStep runs a function in the main loop, right after the cache's own step.
type nextStep struct {
	core.Base
	run func()
}

func (n *nextStep) Step() bool {
	n.run()
	return false
}

func TestAnEntryThatGaveWayWhileItWasBeingWrittenIsNotOnDisk(t *testing.T) {
	dir := t.TempDir()
	coretest.Run(t, func(s *coretest.Script) {
		w := newWorker(s, "a", dir)
		defer w.caches.Close()
		w.put(1, "a")
		steps := 0 // the first is that of Add
		core.Add(w.Core, &nextStep{run: func() {
			if steps++; steps == 2 {
				w.Memory.Reclaim(coretest.ArenaSize)
			}
		}})
		w.caches.SetBudget(0)
		s.Settle()
		require.Equal(t, wire.NamedCacheStatus{Name: "m", Evictions: 1}, w.status())
	})
}

func twoHosts(s *coretest.Script) (near, far *worker) {
	near, far = newWorker(s, "near", "", "far", "absent"), newWorker(s, "far", "", "near")
	remotetest.Link(s, near.Worker, far.Worker)
	far.caches.SetBudget(2 * budget)
	near.caches.SetBudget(2 * budget)
	far.put(1, large[:10]) // more than travels inline
	return near, far
}

func TestAMissIsPulledFromAnotherHostOnce(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		near, far := twoHosts(s)
		require.Equal(t, []byte{1}, near.call(wire.CacheMissing, "a").Reply.Body)
		require.Len(t, near.get(large), 10)
		require.Equal(t, 10, near.call(wire.CacheClear, "").Reply.Count)
		require.Len(t, near.get(large), 10)
		far.Kill()
		require.Len(t, near.get(large), 10)
		require.EqualValues(t, 40<<10, near.Status().BytesPulled)
	})
}

func TestAPullThatFailsOrIsGivenUpIsAMissAndLeavesNothing(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		near, far := twoHosts(s)
		outcome := make(chan error)
		near.BeforePull = func(context.Context) error { return <-outcome }
		failed, cancelled := near.call(wire.CacheGet, large), near.call(wire.CacheGet, large)
		require.ErrorIs(t, cancelled.Cancel(), wire.Cancelled)
		outcome <- errors.New("the connection broke")
		outcome <- errors.New("the connection broke")
		s.Settle()
		require.Empty(t, near.views(failed, large))
		far.call(wire.CacheClear, "")
		s.RequireIdle()
	})
}

func TestASilentHostCostsOneDeadlineAndIsAskedAgainOnceItAnswers(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		near, far := twoHosts(s)
		require.Equal(t, 1, near.match("a"))
		far.Stopped = true
		first := near.call(wire.CacheMatch, "a")
		require.ErrorIs(t, first.Err(), coretest.ErrWaiting)
		s.Sleep(1100 * time.Millisecond)
		require.Zero(t, first.Reply.Count)
		require.Zero(t, near.match("a"))
		far.Stopped = false
		s.Settle()
		require.Equal(t, 1, near.match("a"))
	})
}

func TestAGetDoesNotHandOnTheEntriesOfAWorkerThatDiedMeanwhile(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		near, _ := twoHosts(s)
		beside := newWorker(s, "beside", "", "near")
		s.Link(near.Worker.Worker, beside.Worker.Worker)
		near.put(2, "A")
		beside.put(3, "B")
		outcome := make(chan error)
		near.BeforePull = func(context.Context) error { return <-outcome }
		keys := "AB" + large
		call := near.call(wire.CacheGet, keys)
		beside.Kill()
		outcome <- nil
		s.Settle()
		require.Len(t, near.views(call, keys), 1)
	})
}

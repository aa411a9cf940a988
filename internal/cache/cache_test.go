package cache_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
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

package weights_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestWorkersOfOneHostPullOnce(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := twoHosts(s)
		near := newWorker(s, "near")
		remotetest.Link(s, a.Worker, near.Worker)
		s.Link(b.Worker.Worker, near.Worker.Worker)
		f, resume := a.put(newFile(1, 20*kib)), b.stallPulls()
		asked := []*coretest.Call{f.ask(b.Client("one")), f.ask(near.Client("two")), f.ask(b.Client("three"))}
		s.Sleep(30 * time.Second) // longer than a silent source is waited for
		resume()
		for _, call := range asked {
			call.Expect(1)
		}
		require.Equal(s, []uint64{20 * kib, 0}, []uint64{b.Status().BytesPulled, near.Status().BytesPulled})
		require.Zero(s, near.Status().Arena.UsedBytes)
	})
}

func TestAPullLastsAsLongAsAnyoneWaitsForIt(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := twoHosts(s)
		f, resume, c := a.put(newFile(1, 20*kib)), b.stallPulls(), b.Client("runner")
		requireError(s, f.ask(c).Cancel(), wire.Cancelled, `have come, through worker "a"`)
		status := b.Status()
		require.Zero(s, status.Cache.UsedBytes)
		require.EqualValues(s, 20*kib, status.Arena.UsedBytes, "the space stays while the transport may write to it")
		resume()
		require.Zero(s, b.Status().Arena.UsedBytes)

		resume = b.stallPulls()
		first, second := f.ask(c), f.ask(c)
		require.ErrorIs(s, first.Cancel(), wire.Cancelled)
		resume()
		second.Expect(1)
	})
}

func TestAPullWaitsFiveSecondsForRoom(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := twoHosts(s)
		f, c := a.put(newFile(1, 20*kib)), b.Client("runner")
		c.Send(coretest.Pass("b/x", 2, 48*kib))
		asked := f.ask(c)
		s.Sleep(5*time.Second - time.Millisecond)
		require.Equal(s, "reserving", b.Status().Cache.Downloads[0].State)
		s.Sleep(time.Millisecond)
		requireError(s, asked.Err(), wire.Full, "channel x has held 48 KiB")
		require.Zero(s, b.Status().Cache.UsedBytes)
		require.Less(s, b.Events.Status().Submitted[wire.ClassState], uint64(40), "it reports pressure at each try")

		asked = f.ask(c)
		s.Sleep(4 * time.Second)
		c.Consume("x", 2)
		s.Sleep(100 * time.Millisecond) // until the pull tries again
		asked.Expect(1)
	})
}

func TestAPullEvictsAnIdleCopyToFitTheArena(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := twoHosts(s)
		idle, wanted, c := a.put(newFile(1, 20*kib)), a.put(newFile(2, 20*kib)), b.Client("runner")
		idle.get(c).Close()
		c.Send(coretest.Pass("b/x", 3, 32*kib))
		wanted.get(c)
		b.requireCached(wanted)
		c.Consume("x", 3)
	})
}

func TestAnotherHolderServesWhenTheFirstIsLostOrSilent(t *testing.T) {
	for _, fate := range []string{"lost", "silent"} {
		t.Run(fate, func(t *testing.T) {
			coretest.Run(t, func(s *coretest.Script) {
				a, b := twoHosts(s)
				second := newWorker(s, "second")
				remotetest.Link(s, second.Worker, b.Worker)
				f := second.put(a.put(newFile(1, 20*kib)))
				a.Stopped, second.Stopped = true, true
				asked := f.ask(b.Client("runner"))
				round := b.lastID()
				require.NoError(s, b.FromPeer(b.Peer(a.Worker.Worker), &wire.HaveWeights{ID: round, Hash: f.hash, Stock: wire.StockHeld}))
				second.Stopped = false
				s.Sleep(10 * time.Second)
				require.Equal(s, "a", b.Status().Cache.Downloads[0].From)

				if fate == "lost" {
					a.Kill()
				} else {
					s.Sleep(100 * time.Millisecond)
				}
				asked.Expect(1)
				require.Equal(s, "second", b.Status().Cache.Weights[0].From)
			})
		})
	}
}

// lastID returns the id that the worker gave out last.
func (w *worker) lastID() (id uint64) {
	w.Do(func() { id = w.NextID() - 1 })
	return id
}

func TestOnlyPulledWeightsThatNobodyHoldsAreEvicted(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := twoHosts(s)
		near := newWorker(s, "near")
		remotetest.Link(s, a.Worker, near.Worker)
		s.Link(b.Worker.Worker, near.Worker.Worker)
		b.weights.SetBudget(17 * kib)
		files := []file{a.put(newFile(0, 8*kib)), a.put(newFile(1, 8*kib)), a.put(newFile(2, 8*kib))}
		own, c := b.put(newFile(9, 8*kib)), b.Client("runner")
		requireError(s, a.put(newFile(3, 24*kib)).ask(c).Err(), wire.TooLarge, "raise --cache")

		for _, number := range []int{0, 1, 0, 2} {
			files[number].get(c).Close()
			s.Sleep(time.Millisecond)
		}
		b.requireCached(own, files[0], files[2])

		partly, borrowed := files[0].get(c), files[2].get(near.Client("runner"))
		c.Post(&wire.Release{Delivery: partly.ID, Positions: []uint32{0}})
		require.Zero(s, near.Status().Arena.UsedBytes, "it borrows, though a has them too")
		requireError(s, files[1].ask(c).Err(), wire.Full, "worker near has held")

		b.weights.SetBudget(9 * kib)
		b.Churn()
		s.Sleep(time.Second)
		b.requireCached(own, files[0], files[2])
		partly.Verify()
		borrowed.Close()
		s.Sleep(100 * time.Millisecond)
		b.requireCached(own, files[0])

		partly.Close()
		sent := c.Start(coretest.Pass("b/inbox", 5, slices.Repeat([]int64{4 * kib}, 13)...)) // which needs its room
		s.Sleep(100 * time.Millisecond)
		require.NoError(s, sent.Err())
		b.requireCached(own)

		var kinds []string
		require.NoError(s, b.Events.Stream(s.Context(), "test", new(wire.Subscribe), func(_ context.Context, events []wire.Event) error {
			for _, e := range events {
				kinds = append(kinds, e.Kind)
			}
			return nil
		}))
		require.Contains(s, kinds, "weights.evicted")
	})
}

func TestWeightsThatTheArenaCanNeverHoldAreRefusedAtOnce(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := twoHosts(s)
		a.Stopped = true // the script answers for it, with a file larger than either arena
		f := newFile(1, 2*coretest.ArenaSize)
		asked := f.ask(b.Client("runner"))
		round := b.lastID()
		require.NoError(s, b.FromPeer(b.Peer(a.Worker.Worker),
			&wire.HaveWeights{ID: round, Hash: f.hash, Stock: wire.StockHeld},
			&wire.GrantWeights{ID: round, Hash: f.hash, Header: f.header, Pass: wire.Delivery{ID: 1, Table: f.pass().Table}}))
		s.Settle()
		requireError(s, asked.Err(), wire.TooLarge, "raise --arena")
		s.RequireIdle()
	})
}

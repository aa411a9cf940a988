package core_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func unfinished(w *coretest.Worker) []int {
	own, others := w.Unfinished()
	return []int{own, others}
}

func TestADrainRefusesNewPassesAndFinishesThoseThatHaveEntered(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		a.SetChannelLimit(kib)
		local, near := a.Client("local"), b.Client("near")
		sends := []*coretest.Call{
			local.Send(pass("a/x", 1, kib)), near.Send(pass("a/x", 2, kib)), local.Start(pass("a/x", 3, kib)),
		}
		local.Send(keyed("kept", 4, kib))
		a.Drain()
		require.Equal(s, []int{2, 1}, unfinished(a), "a key does not count")

		require.ErrorIs(s, local.Start(pass("b/x", 5, kib)).Err(), wire.Unavailable)
		staged := b.Status().PassesStaged
		requireError(s, near.Start(pass("a/x", 6, kib)).Err(), wire.Unavailable, `worker "a" is draining`)
		require.Equal(s, staged, b.Status().PassesStaged, "a peer that has been told copies nothing more")

		a.Client("late").Consume("x", 1, 2, 3)
		for _, sent := range sends {
			require.NoError(s, sent.Done())
		}
		require.Equal(s, []int{0, 0}, unfinished(a))
	})
}

func TestAPassThatCrossesTheNewsOfADrainIsRefused(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		b.Stopped = true
		a.Drain()
		sent := b.Client("near").Start(pass("a/x", 1, kib))
		require.EqualValues(s, 1, b.Status().PassesStaged)
		b.Stopped = false
		s.Settle()
		require.ErrorIs(s, sent.Done(), wire.Unavailable)
		s.RequireIdle()
	})
}

func TestAWorkerThatFailsEndsEveryPassThatNoConsumerHas(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		a.SetChannelLimit(2 * kib)
		local := a.Client("local")
		taken, queued := local.Send(pass("a/x", 1, kib)), local.Send(pass("a/x", 2, kib))
		gated, borrowed := local.Start(pass("a/x", 3, kib)), b.Client("near").Send(pass("a/x", 4, kib))
		p := local.Recv("x", 1)

		a.Fail(wire.Errorf(wire.Device, "the driver failed"))
		s.Settle()
		for _, sent := range []*coretest.Call{queued, gated, borrowed} {
			requireError(s, sent.Done(), wire.Device, "the driver failed")
		}
		p.Close()
		require.NoError(s, taken.Done())
		s.RequireIdle()
	})
}

func TestAPauseHoldsNewPassesBackInOrder(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		c := a.Client("both")
		c.Send(pass("a/x", 1, kib))
		a.Pause()
		requireError(s, c.TrySend(pass("a/x", 9, kib)), wire.Full, "holds new passes back")
		held := c.Start(pass("a/x", 2, kib))
		c.Start(pass("a/x", 3, kib))
		c.Consume("x", 1)
		require.ErrorIs(s, held.Err(), coretest.ErrWaiting)
		require.Equal(s, []int{0, 0}, unfinished(a), "or a reload would wait for the passes that wait for it")

		a.Resume()
		s.Settle()
		c.Consume("x", 2, 3)
		s.RequireIdle()
	})
}

package core_test

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// requireChannel checks the only channel of a worker.
func requireChannel(s *coretest.Script, w *coretest.Worker, depth, consumers int) {
	s.Helper()
	channels := w.Status().Channels
	require.Len(s, channels, 1)
	require.Equal(s, []int{depth, consumers}, []int{channels[0].Depth, channels[0].Consumers}, "passes and consumers")
}

func TestConsumersOfAChannelShareItsPasses(t *testing.T) {
	onBothPaths(t, func(_ *coretest.Script, from, to *coretest.Worker) {
		writer, one, other := from.Client("writer"), to.Client("one"), to.Client("other")
		for i := range 3 {
			writer.Send(pass(to.At("x"), 2*i, 8), pass(to.At("x"), 2*i+1, 8))
			one.Consume("x", 2*i)
			other.Consume("x", 2*i+1)
		}
	})
}

func TestTheConsumerThatHasWaitedLongestIsServedFirst(t *testing.T) {
	onBothPaths(t, func(s *coretest.Script, from, to *coretest.Worker) {
		first := to.Client("first").Call(&wire.Recv{Channel: "x"})
		second := to.Client("second").Call(&wire.Recv{Channel: "x"})
		writer := from.Client("writer")
		writer.Send(pass(to.At("x"), 1, 8))
		require.ErrorIs(s, second.Err(), coretest.ErrWaiting)
		writer.Send(pass(to.At("x"), 2, 8))
		first.Expect(1).Close()
		second.Expect(2).Close()
	})
}

func TestAPassFailsAfterThreeConsumersDieWithIt(t *testing.T) {
	onBothPaths(t, func(s *coretest.Script, from, to *coretest.Worker) {
		writer, reader := from.Client("writer"), to.Client("reader")
		sent := writer.Send(pass(to.At("x"), 1, kib))
		writer.Send(pass(to.At("x"), 2, kib))
		for death := range 3 {
			requireChannel(s, to, 2, 0)
			for range 4 { // a requeue is not a delivery
				p := reader.Recv("x", 1)
				require.Equal(s, death > 0, p.Redelivered)
				p.End(wire.Requeue)
			}
			requireChannel(s, to, 2, 0)
			doomed := to.Client("doomed")
			doomed.Recv("x", 1)
			doomed.Die()
		}
		requireError(s, sent.Done(), wire.Rejected, "3 times")
		reader.Consume("x", 2)
	})
}

func TestAPassThatIsGivenUpIsLogged(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		var log strings.Builder
		a := s.Worker("a")
		a.Log = slog.New(slog.NewTextHandler(&log, nil))
		a.Client("producer").Send(pass("a/x", 1, kib), pass("a/x", 2, kib))
		for range 3 {
			requireChannel(s, a, 2, 0)
			consumer := a.Client("doomed")
			require.Len(s, consumer.Call(&wire.Recv{Channel: "x", Max: 2}).Deliver.Passes, 2)
			consumer.Die()
		}
		require.Contains(s, log.String(), `channel=x passes=2 deliveries=3 last_consumer="client doomed"`)
		require.Equal(s, 1, strings.Count(log.String(), "giving up"))
	})
}

func TestOnlyWaitingPassesAreCancelledExpiredOrPurged(t *testing.T) {
	onBothPaths(t, func(s *coretest.Script, from, to *coretest.Worker) {
		writer, x := from.Client("writer"), to.At("x")
		taken := writer.Send(withTTL(pass(x, 1, kib), time.Second))
		p := to.Client("reader").Recv("x", 1)
		require.NoError(s, taken.Cancel())

		require.ErrorIs(s, writer.Send(pass(x, 2, kib)).Cancel(), wire.Cancelled)

		brief := writer.Send(withTTL(pass(x, 3, kib), time.Second))
		s.Sleep(time.Second - time.Microsecond)
		require.ErrorIs(s, brief.Done(), coretest.ErrWaiting)
		s.Sleep(time.Microsecond)
		require.ErrorIs(s, brief.Done(), wire.Expired)

		purged := writer.Send(pass(x, 4, kib), pass(x, 5, kib))
		purge := writer.Call(&wire.Purge{Address: x})
		require.NoError(s, purge.Err())
		require.Equal(s, 2, purge.Reply.Count)
		require.ErrorIs(s, purged.Done(), wire.Purged)

		require.Equal(s, kib, used(from))
		from.Churn()
		p.Close()
		require.NoError(s, taken.Done())
	})
}

func TestAPassThatWasCancelledAtItsConsumerFailsIfItComesBack(t *testing.T) {
	onBothPaths(t, func(s *coretest.Script, from, to *coretest.Worker) {
		sent := from.Client("writer").Send(pass(to.At("x"), 1, kib))
		p := to.Client("reader").Recv("x", 1)
		require.NoError(s, sent.Cancel())
		p.End(wire.Requeue)
		require.ErrorIs(s, sent.Done(), wire.Cancelled)
	})
}

func TestAnIdleChannelIsForgotten(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		waiting := a.Client("reader").Call(&wire.Recv{Channel: "x"})
		requireChannel(s, a, 0, 1)
		require.ErrorIs(s, waiting.Cancel(), wire.Cancelled)
		s.RequireIdle()
	})
}

func TestAPassThatALostWorkerHadIsUnknown(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		producer := a.Client("producer")
		shipped, unshipped := producer.Send(pass("b/x", 1, 48*kib)), producer.Start(pass("b/x", 2, 48*kib))
		require.Equal(s, 1, a.Status().WaitingSends)
		p := b.Client("consumer").Recv("x", 1)
		a.Stopped = true
		p.Close()
		b.Kill()

		require.ErrorIs(s, shipped.Done(), wire.Lost)
		require.True(s, shipped.Progress.Failures[0].Unknown, "its consumer has finished it")
		require.ErrorIs(s, unshipped.Done(), wire.Lost)
		require.False(s, unshipped.Progress.Failures[0].Unknown, "it never left its worker")
		s.RequireIdle()
	})
}

package core_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// onEachWorker runs a script with a producer on worker a, and a consumer on that worker and then on its peer.
func onEachWorker(t *testing.T, script func(s *coretest.Script, producer, consumer *coretest.Client, to string)) {
	for _, name := range []string{"a", "b"} {
		t.Run(name, func(t *testing.T) {
			coretest.Run(t, func(s *coretest.Script) {
				workers := map[string]*coretest.Worker{"a": s.Worker("a"), "b": s.Worker("b")}
				s.Link(workers["a"], workers["b"])
				script(s, workers["a"].Client("producer"), workers[name].Client("consumer"), workers[name].At("in"))
				s.RequireIdle()
			})
		})
	}
}

func startQuietly(c *coretest.Client, passes ...wire.Pass) *coretest.Call {
	return c.Call(&wire.Send{Passes: passes, WantDone: true, Quiet: true})
}

func TestAQuietSendThatIsSoonDoneGetsOneAnswer(t *testing.T) {
	onEachWorker(t, func(s *coretest.Script, producer, consumer *coretest.Client, to string) {
		call := startQuietly(producer, coretest.Pass(to, 1, 8, 8))
		view := consumer.Recv("in", 1)
		require.Nil(s, call.Progress)
		view.Close()
		require.NoError(s, call.Done())
		s.Sleep(time.Second)
		require.NoError(s, call.Done(), "no answer may follow the last")
	})
}

func TestASendThatIsDoneLeavesNoKeptAnswer(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := s.Worker("a"), s.Worker("b")
		s.Link(a, b)
		producer := a.Client("producer")
		for _, w := range []*coretest.Worker{a, b} {
			call := startQuietly(producer, coretest.Pass(w.At("in"), 1, 8))
			w.Client("consumer").Consume("in", 1)
			require.NoError(s, call.Done())
			w.RequireZero(s, w.Core, "keptAnswers.list.len")
		}
	})
}

func TestAQuietSendIsToldOfItsAcceptanceWhenItAsksOrSoonAfter(t *testing.T) {
	onEachWorker(t, func(s *coretest.Script, producer, consumer *coretest.Client, to string) {
		asked, unasked := startQuietly(producer, coretest.Pass(to, 1, 8)), startQuietly(producer, coretest.Pass(to, 2, 8))
		producer.Post(&wire.Hurry{ID: asked.ID}, &wire.Hurry{ID: 999})
		require.NoError(s, asked.Err())
		require.Nil(s, unasked.Progress)
		s.Sleep(30 * time.Millisecond)
		require.NoError(s, unasked.Err())
		consumer.Consume("in", 1, 2)
	})
}

func TestAQuietSendIsToldOfAFailureAtOnce(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		c := a.Client("c")
		require.ErrorIs(s, startQuietly(c, coretest.Pass("a/in nobody/in", 1, 8)).Err(), wire.Unreachable)

		accepted := startQuietly(c, coretest.Pass("a/in", 2, 8))
		c.Post(&wire.Cancel{ID: accepted.ID, UnlessAccepted: true})
		require.NoError(s, accepted.Err())
		c.Consume("in", 1, 2)
	})
}

func TestAQuietSendThatIsGivenUpKeepsThePassThatWasAccepted(t *testing.T) {
	onEachWorker(t, func(s *coretest.Script, producer, consumer *coretest.Client, to string) {
		call := startQuietly(producer, coretest.Pass(to, 1, 8))
		producer.Post(&wire.Cancel{ID: call.ID, UnlessAccepted: true})
		require.NoError(s, call.Err())
		s.Sleep(time.Second)
		consumer.Consume("in", 1)
		require.NoError(s, call.Done())
	})
}

func TestAQuietSendThatIsCancelledTooLateWasAccepted(t *testing.T) {
	onEachWorker(t, func(s *coretest.Script, producer, consumer *coretest.Client, to string) {
		call := startQuietly(producer, coretest.Pass(to, 1, 8))
		view := consumer.Recv("in", 1)
		producer.Post(&wire.Cancel{ID: call.ID})
		require.NoError(s, call.Err())
		view.Close()
		require.NoError(s, call.Done())
	})
}

func TestAQuietSendThatIsGivenUpIsAnsweredThoughItsPeerHasStopped(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := s.Worker("a"), s.Worker("b")
		s.Link(a, b)
		b.Stopped = true
		producer := a.Client("producer")
		call := startQuietly(producer, coretest.Pass("b/in", 1, 8))
		producer.Post(&wire.Cancel{ID: call.ID, UnlessAccepted: true})
		s.Sleep(sender.Grace / 2)
		require.NotNil(s, call.Progress)
		require.True(s, call.Progress.Failures[0].Unknown)
		b.Stopped = false
		s.Settle()
		require.ErrorIs(s, call.Done(), wire.Cancelled)
		s.RequireIdle()
	})
}

func TestAPassTravelsWithOnePlaceUntilATensorOfItIsReleased(t *testing.T) {
	onEachWorker(t, func(s *coretest.Script, producer, consumer *coretest.Client, to string) {
		producer.Send(coretest.Pass(to+" "+to+"2", 1, 100, -28, 0, 1000))
		first := consumer.Recv("in", 1)
		require.True(s, first.Places.Together())
		first.Close()

		second := consumer.Recv("in2", 1)
		consumer.Post(&wire.Release{Delivery: second.ID, Positions: []uint32{3}})
		second.End(wire.Requeue)
		again := consumer.Recv("in2", 1)
		require.Len(s, again.Places, 4*wire.PlaceSize)
		again.Close()
	})
}

func TestTheNextConsumerIsWokenWhileACopyEnds(t *testing.T) {
	onEachWorker(t, func(s *coretest.Script, producer, consumer *coretest.Client, to string) {
		waiting := consumer.Call(&wire.Recv{Channel: "in"})
		producer.Slow = true
		call := producer.Start(coretest.Pass(to, 1, 8))
		require.Empty(s, coretest.Read[*wire.Soon](consumer))
		producer.Post(&wire.Soon{ID: call.ID}, &wire.Soon{ID: 999})
		require.Len(s, coretest.Read[*wire.Soon](consumer), 1)

		producer.Post(&wire.Abort{ID: call.ID})
		require.ErrorIs(s, waiting.Cancel(), wire.Cancelled)
	})
}

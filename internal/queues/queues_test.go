package queues_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/queues"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// queue is an open queue, and the client that keeps it open.
type queue struct {
	s      *coretest.Script
	w      *coretest.Worker
	keeper *coretest.Client
	name   string
}

func open(s *coretest.Script, w *coretest.Worker, capacity int) queue {
	core.Add(w.Core, queues.New(w.Core))
	keeper := w.Client("keeper")
	call := keeper.Call(&wire.OpenQueue{Capacity: capacity, Joinable: true})
	require.NoError(s, call.Err())
	return queue{s, w, keeper, string(call.Reply.Body)}
}

func (q queue) call(c *coretest.Client, verb wire.QueueVerb, slot string) *coretest.Call {
	return c.Call(&wire.QueueCall{Queue: q.name, Verb: verb, Slot: slot})
}

func (q queue) put(c *coretest.Client, number int, slot string) error {
	pass := coretest.Pass(q.w.At(q.name), number, 64)
	pass.Metadata, _ = wire.EncodeMetadata(map[string]string{"number": strconv.Itoa(number), "slot": slot})
	return c.Start(pass).Err()
}

func (q queue) size() int { return q.call(q.keeper, wire.QueueSize, "").Reply.Count }

func requireCode(s *coretest.Script, code wire.Code, err error) {
	s.Helper()
	require.Equal(s, code, wire.AsError(err).Code, "%v", err)
}

func TestASlotKeepsItsRoomForAPassThatComesThroughAnotherWorker(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		home, gpu := s.Worker("home"), s.Worker("gpu")
		s.Link(home, gpu)
		q := open(s, home, 1)
		first, second := home.Client("first"), home.Client("second")
		require.NoError(t, q.call(first, wire.QueueReserve, "a").Err())
		waiting := q.call(second, wire.QueueReserve, "b")
		requireCode(s, wire.Full, q.put(second, 9, ""))

		require.NoError(t, q.put(gpu.Client("first"), 1, "a"))
		require.Equal(t, 1, q.size())
		require.ErrorIs(t, waiting.Err(), coretest.ErrWaiting)
		first.Consume(q.name, 1)
		require.NoError(t, waiting.Err())
		s.RequireIdle()
	})
}

func TestASlotIsFreeOnceItsProducerGivesItBackOrDies(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		q := open(s, s.Worker("a"), 1)
		first, second, third := q.w.Client("first"), q.w.Client("second"), q.w.Client("third")
		require.NoError(t, q.call(first, wire.QueueReserve, "a").Err())
		q.call(first, wire.QueueReserve, "a2") // so the dying client is next in line for its own slot
		requireCode(s, wire.Full, q.call(second, wire.QueueReserve, "b").Cancel())
		waiting, behind := q.call(second, wire.QueueReserve, "b"), q.call(third, wire.QueueReserve, "c")

		first.Die()
		require.NoError(t, waiting.Err())
		require.ErrorIs(t, behind.Err(), coretest.ErrWaiting)
		q.call(second, wire.QueueGiveBack, "b")
		require.NoError(t, behind.Err())
	})
}

func TestAnItemThatComesBackIsCountedAgain(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		q := open(s, s.Worker("a"), 0)
		require.NoError(t, q.put(q.w.Client("producer"), 1, ""))
		joined := q.call(q.keeper, wire.QueueJoin, "")
		for range 3 {
			require.Equal(t, 1, q.size())
			require.ErrorIs(t, joined.Err(), coretest.ErrWaiting)
			consumer := q.w.Client("consumer")
			consumer.Recv(q.name, 1)
			require.Zero(t, q.size())
			consumer.Die()
		}
		require.Zero(t, q.size())
		require.NoError(t, joined.Err(), "an item that was given up is no task any more")
	})
}

func TestOnlyTheTasksThatADeadConsumerStillHadCountAsDone(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		q := open(s, s.Worker("a"), 0)
		producer, dies, leaves, helper := q.w.Client("p"), q.w.Client("dies"), q.w.Client("leaves"), q.w.Client("h")
		for number := range 3 {
			require.NoError(t, q.put(producer, number, ""))
		}
		joined := q.call(producer, wire.QueueJoin, "")
		dies.Consume(q.name, 0, 1)
		require.NoError(t, q.call(helper, wire.QueueTaskDone, "").Err())
		leaves.Consume(q.name, 2)
		leaves.Post(&wire.Leave{})
		leaves.Die()
		dies.Die()
		require.ErrorIs(t, joined.Err(), coretest.ErrWaiting)

		require.NoError(t, q.call(helper, wire.QueueTaskDone, "").Err())
		require.NoError(t, joined.Err())
		require.ErrorContains(t, q.call(helper, wire.QueueTaskDone, "").Err(), "too many times")
	})
}

func TestAQueueEndsWithTheConnectionThatOpenedIt(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		q := open(s, s.Worker("a"), 2)
		c := q.w.Client("c")
		require.NoError(t, q.put(c, 1, ""))
		require.NoError(t, q.put(c, 2, ""))
		view := c.Recv(q.name, 1)
		require.NoError(t, q.put(c, 3, ""))
		reserving, joining := q.call(c, wire.QueueReserve, "a"), q.call(c, wire.QueueJoin, "")

		q.keeper.Die()
		requireCode(s, wire.Closed, reserving.Err())
		requireCode(s, wire.Closed, joining.Err())
		view.Verify()
		requireCode(s, wire.Lost, q.put(c, 4, ""))
		requireCode(s, wire.Lost, c.Call(&wire.Recv{Channel: q.name}).Err())
		c.Die()
		s.RequireIdle()
	})
}

func TestAQueueTakesNoPassFromAnotherHost(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		near, far := remotetest.NewWorker(s, "near"), remotetest.NewWorker(s, "far")
		remotetest.Link(s, near, far)
		q := open(s, near.Worker, 0)
		require.ErrorContains(t, q.put(far.Client("c"), 1, ""), "only from its own host")
		require.Zero(t, q.size())
		near.Do(func() { require.Error(t, near.Channels.CheckUnreserved(q.name), "a job's input could enter it") })
		s.RequireIdle()
	})
}

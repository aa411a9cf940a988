package core_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const channelLimit = 8 * kib

func TestAChannelsLimitBlocksOnlyItsOwnSenders(t *testing.T) {
	onBothPaths(t, func(s *coretest.Script, from, to *coretest.Worker) {
		from.SetChannelLimit(channelLimit)
		writer, reader, full := from.Client("writer"), to.Client("reader"), to.At("full")
		writer.Send(pass(full, 1, channelLimit))
		require.ErrorIs(s, writer.TrySend(pass(full, 2, kib)), wire.Full)
		require.ErrorContains(s, writer.Start(pass(full, 2, kib)).Cancel(), "is at its limit")
		blocked := writer.Start(pass(full, 3, channelLimit/2))
		require.Equal(s, 1, from.Status().WaitingSends)
		require.Equal(s, channelLimit, used(from), "a send at the gate takes no space")

		writer.Send(pass(to.At("free"), 4, channelLimit))
		reader.Consume("free", 4)
		reader.Consume("full", 1, 3)
		require.NoError(s, blocked.Done())
	})
}

func TestAPassAboveTheChannelsLimitGoesAlone(t *testing.T) {
	onBothPaths(t, func(s *coretest.Script, from, to *coretest.Worker) {
		from.SetChannelLimit(channelLimit)
		writer, reader := from.Client("writer"), to.Client("reader")
		sizes := []int64{channelLimit / 2, 3 * channelLimit, channelLimit / 2}
		for i, size := range sizes {
			writer.Start(pass(to.At("x"), i, size))
		}
		for i, size := range sizes {
			p := reader.Recv("x", i)
			s.Sleep(time.Second)
			require.Equal(s, 2-i, from.Status().WaitingSends)
			require.EqualValues(s, size, used(from))
			p.Close()
		}
	})
}

func TestAChannelAtItsLimitNamesItsConsumer(t *testing.T) {
	onBothPaths(t, func(s *coretest.Script, from, to *coretest.Worker) {
		from.SetChannelLimit(channelLimit)
		producer := from.Client("producer")
		producer.Send(pass(to.At("x"), 1, channelLimit))
		p := to.Client("slow").Recv("x", 1)
		blocked := producer.Start(pass(to.At("x"), 2, channelLimit))
		s.Sleep(200 * time.Millisecond)
		require.ErrorContains(s, blocked.Cancel(), "client slow")
		p.Close()
	})
}

func TestAWorkerWithManyKeysStillNamesWhoHoldsItsArena(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		c := s.Worker("a").Client("writer")
		sendEach(c, 40_000, func(i int) wire.Pass { return wire.Pass{Key: fmt.Sprint("k", i)} })
		c.Send(keyed("hog", 1, 48*kib))
		blocked := c.Start(pass("a/x", 2, 48*kib))
		s.Sleep(200 * time.Millisecond)
		require.ErrorContains(s, blocked.Cancel(), "key hog has held 48 KiB")
	})
}

func TestSmallPassesNeitherWaitBehindALargeOneNorStarveIt(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		small, large := a.Client("small"), a.Client("large")
		large.Send(keyed("hog", 1, 32*kib))
		waiting := large.Start(pass("a/large", 2, 48*kib))
		require.Equal(s, 1, a.Status().WaitingSends)
		for i := range 100 {
			small.Send(pass("a/small", i, kib))
			small.Consume("small", i)
		}

		// From here on, a small pass takes the room of each that leaves, if it may.
		const inArena = 32
		for i := range inArena + 1 {
			small.Start(pass("a/small", i, kib))
		}
		require.Equal(s, 2, a.Status().WaitingSends)
		require.NoError(s, large.Call(&wire.Drop{Address: "a/hog"}).Err())
		for i := 0; waiting.Err() != nil; i++ {
			require.Less(s, i, 2*inArena, "the large pass is starved")
			small.Consume("small", i)
			small.Start(pass("a/small", inArena+1+i, kib))
		}
		large.Consume("large", 2)
	})
}

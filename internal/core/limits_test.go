package core_test

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const mib = 1 << 20

// sendEach sends count passes, in batches.
func sendEach(c *coretest.Client, count int, place func(i int) wire.Pass) {
	var batch []wire.Pass
	for i := range count {
		batch = append(batch, place(i))
		if len(batch) == 1024 || i == count-1 {
			c.Send(batch...)
			batch = nil
		}
	}
}

func padded(p wire.Pass, bytes int) wire.Pass {
	p.Metadata, _ = wire.EncodeMetadata(map[string]string{"number": "0", "padding": strings.Repeat("x", bytes)})
	return p
}

// requireStillServes checks that a worker at a limit serves a new client, and that this process has never needed 2 GiB.
func requireStillServes(s *coretest.Script, w *coretest.Worker) {
	c := w.Client("bystander")
	c.Send(pass(w.At("alive"), 7, kib))
	c.Consume("alive", 7)
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	require.Less(s, memory.Sys, uint64(2<<30))
}

func TestQueuedPassesAreLimitedOverAllChannels(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		c, x, y := a.Client("writer"), pass("a/x", 0), pass("a/y", 0)
		sendEach(c, 262_144, func(int) wire.Pass { return x })
		require.ErrorContains(s, c.TrySend(x), "channel a/x is at its limit: 262144 unfinished passes")
		sendEach(c, 262_144, func(int) wire.Pass { return y })
		for _, from := range []*coretest.Client{c, b.Client("writer")} {
			requireError(s, from.Start(pass("a/z", 0)).Err(), wire.TooLarge, "has 524288 unfinished passes, and 1 more would be above the limit of 524288")
		}
		c.Consume("x", 0)
		requireStillServes(s, a)
	})
}

// Metadata lies outside the arena, so the arena's size would never stop it.
func TestDescriptionsHoldAChannelsSendersBackAndAreLimited(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		c, other := a.Client("writer"), b.Client("writer")
		heavy := padded(pass("a/x", 0), 30*mib)
		c.Send(heavy)
		c.Send(heavy)
		require.ErrorContains(s, c.TrySend(heavy), "the descriptions of 2 unfinished passes take 60 MiB of 64 MiB")
		waiting := c.Start(heavy)
		require.Equal(s, 1, a.Status().WaitingSends)
		c.Consume("x", 0)
		require.NoError(s, waiting.Err())

		for i := range 6 {
			heavy.To = []string{fmt.Sprint("a/c", i)}
			[]*coretest.Client{c, other}[i%2].Send(heavy)
		}
		heavy.To = []string{"a/last"}
		for i, from := range []*coretest.Client{c, other} {
			requireError(s, from.Start(heavy).Err(), wire.TooLarge, "take 240 MiB, and 30 MiB more would be above the limit of 256 MiB")
			c.Consume(fmt.Sprint("c", i), 0)
			from.Send(heavy)
		}
		requireStillServes(s, a)
	})
}

func TestWhatAClientWaitsForIsLimited(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		c := a.Client("many")
		for range 65_536 {
			require.Nil(s, c.Call(&wire.Recv{Channel: "x"}).Reply)
		}
		requireError(s, c.Call(&wire.Recv{Channel: "x"}).Err(), wire.TooLarge, "has 65536 calls waiting, which is the limit")

		c = a.Client("large")
		names := slices.Repeat([]string{strings.Repeat("n", 4096)}, 7680)
		await := func() error { return c.Call(&wire.Fetch{Address: "a/k", Names: names, Wait: true}).Err() }
		for range 4 {
			require.ErrorIs(s, await(), coretest.ErrWaiting)
		}
		requireError(s, await(), wire.TooLarge, "above the limit of 128 MiB")
		requireStillServes(s, a)
	})
}

func TestKeptReservationsCountTowardsAClientsLimit(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		c := s.Worker("a").Client("holder")
		c.TakeToTheLimit(func() ([]uint64, error) {
			call := c.Call(&wire.Reserve{Table: coretest.Table(0)})
			if call.Progress != nil {
				return nil, call.Err()
			}
			c.Post(&wire.Send{ID: call.ID, Keep: true, Passes: []wire.Pass{keyed("k", 0, 0)}})
			require.NoError(s, call.Err())
			return []uint64{coretest.Read[*wire.Reserved](c)[0].Delivery}, nil
		})
	})
}

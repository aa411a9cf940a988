package e2e

import (
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestASendThatTimesOutNamesTheStalledReader(t *testing.T) {
	a := newHost(t).worker("a")
	writer, one, other, stalled := a.dial("writer"), a.dial("one"), a.dial("other"), a.clientProcess()
	for i := range 4 {
		send(t, writer, message("a/x a/y a/z", i, 2*mib))
		consume(t, one, "x", i)
		consume(t, other, "y", i)
		stalled.do("recv z").do("finish")
	}
	stalled.pause()
	err := writer.Send(within(t, time.Second), message("a/x", 4, 2*mib))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorIs(t, err, client.ErrFull)
	assert.Regexp(t, fmt.Sprintf(`client child \(pid %d\) has held 8.0 MiB for [1-9][\d.]+s`, stalled.pid()), err)

	receipt := writer.Start(soon(t), message("a/x", 5, 2*mib))
	a.awaitWaitingSends(1)
	stalled.kill()
	require.NoError(t, receipt.Accepted(soon(t)))
	consume(t, one, "x", 5)
}

func TestAChannelsLimitBlocksOnlyItsOwnSenders(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		writer, reader := from.dial("writer"), to.dial("reader")
		send(t, writer, message(to.at("full"), 1, mib))
		assert.ErrorIs(t, writer.TrySend(soon(t), message(to.at("full"), 2, kib)), client.ErrFull)
		assert.ErrorContains(t, writer.Send(within(t, moment), message(to.at("full"), 2, kib)), "is at its limit")
		blocked := writer.Start(soon(t), message(to.at("full"), 3, 512*kib))
		from.awaitWaitingSends(1)
		assert.EqualValues(t, mib, from.status().Arena.UsedBytes, "a send at the gate takes no space")

		send(t, writer, message(to.at("free"), 4, mib))
		consume(t, reader, "free", 4)
		consume(t, reader, "full", 1, 3)
		require.NoError(t, blocked.Done(soon(t)))
	}, "--channel-limit", "1MiB")
}

func TestAPassAboveTheChannelsLimitGoesAlone(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		writer, reader := from.dial("writer"), to.dial("reader")
		for i, size := range []int{512 * kib, 3 * mib, 512 * kib} {
			writer.Start(soon(t), message(to.at("x"), i, size))
		}
		for i := range 3 {
			p := receive(t, reader, "x", i)
			from.awaitWaitingSends(2 - i)
			from.staysAt(int64(len(p.At(0).Data)))
			require.NoError(t, p.Close())
		}
	}, "--channel-limit", "1MiB")
}

func TestSmallPassesNeitherWaitBehindALargeOneNorStarveIt(t *testing.T) {
	a := newHost(t).worker("a")
	small, large := a.dial("small"), a.dial("large")
	send(t, large, keyed("hog", 1, 4*mib))
	receipt := large.Start(soon(t), message("a/large", 2, 6*mib))
	a.awaitWaitingSends(1)
	for i := range 100 {
		send(t, small, message("a/small", i, 100*kib))
		consume(t, small, "small", i)
	}

	// From here on, some small passes are always in the arena, if they may be.
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	streaming := background(t, func() error {
		for ctx.Err() == nil {
			_ = small.Send(ctx, message("a/small", 0, 100*kib))
		}
		return nil
	})
	a.awaitWaitingSends(2)
	require.NoError(t, large.Drop(soon(t), "a/hog"))
	eventually(t, "the large pass is accepted", func() (bool, any) {
		if p, err := small.Recv(within(t, moment), "small"); err == nil {
			require.NoError(t, p.Close())
		}
		return receipt.Accepted(within(t, time.Millisecond)) == nil, nil
	})
	cancel()
	require.NoError(t, streaming())
	consume(t, large, "large", 2)
}

func TestAFullArenaSpillsToUnnamedFiles(t *testing.T) {
	h := newHost(t)
	require.NoError(t, os.Mkdir(h.path("spill"), 0o700))
	const after = 400 * time.Millisecond
	a, b := h.worker("a", "--spill", "spill", "--spill-after", after.String()), h.worker("b")
	writer, reader := a.dial("writer"), b.dial("reader")
	send(t, writer, message("b/x", 1, 8*mib))
	start := time.Now()
	send(t, writer, message("b/x", 2, mib))
	assert.GreaterOrEqual(t, time.Since(start), after)
	send(t, writer, message("b/x", 3, 9*mib))

	assert.EqualValues(t, 10*mib, a.status().Arena.SpilledBytes)
	assert.Contains(t, h.run("status --worker a"), "spill files")
	assert.Empty(t, list(t, h.path("spill")))
	consume(t, reader, "x", 1, 2, 3)
	awaitEmpty(a, b)
}

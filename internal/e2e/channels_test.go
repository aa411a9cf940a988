package e2e

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestConsumersOfAChannelShareItsPasses(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		writer, one, other := from.dial("writer"), to.dial("one"), to.dial("other")
		for i := range 3 {
			send(t, writer, message(to.at("x"), 2*i, 8), message(to.at("x"), 2*i+1, 8))
			consume(t, one, "x", 2*i)
			consume(t, other, "x", 2*i+1)
		}
	})
}

func TestABatchGivesEachPassItsOwnAddresses(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	var batch []client.Message
	for i := range 64 {
		batch = append(batch, message(fmt.Sprintf("b/own%d a/all", i), i, kib, 64*i))
	}
	receipt := submit(t, a.dial("writer"), batch...)
	require.NoError(t, receipt.Staged(soon(t)))
	copied, total := receipt.Copied()
	assert.Equal(t, a.status().Arena.UsedBytes, total)
	assert.Equal(t, total, copied)

	near, far := a.dial("near"), b.dial("far")
	next := 0
	for _, want := range []int{50, 14} {
		passes, err := near.RecvMany(soon(t), "all", 50)
		require.NoError(t, err)
		require.Len(t, passes, want)
		for _, p := range passes {
			expect(t, next, p, nil)
			passes = append(passes, receive(t, far, fmt.Sprint("own", next), next))
			next++
		}
		require.NoError(t, client.CloseAll(passes))
	}
	require.NoError(t, receipt.Done(soon(t)))
	awaitEmpty(a, b)
}

func TestFanOutGivesAResultForEachDestination(t *testing.T) {
	h := newHost(t)
	a, b, c := h.worker("a"), h.worker("b"), h.worker("c")
	writer := a.dial("writer")
	receipt := writer.Start(soon(t), message("a/x nobody/x b/x", 1, kib))
	err := receipt.Accepted(soon(t))
	assert.Equal(t, []client.Result{client.OK, client.Failed, client.OK}, results(t, err))
	assert.ErrorIs(t, err, client.ErrUnreachable)

	consume(t, a.dial("reader"), "x", 1)
	p := receive(t, b.dial("picky"), "x", 1)
	require.NoError(t, p.Fail("not to my taste"))
	require.NoError(t, p.Close())
	err = receipt.Done(soon(t))
	assert.Equal(t, []client.Result{client.OK, client.Failed, client.Failed}, results(t, err))
	assert.ErrorIs(t, err, client.ErrRejected)
	assert.ErrorContains(t, err, "not to my taste")

	send(t, writer, message("c/x", 2, 8))
	consume(t, c.dial("reader"), "x", 2)
	c.pause()
	ctx, cancel := context.WithCancel(t.Context())
	receipt = writer.Start(ctx, message("a/x c/x", 3, kib))
	consume(t, a.dial("reader"), "x", 3)
	cancel()
	assert.Equal(t, client.Unknown, results(t, receipt.Accepted(soon(t)))[1])
	c.resume()
	awaitEmpty(a, b, c)
}

func TestAPassFailsAfterThreeConsumersDieWithIt(t *testing.T) {
	onEveryPath(t, func(t *testing.T, from, to *worker) {
		writer, reader := from.dial("writer"), to.dial("reader")
		receipt := submit(t, writer, message(to.at("x"), 1, kib))
		send(t, writer, message(to.at("x"), 2, kib))
		for death := range 3 {
			to.awaitChannel("x", 2, 0)
			for range 4 { // a requeue is not a delivery
				p := receive(t, reader, "x", 1)
				assert.Equal(t, death > 0, p.Redelivered())
				require.NoError(t, p.Requeue())
				require.NoError(t, p.Release())
			}
			to.awaitChannel("x", 2, 0)
			to.clientProcess().do("recv x").do("verify").kill()
		}
		err := receipt.Done(soon(t))
		assert.ErrorIs(t, err, client.ErrRejected)
		assert.ErrorContains(t, err, "3 times")
		consume(t, reader, "x", 2)
	})
}

func TestACleanCloseFinishesOnlyWhatTheCallerWasHanded(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		writer, reader := from.dial("writer"), to.dial("reader")
		handed := submit(t, writer, message(to.at("x"), 1, kib))
		send(t, writer, message(to.at("x"), 2, kib))
		p := receive(t, reader, "x", 1)

		// The worker answers this call only after the client has closed.
		to.pause()
		ctx := soon(t)
		blocked := background(t, func() error { _, err := reader.Recv(ctx, "x"); return err })
		time.Sleep(moment)
		require.NoError(t, reader.Close())
		assert.ErrorIs(t, blocked(), client.ErrClosed)
		to.resume()

		require.NoError(t, handed.Done(soon(t)))
		require.NoError(t, p.Release())
		p = receive(t, to.dial("next"), "x", 2)
		assert.False(t, p.Redelivered())
		require.NoError(t, p.Close())
	})
}

func TestOnlyWaitingPassesAreCancelledExpiredOrPurged(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		writer, reader := from.dial("writer"), to.dial("reader")
		taken := submit(t, writer, message(to.at("x"), 1, kib))
		p := receive(t, reader, "x", 1)
		taken.Cancel()

		cancelled := submit(t, writer, message(to.at("x"), 2, kib))
		cancelled.Cancel()
		assert.ErrorIs(t, cancelled.Done(soon(t)), client.ErrCancelled)

		brief := message(to.at("x"), 3, kib)
		brief.TTL = 20 * time.Millisecond
		assert.ErrorIs(t, writer.Start(soon(t), brief).Done(soon(t)), client.ErrExpired)

		purged := submit(t, writer, message(to.at("x"), 4, kib), message(to.at("x"), 5, kib))
		count, err := writer.Purge(soon(t), to.at("x"))
		require.NoError(t, err)
		assert.Equal(t, 2, count)
		assert.ErrorIs(t, purged.Done(soon(t)), client.ErrPurged)

		from.awaitUsed(kib)
		require.NoError(t, verify(p))
		require.NoError(t, p.Close())
		assert.NoError(t, taken.Done(soon(t)))
	})
}

func TestAnAcceptedPassOutlivesItsContextAndItsProducer(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		ctx, cancel := context.WithCancel(t.Context())
		require.NoError(t, from.dial("writer").Start(ctx, message(to.at("x"), 1, kib)).Accepted(soon(t)))
		cancel()
		from.clientProcess().do("send", to.at("x"), kib).kill()
		from.staysAt(2 * kib)
		consume(t, to.dial("reader"), "x", 1, 0)
	})
}

func TestAnIdleChannelIsForgotten(t *testing.T) {
	a := newHost(t).worker("a")
	c := a.dial("reader")
	ctx, cancel := context.WithCancel(t.Context())
	blocked := background(t, func() error { _, err := c.Recv(ctx, "x"); return err })
	a.awaitChannel("x", 0, 1)
	cancel()
	assert.ErrorIs(t, blocked(), context.Canceled)
	awaitEmpty(a)
}

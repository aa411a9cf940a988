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

//go:build cgo

package client_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestSendsArriveInCallOrderWhateverTheirSize(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *testWorker) {
		writer, reader, ctx := from.dial("writer"), to.dial("reader"), soon(t)
		count := either(500, 2000)
		sent := background(t, func() (err error) {
			random := rand.New(rand.NewPCG(1, 2))
			sizes := []int{0, 8, 8, 100, kib, kib, 30 * kib, 100 * kib, 300 * kib, 3 * mib}
			for i := 0; i < count && err == nil; i++ {
				m := message(to.at("x"), i, sizes[random.IntN(len(sizes))])
				if random.IntN(4) == 0 {
					err = writer.Send(ctx, m)
				} else {
					writer.Start(ctx, m)
				}
			}
			return err
		})
		for i := range count {
			consume(t, reader, "x", i)
		}
		require.NoError(t, sent())
	})
}

func TestAPassIsBuiltInPlace(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *testWorker) {
		writer, m := from.dial("writer"), message(to.at("x"), 1, mib, 0, 64)
		reserve := func() *client.Reservation {
			r, err := writer.Reserve(soon(t), m.Tensors...)
			require.NoError(t, err)
			return r
		}
		r, envelope := reserve(), client.Message{To: m.To, Metadata: m.Metadata}
		from.awaitUsed(mib + 64)
		for i := range r.Tensors {
			copy(r.Tensors[i].Data, m.Tensors[i].Data)
		}
		receipt := r.Start(soon(t), envelope)
		r.Abort()
		assert.ErrorIs(t, r.Send(soon(t), envelope), client.ErrInvalid)
		consume(t, to.dial("reader"), "x", 1)
		require.NoError(t, receipt.Done(soon(t)))

		reserve().Abort()
		assert.ErrorIs(t, reserve().Send(soon(t), m), client.ErrInvalid, "the message lists tensors")
		assert.ErrorIs(t, reserve().Send(soon(t), client.Message{}), client.ErrInvalid, "it has no destination")
		assert.ErrorIs(t, reserve().Send(within(t, 0), envelope), context.DeadlineExceeded)
	})
}

func TestTheSourceMayChangeOnceItIsStaged(t *testing.T) {
	a := startWorker(t)
	c := a.dial("both")
	for i, size := range []int{kib, kib, 4 * mib} {
		m := message("a/x", i, size)
		m.Tensors[0].Data = bytes.Clone(m.Tensors[0].Data)
		data, receipt := m.Tensors[0].Data, c.Start(soon(t), m)
		m.To[0], m.Tensors[0].Shape[0], m.Metadata["number"] = "", 0, ""
		require.NoError(t, receipt.Staged(soon(t)))
		clear(data)
		consume(t, c, "x", i)
	}
}

func TestAFullArenaReachesTheCaller(t *testing.T) {
	a := startWorker(t)
	c := a.dial("both")
	send(t, c, message("a/x", 1, 4*mib), message("a/x", 2, 4*mib))
	assert.ErrorIs(t, c.TrySend(soon(t), message("a/y", 3, 64)), client.ErrFull)

	err := c.Send(soon(t), message("a/y", 4, 9*mib))
	assert.ErrorIs(t, err, client.ErrTooLarge)
	assert.ErrorContains(t, err, "9.0 MiB")
	assert.ErrorContains(t, err, "8.0 MiB")

	ctx, cancel := context.WithCancel(t.Context())
	sending := background(t, func() error { return c.Send(ctx, message("a/y", 5, mib)) })
	reserving := background(t, func() error { _, err := c.Reserve(ctx, message("", 6, mib).Tensors...); return err })
	a.awaitWaitingSends(2)
	waiting := c.Start(soon(t), message("a/y", 7, 4*mib))
	a.awaitWaitingSends(3)
	cancel()
	assert.ErrorIs(t, sending(), context.Canceled)
	assert.ErrorIs(t, reserving(), context.Canceled)

	consume(t, c, "x", 1, 2)
	require.NoError(t, waiting.Accepted(soon(t)))
	consume(t, c, "y", 7)
	awaitEmpty(a)
}

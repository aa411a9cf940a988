package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestSendsArriveInCallOrderWhateverTheirSize(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		writer, reader, ctx := from.dial("writer"), to.dial("reader"), soon(t)
		count := scaled(2000)
		sent := background(t, func() (err error) {
			random := rand.New(rand.NewPCG(1, 2))
			sizes := []int{0, 8, 8, 100, kib, kib, 30 * kib, 100 * kib, 300 * kib, 3 * mib}
			for i := 0; i < count && err == nil; i++ {
				if m := message(to.at("x"), i, sizes[random.IntN(len(sizes))]); random.IntN(4) == 0 {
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

func TestImpatientReceivesLoseAndReorderNothing(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		writer, reader, ctx := from.dial("writer"), to.dial("reader"), soon(t)
		count := scaled(1200)
		sent := background(t, func() (err error) {
			for i := 0; i < count && err == nil; i++ {
				err = writer.Send(ctx, message(to.at("x"), i, 64))
			}
			return err
		})
		for next, try := 0, 0; next < count; try++ {
			require.NoError(t, ctx.Err())
			p, err := reader.Recv(within(t, time.Duration(try%40)*10*time.Microsecond), "x")
			if err != nil {
				require.ErrorIs(t, err, context.DeadlineExceeded)
				continue
			}
			require.NoError(t, expect(t, next, p, nil).Close())
			next++
		}
		require.NoError(t, sent())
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

func TestInvalidRequestsFailAndLeaveTheClientUsable(t *testing.T) {
	a := newHost(t).worker("a")
	c, ctx := a.dial("both"), soon(t)
	for name, spoil := range map[string]func(*client.Message){
		"no destination":   func(m *client.Message) { m.To = nil },
		"a bad address":    func(m *client.Message) { m.To = []string{"inbox"} },
		"a negative ttl":   func(m *client.Message) { m.TTL = -1 },
		"a name twice":     func(m *client.Message) { m.Tensors[1].Name = "t0" },
		"too little data":  func(m *client.Message) { m.Tensors[0].Shape = []int64{9} },
		"an unknown dtype": func(m *client.Message) { m.Tensors[0].DType = 200 },
		"device memory":    func(m *client.Message) { m.Tensors[0].Data, m.Tensors[0].DevicePtr = nil, 4096 },
	} {
		for _, size := range []int{8, mib} { // from a lease, and not
			m := message("a/x", 1, 8, size)
			spoil(&m)
			assert.ErrorIs(t, c.Send(ctx, m), client.ErrInvalid, name)
			send(t, c, message("a/x", 2, 8))
			consume(t, c, "x", 2)
		}
	}
	assert.ErrorIs(t, c.Send(ctx), client.ErrInvalid)
	_, err := c.Recv(ctx, "")
	assert.ErrorIs(t, err, client.ErrInvalid)
	_, err = c.RecvMany(ctx, "x", 0)
	assert.ErrorIs(t, err, client.ErrInvalid)
	_, err = c.Reserve(ctx, tensor.Tensor{Name: "t", DType: tensor.U8, Shape: []int64{-1}})
	assert.ErrorIs(t, err, client.ErrInvalid)
	awaitEmpty(a)
}

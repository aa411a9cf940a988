//go:build cgo

package client_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestAClosedClientKeepsWhatItMayStillWrite(t *testing.T) {
	a := startWorker(t)
	writer, other := a.dial("writer"), a.dial("other")
	r, err := writer.Reserve(soon(t), message("", 1, 5*mib).Tensors...)
	require.NoError(t, err)
	require.NoError(t, writer.Close())
	waiting := other.Start(soon(t), message("a/x", 2, 5*mib))
	a.awaitWaitingSends(1)
	a.staysAt(5 * mib)
	clear(r.Tensors[0].Data)

	assert.ErrorIs(t, r.Send(soon(t), client.Message{To: []string{"a/x"}}), client.ErrClosed)
	require.NoError(t, waiting.Accepted(soon(t)))
	consume(t, other, "x", 2)
	awaitEmpty(a)
}

func TestClosingOrCancellingDuringACopyHarmsNobody(t *testing.T) {
	a := startWorker(t)
	other := a.dial("other")
	// A transposed source makes the copy slow enough to be caught.
	slow := client.Message{To: []string{"a/slow"}, Tensors: []tensor.Tensor{
		{Name: "t", DType: tensor.U8, Shape: []int64{2048, 3072}, Strides: []int64{1, 2048}, Data: pattern(0, "t", 6*mib)},
	}}
	for i := range 6 {
		writer := a.dial("writer")
		ctx, cancel := context.WithCancel(t.Context())
		receipt := writer.Start(ctx, slow)
		a.awaitUsed(6 * mib)
		next := other.Start(soon(t), message("a/x", i, 6*mib))
		time.Sleep(time.Millisecond)
		[]func(){func() { _ = writer.Close() }, cancel, receipt.Cancel}[i%3]()
		if err := receipt.Accepted(soon(t)); err != nil {
			assert.True(t, errors.Is(err, client.ErrClosed) || errors.Is(err, client.ErrCancelled), err)
		}
		eventually(t, "the next send has room", func() (bool, any) {
			_, err := other.Purge(soon(t), "a/slow")
			return err == nil && next.Accepted(within(t, time.Millisecond)) == nil, err
		})
		consume(t, other, "x", i)
		cancel()
		awaitEmpty(a)
	}
}

func TestGoroutinesShareAClientThroughSignalsAndClose(t *testing.T) {
	a := startWorkerIn(t, t.TempDir(), "a") // The test is not parallel, since it signals the whole process.
	c, ctx := a.dial("shared"), soon(t)
	var passes atomic.Int64
	var closing atomic.Bool
	roundTrip := func(channel string, number int) error {
		if err := c.Send(ctx, message("a/"+channel, number, 1<<(number%18))); err != nil {
			return err
		}
		p, err := c.Recv(ctx, channel)
		if err != nil {
			return err
		}
		if numberOf(p) != number {
			t.Errorf("%s gave pass %d in place of %d", channel, numberOf(p), number)
		}
		assert.NoError(t, verify(p))
		return p.Close()
	}
	var all sync.WaitGroup
	for g := range 64 {
		all.Go(func() {
			var err error
			for number := g; err == nil; number++ {
				err = roundTrip(fmt.Sprint("x", g), number)
				passes.Add(1)
			}
			assert.True(t, closing.Load(), "before the close: %v", err)
			assert.ErrorIs(t, err, client.ErrClosed)
		})
	}
	for passes.Load() < either[int64](5000, 20_000) && ctx.Err() == nil && !t.Failed() {
		assert.NoError(t, errors.Join(syscall.Kill(os.Getpid(), syscall.SIGURG), syscall.Kill(os.Getpid(), syscall.SIGWINCH)))
		time.Sleep(50 * time.Microsecond)
	}
	closing.Store(true)
	assert.NoError(t, c.Close())
	require.NoError(t, background(t, func() error { all.Wait(); return nil })())
	a.await("sees the client go", func(s *client.Status) bool { return s.Clients == 1 && s.Arena.LentBytes == 0 })
	for _, channel := range a.status().Channels {
		_, err := a.observer.Purge(soon(t), a.at(channel.Name))
		require.NoError(t, err)
	}
	awaitEmpty(a)
}

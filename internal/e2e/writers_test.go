package e2e

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestAPassIsBuiltInPlace(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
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
	a := newHost(t).worker("a")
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

func TestAKilledWritersReservationReturnsUnread(t *testing.T) {
	a := newHost(t).worker("a")
	const size = 8 * mib * 4 / 10 &^ 63
	for range 10 {
		writer := a.clientProcess().do("reserve -", size)
		a.awaitHeld("client child", size)
		writer.kill()
		awaitEmpty(a)
	}
	assert.Zero(t, a.status().PassesStaged)
}

func TestAWriterKilledAtAnyPointDeliversOnlyWholePasses(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		marker, reader := from.dial("marker"), to.dial("reader")
		for _, size := range []int{kib, 100 * kib, mib, 3 * mib} {
			clients := from.status().Clients
			writer := from.clientProcess().do("flood", to.at("x"), size)
			consume(t, reader, "x", 0, 1, 2)
			writer.kill()
			from.await("sees the writer go", func(s *client.Status) bool { return s.Clients == clients })
			send(t, marker, message(to.at("x"), -1))
			for next := 3; ; next++ {
				p, err := reader.Recv(soon(t), "x")
				require.NoError(t, err)
				if numberOf(p) < 0 {
					require.NoError(t, p.Close())
					break
				}
				require.NoError(t, expect(t, next, p, nil).Close())
			}
		}
		assert.Zero(t, from.status().Arena.LentBytes)
	})
}

func TestAClosedClientKeepsWhatItMayStillWrite(t *testing.T) {
	a := newHost(t).worker("a")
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
	a := newHost(t).worker("a")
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

func TestLeasesAreCappedAndShownApart(t *testing.T) {
	a := newHost(t).worker("a")
	var most int64
	for i := range 12 {
		c := a.dial("writer")
		for range 6 {
			send(t, c, message("a/x", i, 64*kib))
			consume(t, c, "x", i)
			most = max(most, a.status().Arena.LentBytes)
		}
		if i == 0 {
			assert.Positive(t, most)
			assert.LessOrEqual(t, most, int64(8*mib/16), "lent to one client")
		}
		a.awaitUsed(0)
	}
	assert.LessOrEqual(t, most, int64(8*mib/8), "lent to all")
	a.await("takes back idle leases", func(s *client.Status) bool { return s.Arena.LentBytes == 0 })
}

func TestLeasesAreRecalledForASendThatNeedsThem(t *testing.T) {
	a := newHost(t).worker("a")
	busy, large := a.dial("busy"), a.dial("large")
	send(t, busy, message("a/x", 1, kib))
	consume(t, busy, "x", 1)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	streaming := background(t, func() error { // so that its lease is never idle
		for ctx.Err() == nil {
			_ = busy.Send(ctx, message("a/x", 1, 64))
			_, _ = busy.Purge(t.Context(), "a/x")
		}
		return nil
	})
	send(t, large, message("a/y", 2, 8*mib))
	consume(t, large, "y", 2)
	cancel()
	require.NoError(t, streaming())
}

func TestARecallIsOnlyARequest(t *testing.T) {
	a := newHost(t).worker("a")
	c, writer := a.dial("other"), a.clientProcess()
	eventually(t, "a stopped writer has a lease", func() (bool, any) {
		writer.resume()
		writer.do("send a/x", kib).pause()
		consume(t, c, "x", 0)
		time.Sleep(moment)
		return a.status().Arena.LentBytes > 0, nil
	})
	assert.ErrorContains(t, c.Send(within(t, time.Second), message("a/x", 1, 8*mib)), "lent has held")
	writer.resume()
	send(t, c, message("a/x", 1, 8*mib))
}

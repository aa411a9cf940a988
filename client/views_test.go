//go:build cgo

package client_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestReleaseAndFinishComeInEitherOrder(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *testWorker) {
		writer, reader := from.dial("writer"), to.dial("reader")
		receipt := submit(t, writer, message(to.at("x"), 1, mib))
		p := receive(t, reader, "x", 1)
		require.NoError(t, p.Finish())
		require.NoError(t, receipt.Done(soon(t)))
		from.churn()
		require.NoError(t, verify(p))
		require.NoError(t, p.Release())
		assert.Nil(t, p.At(0).Data)
		from.awaitUsed(0)

		// Until it is finished, the channel keeps the whole pass.
		receipt = submit(t, writer, message(to.at("x"), 2, mib))
		p = receive(t, reader, "x", 2)
		require.NoError(t, p.Release())
		from.churn()
		require.NoError(t, p.Requeue())
		p = receive(t, reader, "x", 2)
		require.NoError(t, p.Release())
		require.NoError(t, p.Finish())
		require.NoError(t, receipt.Done(soon(t)))
	})
}

func TestTensorsAreReleasedSingly(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *testWorker) {
		send(t, from.dial("writer"), message(to.at("x"), 1, mib, 2*mib, 3*mib, 0))
		p := receive(t, to.dial("reader"), "x", 1)
		require.NoError(t, p.Finish())
		assert.ErrorIs(t, p.Release("t0", "t9"), client.ErrNotFound)
		require.NoError(t, p.Release("t1", "t1"))
		require.NoError(t, p.Release("t1"))
		from.awaitUsed(4 * mib)
		require.NoError(t, p.Release("t3", "t0"))
		from.awaitUsed(3 * mib)

		from.churn()
		released, _ := p.Tensor("t1")
		kept, _ := p.Tensor("t2")
		assert.Nil(t, released.Data)
		assert.Len(t, kept.Data, 3*mib)
		require.NoError(t, verify(p))
		require.NoError(t, p.Release("t2"))
	})
}

func TestOneTensorDeliveredTwiceHasTwoHolds(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *testWorker) {
		reader := to.dial("reader")
		send(t, from.dial("writer"), message(to.at("x")+" "+to.at("y"), 1, mib))
		requeued := receive(t, reader, "x", 1)
		require.NoError(t, requeued.Requeue())
		again, other := receive(t, reader, "x", 1), receive(t, reader, "y", 1)
		assert.Same(t, &again.At(0).Data[0], &other.At(0).Data[0], "both are views of one copy")
		require.NoError(t, errors.Join(again.Close(), other.Close()))
		from.churn()
		require.NoError(t, verify(requeued))
		require.NoError(t, requeued.Close())
	})
}

func TestExtraReleasesFreeNothing(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *testWorker) {
		writer, careless, careful := from.dial("writer"), to.dial("careless"), to.dial("careful")
		send(t, writer, message(to.at("x")+" "+to.at("y"), 1, 6*mib))
		old, other := receive(t, careless, "x", 1), receive(t, careful, "y", 1)
		overdo := func() { require.NoError(t, errors.Join(old.Close(), old.Release(), old.Release("t0"), old.Close())) }
		require.NoError(t, other.Finish())
		overdo()
		from.churn()
		require.NoError(t, verify(other))
		require.NoError(t, other.Release())

		send(t, writer, message(to.at("x"), 2, 6*mib))
		reused := receive(t, careless, "x", 2)
		require.NoError(t, reused.Finish())
		overdo()
		from.churn()
		require.NoError(t, verify(reused))
		require.NoError(t, reused.Release())
	})
}

func TestViewsOutliveClose(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *testWorker) {
		send(t, from.dial("writer"), message(to.at("x"), 1, mib, mib))
		clients := to.status().Clients
		reader := to.dial("reader")
		p := receive(t, reader, "x", 1)
		require.NoError(t, errors.Join(reader.Close(), reader.Close()))
		_, err := reader.Status(soon(t))
		assert.ErrorIs(t, err, client.ErrClosed)

		require.NoError(t, p.Release("t0"))
		from.awaitUsed(mib)
		from.churn()
		require.NoError(t, verify(p))
		require.NoError(t, p.Close())
		to.await("sees the reader go", func(s *client.Status) bool { return s.Clients == clients })
	})
}

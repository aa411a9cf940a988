package e2e

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestAFannedOutTensorIsFreedAfterTheLastOfThreePeers(t *testing.T) {
	h := newHost(t)
	a, b, c, d := h.worker("a"), h.worker("b"), h.worker("c"), h.worker("d")
	writer := a.dial("writer")
	receipt := submit(t, writer, message("b/x c/x d/x", 1, mib))
	consume(t, b.dial("reader"), "x", 1)
	a.awaitHeld("worker b", 0)
	h.run("purge c/x")
	a.awaitHeld("worker c", 0)
	a.staysAt(mib)
	d.kill()
	assert.Equal(t, []client.Result{client.OK, client.Failed, client.Unknown}, results(t, receipt.Done(soon(t))))
	awaitEmpty(a, b, c)
	send(t, writer, message("a/x", 2, 8*mib))
}

func TestAConsumerMovesItsViewsWhenItsWorkerDies(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	writer, reader := a.dial("writer"), b.dial("reader")
	b.dial("idle")
	read := submit(t, writer, message("b/x", 1, mib, mib, mib))
	unread := submit(t, writer, message("b/x", 2, mib))
	send(t, writer, keyed("k", 3, mib, mib), message("b/empty", 4, 0))
	p, fetched := receive(t, reader, "x", 1), fetch(t, reader, "a/k", 3, "t1")
	receive(t, reader, "empty", 4)
	require.NoError(t, writer.Drop(soon(t), "a/k"))
	require.NoError(t, p.Release("t0"))

	b.kill()
	assert.ErrorIs(t, read.Done(soon(t)), client.ErrLost)
	assert.ErrorIs(t, unread.Done(soon(t)), client.ErrLost)
	a.awaitHeld("client reader", 3*mib)
	a.awaitHeld("orphans of b", 0)
	a.awaitUsed(3 * mib)
	a.churn()
	require.NoError(t, verify(fetched))
	require.NoError(t, fetched.Release())

	require.NoError(t, p.Release("t2"))
	a.awaitUsed(mib)
	require.NoError(t, reader.Close())
	a.churn()
	require.NoError(t, verify(p))
	assert.ErrorIs(t, p.Close(), client.ErrLost)
	awaitEmpty(a)
}

func TestAClosedConsumerMovesItsViewsToo(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	send(t, a.dial("writer"), message("b/x", 1, mib), message("b/x", 2, mib))
	reader := b.dial("reader")
	p := receive(t, reader, "x", 1)
	require.NoError(t, reader.Close())
	b.kill()
	a.awaitUsed(mib)
	a.churn()
	require.NoError(t, verify(p))
	require.NoError(t, p.Release())
	awaitEmpty(a)
}

func TestAStoppedConsumerKeepsTheOrphansOfItsDeadWorker(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	writer := a.dial("writer")
	receipt := submit(t, writer, message("b/x", 1, mib), message("b/x", 2, 2*mib))
	reader := b.clientProcess().do("recv x")
	reader.pause()
	b.kill()
	assert.ErrorIs(t, receipt.Done(soon(t)), client.ErrLost)
	a.awaitHeld("orphans of b", 3*mib)
	a.churn()

	// The next life of b has nothing to do with them.
	b = h.worker("b")
	send(t, writer, message("b/x", 3, mib))
	consume(t, b.dial("reader"), "x", 3)
	a.staysAt(3 * mib)

	reader.resume()
	a.awaitUsed(mib)
	a.churn()
	reader.do("verify").kill()
	awaitEmpty(a, b)
}

func TestWorkersSendToEachOtherAtOnce(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	ca, cb := a.dial("both"), b.dial("both")
	there, back := ca.Start(soon(t), message("b/x", 1, kib)), cb.Start(soon(t), message("a/x", 2, kib))
	consume(t, cb, "x", 1)
	consume(t, ca, "x", 2)
	assert.NoError(t, there.Done(soon(t)))
	assert.NoError(t, back.Done(soon(t)))
	awaitEmpty(a, b)
}

func TestARetiredSegmentGoesFromOwnerPeerAndClients(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("retiring", "--segment", "1MiB", "--retire-after", "50ms"), h.worker("b")
	idle := segmentUses(a.pid(), a.name)
	send(t, a.dial("writer"), message("b/x", 1, 4*mib))
	reader := b.clientProcess().do("recv x").do("finish")
	others := []int{b.pid(), reader.pid(), os.Getpid()}
	a.staysAt(4 * mib)
	for _, pid := range others {
		assert.Positive(t, segmentUses(pid, a.name))
	}

	reader.do("verify").do("release")
	a.await("has one small segment", func(s *client.Status) bool { return s.Arena.CapacityBytes == mib })
	awaitSegmentUses(t, a.pid(), a.name, idle)
	for _, pid := range others {
		awaitSegmentUses(t, pid, a.name, 0)
	}
}

func TestEmptySegmentsMakeRoomForALargerOne(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		writer, reader := from.dial("writer"), to.dial("reader")
		for i, sizes := range [][]int{{mib, mib, mib, mib, mib, mib, mib, mib}, {8 * mib}, {kib}, {3 * mib, 5 * mib}} {
			send(t, writer, message(to.at("x"), i, sizes...))
			consume(t, reader, "x", i)
			assert.LessOrEqual(t, from.status().Arena.CapacityBytes, int64(8*mib))
		}
	}, "--segment", "1MiB")
}

func TestADeadOwnersSegmentGoesWithTheLastView(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a", "--segment", "1MiB"), h.worker("b")
	send(t, a.dial("writer"), message("b/x", 1, mib), message("b/x", 2, mib), message("b/unread", 3, mib))
	reader := b.clientProcess().do("recv x").do("finish").do("release").do("recv x")
	assert.Equal(t, 2, segmentUses(reader.pid(), "a"))
	a.kill()
	awaitSegmentUses(t, b.pid(), "a", 0)
	awaitSegmentUses(t, reader.pid(), "a", 1)
	reader.do("verify").do("finish").do("release")
	awaitSegmentUses(t, reader.pid(), "a", 0)
	awaitEmpty(b)
}

package e2e

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestAKeyIsFetchedAnyNumberOfTimesUntilItIsDropped(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		reader := to.dial("reader")
		receipt := submit(t, from.dial("writer"), keyed("kv/7", 1, mib, 0, 2*mib))
		for range 3 {
			p := fetch(t, reader, "a/kv/7", 1)
			assert.Equal(t, 3, p.Len())
			require.NoError(t, p.Close())
		}
		_, err := reader.Fetch(soon(t), "a/kv/7", "t0", "t9")
		assert.ErrorIs(t, err, client.ErrNotFound)
		some := fetch(t, reader, "a/kv/7", 1, "t2", "t1")
		assert.Equal(t, []string{"t2", "t1"}, []string{some.At(0).Name, some.At(1).Name})

		require.NoError(t, reader.Drop(soon(t), "a/kv/7"))
		require.NoError(t, receipt.Done(soon(t)))
		assert.ErrorIs(t, reader.Drop(soon(t), "a/kv/7"), client.ErrNotFound)
		_, err = reader.Fetch(soon(t), "a/kv/7")
		assert.ErrorIs(t, err, client.ErrNotFound)
		from.awaitUsed(2 * mib)
		from.churn()
		require.NoError(t, verify(some))
		require.NoError(t, some.Close())
	})
}

func TestAwaitWaitsForAKeyToBePublished(t *testing.T) {
	onEveryPath(t, func(t *testing.T, from, to *worker) {
		reader, ctx := to.dial("reader"), soon(t)
		var p *client.Pass
		awaited := background(t, func() (err error) { p, err = reader.Await(ctx, "a/k", "t1"); return err })
		_, err := reader.Await(within(t, moment), "a/k")
		assert.ErrorIs(t, err, context.DeadlineExceeded)

		send(t, from.dial("writer"), keyed("k", 1, kib, kib))
		err = awaited()
		assert.Equal(t, 1, expect(t, 1, p, err).Len())
		require.NoError(t, p.Close())
		require.NoError(t, reader.Drop(ctx, "a/k"))
	})
}

func TestAwaitFailsWhenTheOwnerOfTheKeyDies(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	reader, ctx := b.dial("reader"), soon(t)
	awaited := background(t, func() error { _, err := reader.Await(ctx, "a/k"); return err })
	b.await("has a peer", func(s *client.Status) bool { return len(s.Peers) == 1 })
	a.kill()
	assert.ErrorIs(t, awaited(), client.ErrLost)
	_, err := reader.Fetch(ctx, "a/k")
	assert.ErrorIs(t, err, client.ErrUnreachable)
}

func TestOnlyPublishedKeysExistAndAreListed(t *testing.T) {
	onEveryPath(t, func(t *testing.T, from, to *worker) {
		writer, reader, ctx := from.dial("writer"), to.dial("reader"), soon(t)
		awaited := background(t, func() error {
			p, err := reader.Await(ctx, "a/kv/awaited")
			if err == nil {
				err = p.Close()
			}
			return err
		})
		_, err := reader.Await(within(t, moment), "a/kv/awaited")
		require.ErrorIs(t, err, context.DeadlineExceeded)
		send(t, writer, keyed("kv/2", 1, mib), keyed("other", 1, 8), keyed("kv/1", 1, 8))
		for address, want := range map[string]bool{"a/kv/2": true, "a/kv": false, "a/kv/awaited": false, "other": from == to} {
			exists, err := reader.Exists(ctx, address)
			require.NoError(t, err)
			require.Equal(t, want, exists, address)
		}
		require.Zero(t, to.status().BytesPulled)
		keys, err := writer.Keys(ctx, "kv/")
		require.NoError(t, err)
		require.Equal(t, []string{"kv/1", "kv/2"}, keys)

		send(t, writer, keyed("kv/awaited", 1, 8))
		require.NoError(t, awaited())
		keys, err = writer.Keys(ctx, "")
		require.NoError(t, err)
		for _, key := range keys {
			require.NoError(t, reader.Drop(ctx, from.at(key)))
		}
	})
}

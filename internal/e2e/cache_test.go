package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

// prefix returns the keys and entries of one, with a tensor of each size in every entry. Its keys are not text.
func prefix(length int, sizes ...int) (keys []string, entries []client.CacheEntry) {
	for i := range length {
		keys = append(keys, fmt.Sprint("\xff\x00", i))
		entries = append(entries, client.CacheEntry{Key: keys[i], Tensors: message("", i, sizes...).Tensors})
	}
	return keys, entries
}

func putEntries(t *testing.T, cache *client.Cache, copied int, entries ...client.CacheEntry) {
	t.Helper()
	count, err := cache.Put(soon(t), entries...)
	require.NoError(t, err)
	require.Equal(t, copied, count, "the entries that were copied")
}

func requireMatch(t *testing.T, cache *client.Cache, want int, keys ...string) {
	t.Helper()
	count, err := cache.Match(soon(t), keys...)
	require.NoError(t, err)
	require.Equal(t, want, count, "the keys that matched")
}

func requireEntries(t *testing.T, want []client.CacheEntry, got []*client.Pass) {
	t.Helper()
	require.Len(t, got, len(want))
	for i, entry := range want {
		require.Equal(t, len(entry.Tensors), got[i].Len())
		for n, sent := range entry.Tensors {
			came := got[i].At(n)
			require.Equal(t, []any{sent.Name, sent.DType, sent.Shape}, []any{came.Name, came.DType, came.Shape})
			require.True(t, bytes.Equal(sent.Data, came.Data), "tensor %d of entry %d has the wrong bytes", n, i)
		}
	}
}

func getEntries(t *testing.T, cache *client.Cache, want []client.CacheEntry, keys ...string) []*client.Pass {
	t.Helper()
	got, err := cache.Get(soon(t), keys...)
	require.NoError(t, err)
	requireEntries(t, want, got)
	return got
}

func TestCacheEntriesOutliveTheirWriterAndReachEveryWorker(t *testing.T) {
	onEveryPath(t, func(t *testing.T, from, to *worker) {
		if from.host != to.host {
			connectPeers(from, to)
		}
		keys, entries := prefix(5, 3, 0, 600*kib) // too large to travel inline
		writer := from.dial("writer")
		putEntries(t, writer.Cache("kv"), 2, entries[:2]...)
		putEntries(t, writer.Cache("kv"), 2, entries[0], entries[1], entries[2], entries[4])
		require.NoError(t, writer.Close())

		reader := to.dial("reader")
		cache := reader.Cache("kv")
		eventually(t, "the prefix matches", func() (bool, any) {
			count, err := cache.Match(soon(t), keys...)
			return count == 3, err
		})
		requireMatch(t, reader.Cache("other"), 0, keys...)
		getEntries(t, cache, nil, keys[3:]...)
		held := getEntries(t, cache, entries[:3], keys...)
		missing, err := cache.Missing(soon(t), keys...)
		require.NoError(t, err)
		lacking, pulled := keys[3:4], 0
		if from.host != to.host {
			lacking, pulled = keys[3:], 3*(3+600*kib)
		}
		require.Equal(t, lacking, missing)
		require.EqualValues(t, pulled, to.status().BytesPulled)

		cleared, err := cache.Clear(soon(t))
		require.NoError(t, err)
		require.Equal(t, len(keys)-len(lacking), cleared)
		_, err = from.observer.Cache("kv").Clear(soon(t))
		require.NoError(t, err)
		requireMatch(t, cache, 0, keys...)
		from.churn()
		to.churn()
		requireEntries(t, entries[:3], held)
		require.NoError(t, client.CloseAll(held))
	})
}

func TestAPutLeavesOutTheTailThatHasNoRoom(t *testing.T) {
	a := newHost(t).worker("a", "--cache", "8MiB")
	c := a.dial("client")
	cache := c.Cache("kv")
	send(t, c, message("a/inbox", 1, 5*mib))
	keys, entries := prefix(9, mib)
	putEntries(t, cache, 2, entries...)
	held := getEntries(t, cache, entries[:2], keys...)
	putEntries(t, cache, 0, client.CacheEntry{Key: "large", Tensors: message("", 1, 2*mib).Tensors})
	requireMatch(t, cache, 2, keys...)
	require.NoError(t, client.CloseAll(held))
	consume(t, c, "inbox", 1)
}

func TestAPutKeepsAKeysFirstValueAndNamesABadEntry(t *testing.T) {
	cache := newHost(t).worker("a").dial("client").Cache("kv")
	keys, entries := prefix(2, 8, 8)
	short, twice := slices.Clone(entries[1].Tensors), slices.Clone(entries[1].Tensors)
	short[1].Data = nil
	twice[1].Name = twice[0].Name
	long := slices.Clone(entries[1].Tensors)
	long[1].Name = strings.Repeat("n", 5000)
	for complaint, bad := range map[string]client.CacheEntry{
		`entry "bad" has no tensors`: {Key: "bad"},
		`entry "bad": tensor "t1"`:   {Key: "bad", Tensors: short},
		`entry "twice": `:            {Key: "twice", Tensors: twice},
		`entry "long" has a name`:    {Key: "long", Tensors: long},
		"key 1 has 0 bytes":          {Tensors: entries[1].Tensors},
		"key 1 has 256 bytes":        {Key: strings.Repeat("k", 256), Tensors: entries[1].Tensors},
	} {
		_, err := cache.Put(soon(t), entries[0], bad)
		require.ErrorIs(t, err, client.ErrInvalid)
		require.ErrorContains(t, err, complaint)
	}
	_, err := cache.Match(soon(t), slices.Repeat(keys[:1], 65_537)...)
	require.ErrorIs(t, err, client.ErrTooLarge)

	putEntries(t, cache, 0)
	other := client.CacheEntry{Key: keys[0], Tensors: entries[1].Tensors}
	putEntries(t, cache, 1, entries[0], other)
	putEntries(t, cache, 0, other)
	require.NoError(t, client.CloseAll(getEntries(t, cache, entries[:1], keys...)))
}

func TestOperatorsSeeAndClearTheHostsCaches(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a", "--cache", "3MiB", "--http", "0"), h.worker("b")
	require.Contains(t, h.run("cache list"), "has a cache")
	require.JSONEq(t, "[]", h.run("cache list --json"))
	onA, onB := a.observer.Cache("kv"), b.observer.Cache("kv")
	keys, entries := prefix(6, mib)
	putEntries(t, onA, 5, entries[:5]...)
	putEntries(t, onB, 1, entries[5])
	putEntries(t, b.observer.Cache("other"), 1, entries[0])
	held := getEntries(t, onA, entries[:1], keys[0], keys[3], keys[4], "x", "y")

	const row = `kv +a +3 +3(\.0)? MiB +0 B +1 +4 +2\n`
	require.Regexp(t, row+`kv +b +1 .*\nother +b +1 `, h.run("cache list"))
	require.Regexp(t, row, h.run("status --worker a"))
	require.Regexp(t, row, h.run("top --interval 100ms"))
	var parts []map[string]any
	require.NoError(t, json.Unmarshal([]byte(h.run("cache list --json")), &parts))
	require.Subset(t, parts[0], map[string]any{"worker": "a", "name": "kv", "bytes": 3.0 * mib, "hits": 1.0, "misses": 4.0, "evictions": 2.0})
	_, metrics := a.get("/metrics")
	require.Contains(t, metrics, `tensorferry_cache_misses_total{cache="kv"} 4`)
	require.Contains(t, h.run("__complete cache clear k"), "kv\n")

	h.start("cache clear").exits(2)
	h.start("cache clear vk").exits(1).complains(`found no cache "vk"`)
	require.Equal(t, "cleared 4 entries from kv\n", h.run("cache clear kv"))
	requireMatch(t, onB, 0, keys[5])
	requireMatch(t, b.observer.Cache("other"), 1, keys[0])
	requireEntries(t, entries[:1], held)

	putEntries(t, onA, 1, entries[0])
	b.pause()
	listing, clearing := h.start("cache list"), h.start("cache clear kv")
	listing.exits(1).complains(`worker "b" is unresponsive`)
	require.Regexp(t, `kv +a `, listing.stdout.String())
	clearing.exits(1).complains("may still have entries", `worker "b" is unresponsive`)
	require.Zero(t, a.status().Cache.UsedBytes)
	b.resume()
}

package soak

import (
	"context"
	"fmt"
	"hash/crc32"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// The entries of all prefixes are several times what the workers' budgets and disks hold together.
const (
	cacheBudget  = arenaSize / 8
	cacheDisk    = arenaSize / 4
	prefixes     = 128
	prefixLength = 8
	entryTensor  = 32 << 10 // bytes at most
)

// The caches have the same keys, with other bytes.
var cacheNames = []string{"left", "right"}

// neverPut is a key that every cache must miss.
const neverPut = "never"

// prefix returns a cache, and the leading keys of one of its prefixes. Some are much more popular than others.
func (p *producer) prefix() (cache *client.Cache, keys []string) {
	number := p.below(1 + p.below(1+p.below(prefixes)))
	for i := range 1 + p.below(prefixLength) {
		keys = append(keys, fmt.Sprint(number, ".", i))
	}
	return p.c.Cache(cacheNames[p.below(len(cacheNames))]), keys
}

func entryID(cache *client.Cache, key string) string { return "entry " + cache.Name() + "/" + key }

// entryTensors returns the same tensors in every process.
func entryTensors(id string) []tensor.Tensor {
	hash := int(crc32.ChecksumIEEE([]byte(id)))
	sizes := make([]int, 1+hash%3)
	for i := range sizes {
		sizes[i] = minTensor + (hash>>(4*i))%entryTensor
	}
	return sealed(id, sizes...)
}

func (p *producer) putEntries(ctx context.Context) {
	cache, keys := p.prefix()
	entries := make([]client.CacheEntry, len(keys))
	for i, key := range keys {
		entries[i] = client.CacheEntry{Key: key, Tensors: entryTensors(entryID(cache, key))}
	}
	count, err := cache.Put(ctx, entries...)
	for _, e := range entries {
		for _, t := range e.Tensors {
			clear(t.Data) // as a model's next step would
		}
	}
	p.answerCache(ctx, stored, count, len(keys), err)
}

func (p *producer) matchEntries(ctx context.Context) {
	cache, keys := p.prefix()
	if p.oneIn(1000) {
		_, _ = cache.Clear(ctx) // which fails while a worker is stopped
	}
	count, err := cache.Match(ctx, append(keys, neverPut, keys[0])...)
	p.answerCache(ctx, matched, count, len(keys), err)
}

// getEntries verifies a prefix's entries, and keeps a few. Now and then it gives the call up.
func (p *producer) getEntries(ctx context.Context) {
	cache, keys := p.prefix()
	if p.oneIn(20) {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, p.upTo(interval))
		defer cancel()
	}
	asked := append(keys, neverPut, keys[0])
	passes, err := cache.Get(ctx, asked...)
	p.answerCache(ctx, got, len(passes), len(keys), err)
	for i, pass := range passes {
		v := p.verifyPass(entryID(cache, asked[i]), pass)
		v.of = toCache
		p.keep(v, longestHold)
	}
}

// answerCache records a cache's answer. Only the loss of the caller's own worker may make a call fail.
func (p *producer) answerCache(ctx context.Context, event event, count, most int, err error) {
	e := entry{To: toCache, Count: count}.with(event, err)
	switch {
	case err != nil && (ctx.Err() != nil || workerIsAway(err)):
		return
	case count > most:
		e.Code, e.Detail = wire.Internal, fmt.Sprintf("it counted %d entries, where there can be only %d", count, most)
	}
	p.record(e)
}

// findOverfullCaches finds what should have been evicted, now that nothing is being read.
func (s *soak) findOverfullCaches(ctx context.Context, f *findings) {
	s.eachStatus(ctx, f, func(w *wire.Status) {
		if total := cacheTotals(w); total.Bytes > cacheBudget || total.DiskBytes > cacheDisk {
			f.addf("the caches of worker %s keep %s in memory and %s on disk, which is above a limit",
				w.Name, units.Size(total.Bytes), units.Size(total.DiskBytes))
		}
	})
}

// clearCaches clears them through one worker of each host, and finds what that leaves on any.
func (s *soak) clearCaches(ctx context.Context, f *findings) {
	cleared := map[int]bool{}
	for _, at := range sites {
		if cleared[s.hostOf(at.name)] {
			continue
		}
		cleared[s.hostOf(at.name)] = true
		for _, name := range cacheNames {
			err := s.withClient(ctx, at.name, func(ctx context.Context, c *client.Client) error {
				_, err := c.Cache(name).Clear(ctx)
				return err
			})
			if err != nil {
				f.addf("cache %s cannot be cleared: %v", name, err)
			}
		}
	}
	s.eachStatus(ctx, f, func(w *wire.Status) {
		total := cacheTotals(w)
		total.Evictions = 0
		if total != (wire.NamedCacheStatus{}) || w.Cache.UsedBytes != 0 {
			f.addf("the cleared caches of worker %s still count %d bytes: %+v", w.Name, w.Cache.UsedBytes, total)
		}
	})
}

func cacheTotals(w *wire.Status) (total wire.NamedCacheStatus) {
	for _, c := range w.Cache.Caches {
		total.Entries += c.Entries
		total.Bytes += c.Bytes
		total.DiskEntries += c.DiskEntries
		total.DiskBytes += c.DiskBytes
		total.Evictions += c.Evictions
	}
	return total
}

package core

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Weights enter this worker's arena only once it has hashed them there, whether a
// client put them or it pulled them. What was put belongs to its key. What was
// pulled belongs to the cache, counts against the budget from before its first
// byte, and is evicted only while nobody else holds any of its tensors.
// What is borrowed from a peer on this host is the peer's, and is not kept.

const (
	cacheTick = 100 * time.Millisecond
	// growthPatience is how long a wait for the arena may be put down to its growing.
	growthPatience = 2 * time.Second
	maxFaults      = 8
)

// cache is the weights that this worker has, or is getting, by hash.
type cache struct {
	holder    bookkeeping.Holder
	copies    map[string]*weights
	downloads map[string]*download
	dialling  map[*download]struct{} // those with a question for a peer that is not yet up
	used      int64                  // of the budget

	timer   *time.Timer
	waitFor time.Duration // how long something has been waiting for the arena

	pulls, borrows, evictions, corrupt uint64
	faults                             []string
}

// weights is a safetensors file in this worker's arena.
type weights struct {
	hash, header string
	grip         grip
	key          *key   // if it was put, and then the grip is the key's
	from         string // if it was pulled
	asked        time.Time
	doubted      bool // it is being hashed again
}

func fileSize(header string, layout *wire.Layout) int64 {
	const lengthSize = 8
	return lengthSize + int64(len(header)) + layout.Bytes
}

func (w *weights) size() int64 { return fileSize(w.header, w.grip.pass.layout) }

// brief shortens a hash for a message.
func brief(hash string) string { return fmt.Sprintf("%.12s", hash) }

func (c *Core) openCache() {
	c.cache = cache{
		holder:    c.store.NewHolder("cached weights"),
		copies:    make(map[string]*weights),
		downloads: make(map[string]*download),
		dialling:  make(map[*download]struct{}),
	}
}

// keepWeights adds a verified copy, in place of a pulled one, and gives it to those who wait.
func (c *Core) keepWeights(w *weights) {
	if old := c.cache.copies[w.hash]; old != nil {
		c.removeWeights(old, wire.Error{})
	}
	if c.cache.copies[w.hash], w.asked = w, c.now; w.key == nil {
		c.cache.used += w.size()
	}
	if d := c.cache.downloads[w.hash]; d != nil {
		c.completeDownload(d, w.grip, w.header)
	}
}

// removeWeights ends the worker's own hold on a copy. Its readers have theirs.
func (c *Core) removeWeights(w *weights, why wire.Error) {
	if w.key != nil {
		c.unpublish(w.key, why)
		return
	}
	delete(c.cache.copies, w.hash)
	c.cache.used -= w.size()
	c.release(w.grip, nil)
}

func (c *Core) heldByOthers(w *weights) bool {
	c.scratch.counts = c.store.Counts(c.store.IDs(w.grip.hold), c.scratch.counts[:0])
	return slices.ContainsFunc(c.scratch.counts, func(holds int) bool { return holds > 1 })
}

// evictable lists the pulled copies that nobody holds, least recently asked for first.
func (c *Core) evictable() (idle []*weights, bytes int64) {
	for _, w := range c.cache.copies {
		if w.key == nil && !c.heldByOthers(w) {
			idle, bytes = append(idle, w), bytes+w.size()
		}
	}
	slices.SortFunc(idle, func(a, b *weights) int { return a.asked.Compare(b.asked) })
	return idle, bytes
}

// evictWeights evicts copies until they add up to some bytes, and reports whether there was any.
func (c *Core) evictWeights(bytes int64, why string) bool {
	if bytes <= 0 {
		return false
	}
	idle, _ := c.evictable()
	for _, w := range idle {
		c.cache.evictions++
		c.config.Events.Note(wire.KindWeightsEvicted, events.Say("evicted "+units.Size(w.size())+" "+why, "hash", w.hash))
		bytes -= w.size()
		if c.removeWeights(w, wire.Error{}); bytes <= 0 {
			break
		}
	}
	return len(idle) > 0
}

// chargeCache takes room in the budget for a pull. It evicts nothing unless that is enough.
func (c *Core) chargeCache(hash string, size int64) error {
	budget := c.config.CacheBudget
	if size > budget {
		return wire.Errorf(wire.TooLarge, "weights %s take %s, and the cache of worker %q holds at most %s; raise --cache",
			brief(hash), units.Size(size), c.config.Name, units.Size(budget))
	}
	if _, idle := c.evictable(); c.cache.used-idle > budget-size {
		return wire.Errorf(wire.Full, "the cache of worker %q has no room for the %s of weights %s: %s of its %s are copies that are held or on their way; %s",
			c.config.Name, units.Size(size), brief(hash), units.Size(c.cache.used-idle), units.Size(budget), c.topHolders())
	}
	c.evictWeights(c.cache.used+size-budget, "for weights "+brief(hash))
	c.cache.used += size
	return nil
}

// SetCacheBudget changes the budget. Copies above it go as soon as nobody holds them.
func (c *Core) SetCacheBudget(budget int64) {
	c.lock()
	defer c.unlock()
	c.config.CacheBudget = budget
	c.evictWeights(c.cache.used-budget, "to keep within the budget")
}

// tendCache is called before the lock is let go, so it must be cheap when there is nothing to do.
func (c *Core) tendCache() {
	if len(c.cache.dialling) > 0 {
		for d := range c.cache.dialling {
			c.askLinked(d)
		}
	}
	if c.reserving == 0 {
		c.cache.waitFor = 0
	}
	if c.cache.used > 0 && c.cache.timer == nil && (c.reserving > 0 || c.cache.used > c.config.CacheBudget) {
		c.cache.timer = c.after(cacheTick, c.trimCache)
	}
}

// trimCache gives up idle copies that are above the budget, or keep something out of the arena.
func (c *Core) trimCache() {
	c.cache.timer, c.cache.waitFor = nil, c.cache.waitFor+cacheTick
	c.evictWeights(c.cache.used-c.config.CacheBudget, "to keep within the budget")
	if c.reserving > 0 && (c.pressed || c.cache.waitFor > growthPatience) {
		c.evictWeights(1, "to make room in the arena")
	}
}

// noteFault records what was wrong with a holder's weights, or this worker's own.
func (c *Core) noteFault(hash, holder string, why error, corrupt bool) {
	kind := wire.KindWeightsHolderSkipped
	if corrupt {
		kind = wire.KindWeightsCorrupt
		c.cache.corrupt++
	}
	fault := clip(fmt.Sprintf("weights %s of worker %q: %v", brief(hash), holder, why))
	c.cache.faults = append(c.cache.faults[max(len(c.cache.faults)+1-maxFaults, 0):], fault)
	c.config.Log.Warn("not using a copy of weights", "hash", hash, "holder", holder, "cause", why)
	c.config.Events.Note(kind, events.Because(why, "hash", hash, "holder", holder))
}

func (c *Core) cacheStatus() wire.CacheStatus {
	status := wire.CacheStatus{
		BudgetBytes: c.config.CacheBudget, UsedBytes: c.cache.used,
		Weights: []wire.WeightsStatus{}, Downloads: c.downloadStatus(), Faults: append([]string{}, c.cache.faults...),
		Pulls: c.cache.pulls, Borrows: c.cache.borrows, Evictions: c.cache.evictions, Corrupt: c.cache.corrupt,
	}
	for _, hash := range slices.Sorted(maps.Keys(c.cache.copies)) {
		w := c.cache.copies[hash]
		status.Weights = append(status.Weights, wire.WeightsStatus{Hash: hash, Bytes: w.size(), From: w.from, Held: c.heldByOthers(w)})
	}
	return status
}

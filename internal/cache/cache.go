// Package cache keeps entries of tensors under keys, for as long as there is room for them.
//
// A worker keeps the entries that its own clients put, and those that it pulled from other hosts. What
// it lacks, it asks of the other workers that have a cache of that name. It reads those of its own host
// in place, so the host has one cache. An entry is a hold in the store, and each reader has its own:
// whatever becomes of the entry, a reader's bytes stay.
package cache

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxCaches = 1024

// Config configures the feature.
type Config struct {
	Budget  int64 // for the entries and the weights together
	Weights Weights
	// Evicted entries move to Dir, unless that is empty, up to DiskLimit bytes.
	Dir       string
	DiskLimit int64
	// Neighbours lists the other workers that may be running. It is called without the lock.
	Neighbours func() []string
}

// Weights is what shares the budget.
type Weights interface {
	Used() int64
	// Oldest returns when the copy that EvictOldest would evict was last used, or false if there is none.
	Oldest() (time.Time, bool)
	EvictOldest()
}

// Feature has a worker's caches.
type Feature struct {
	core.Base
	c        *core.Core
	config   Config
	holder   bookkeeping.Holder
	caches   map[string]*cache
	requests map[uint64]*request // by the id that peers see

	recent   fifo.List[*entry] // what counts against the budget, least recently used first
	used     int64             // by those
	overhead int64             // of all entries
	lastUse  time.Time
	grown    bool // since it was last trimmed
	ticking  bool
	disk     disk

	pulledBytes uint64
}

// cache is this worker's part of the cache of one name.
type cache struct {
	status  wire.NamedCacheStatus
	entries map[string]*entry
	last    *core.Pass // of the latest entry, for the next to share
	survey  survey
	members map[*core.Peer]bool // the others that have a part, and whether each answers in time
	users   int                 // requests

	clearing int // the clears whose entries are not all freed, and so are still in the order of use
}

// New makes the feature.
func New(c *core.Core, config Config) *Feature {
	f := &Feature{c: c, config: config, caches: make(map[string]*cache), requests: make(map[uint64]*request)}
	f.disk.f = f
	c.Do(func() { f.holder = c.Holds.Store.NewHolder("cache entries") })
	return f
}

func (f *Feature) open(name string) (*cache, error) {
	if ca := f.caches[name]; ca != nil {
		return ca, nil
	}
	if len(f.caches) >= maxCaches {
		maps.DeleteFunc(f.caches, func(_ string, ca *cache) bool { return len(ca.entries) == 0 && ca.users == 0 })
	}
	if len(f.caches) >= maxCaches {
		return nil, wire.Errorf(wire.TooLarge, "worker %q has %d caches, which is the limit", f.c.Name, maxCaches)
	}
	ca := &cache{entries: make(map[string]*entry), members: make(map[*core.Peer]bool)}
	ca.status.Name = name
	f.caches[name] = ca
	f.c.Memory.Reclaim = f.reclaim
	f.survey(ca)
	return ca, nil
}

func (f *Feature) Handle(from *core.Endpoint, frame wire.Frame) (bool, error) {
	if from.Peer != nil {
		return f.handlePeer(from.Peer, frame)
	}
	call, ok := frame.(*wire.CacheCall)
	if ok {
		if err := f.call(from, call); err != nil {
			from.Reply(call.ID, err)
		}
	}
	return ok, nil
}

func checkCall(call *wire.CacheCall) error {
	if call.Verb < wire.CacheMatch || call.Verb > wire.CacheClear {
		return wire.Errorf(wire.Invalid, "a cache has no verb %d", call.Verb)
	}
	return wire.CheckCacheKeys(call.Cache, call.Keys)
}

func (f *Feature) call(from *core.Endpoint, call *wire.CacheCall) error {
	if err := cmp.Or(from.CheckOpen(), checkCall(call)); err != nil {
		return err
	}
	ca, err := f.open(call.Cache)
	if err == nil {
		f.begin(from, ca, call)
	}
	return err
}

// SetBudget changes the budget. It takes the lock.
func (f *Feature) SetBudget(budget int64) {
	f.c.Do(func() {
		f.config.Budget = budget
		f.grown = true
	})
}

// UsedWithin reports whether the worker has entries, and one was used that lately. It takes the lock.
func (f *Feature) UsedWithin(d time.Duration) (used bool) {
	f.c.Do(func() { used = f.overhead > 0 && f.c.Now.Sub(f.lastUse) < d })
	return used
}

// Close closes the files of the entries on disk. Call it after the core's Close.
func (f *Feature) Close() { f.disk.close() }

// Describe adds to what the weights have put into the status.
func (f *Feature) Describe(status *wire.Status) {
	status.BytesPulled += f.pulledBytes
	status.Cache.UsedBytes += f.used
	status.Cache.Caches = []wire.NamedCacheStatus{}
	for _, name := range slices.Sorted(maps.Keys(f.caches)) {
		ca := f.caches[name]
		ca.status.Entries = len(ca.entries)
		status.Cache.Caches = append(status.Cache.Caches, ca.status)
	}
}

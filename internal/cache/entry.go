package cache

import (
	"context"
	"slices"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/fifo"
)

const maxClearedAtOnce = 1024

// entry is the tensors of one key, in memory, on disk or both. A worker may have millions.
type entry struct {
	node    fifo.Node[*entry] // while it is in memory: in the recent ones, or in line for the disk
	key     string
	cache   *cache
	held    core.Hold // without an ID if it is only on disk
	used    int64     // when, in Unix nanoseconds
	saved   *place
	leaving bool // it is in line for the disk
}

func (e *entry) inMemory() bool { return e.held.ID != 0 }
func (e *entry) size() int64    { return e.held.Pass.Layout.Span }

// overhead is about what the entry takes of the worker's heap, if it shares its layout with no other.
func (e *entry) overhead() int64 {
	return e.held.Pass.Claim() + int64(len(e.key)+core.TensorOverhead*len(e.held.Pass.Layout.Tensors))
}

func (f *Feature) isRead(e *entry) bool {
	holds := &f.c.Holds
	return slices.ContainsFunc(holds.Counts(holds.IDs(e.held)), func(count int) bool { return count > 1 })
}

// insert makes a part the entry of a key, unless the key has one, and counts that as used.
func (f *Feature) insert(ca *cache, key []byte, p part) *entry {
	e := ca.entries[string(key)]
	if e == nil {
		e = &entry{key: string(key), cache: ca, held: core.Hold{Pass: p.pass}}
		ca.entries[e.key] = e
		f.overhead += e.overhead()
		f.load(e, p)
	}
	f.touch(e)
	return e
}

// load brings an entry into memory. The part must have its layout.
func (f *Feature) load(e *entry, p part) {
	e.held = f.c.Holds.Take(f.holder, e.held.Pass, p.ids)
	e.cache.status.Bytes += e.size()
	f.c.Memory.Reclaimable += e.size()
	f.recent.Push(&e.node, e)
	f.used += e.size()
	f.grown = true
}

// touch makes an entry the most recently used.
func (f *Feature) touch(e *entry) {
	f.lastUse = f.c.Now
	if e.inMemory() {
		f.grown = f.grown || e.leaving
		f.unlist(e)
		f.recent.Push(&e.node, e)
		f.used += e.size()
		e.used = f.c.Now.UnixNano()
	}
}

// touchAll counts the entries of a prefix as used, its head last. Some may be nil.
func (f *Feature) touchAll(entries []*entry) {
	for _, e := range slices.Backward(entries) {
		if e != nil {
			f.touch(e)
		}
	}
}

func (f *Feature) unlist(e *entry) {
	if e.leaving {
		f.disk.waitingBytes -= e.size()
	} else {
		f.used -= e.size()
	}
	e.leaving = false
	e.node.Remove()
}

// unload takes an entry out of memory, and forgets it unless it is on disk.
func (f *Feature) unload(e *entry) {
	f.unlist(e)
	f.c.Holds.Release(e.held)
	e.held.ID = 0
	e.cache.status.Bytes -= e.size()
	f.c.Memory.Reclaimable -= e.size()
	f.forgetIfGone(e)
}

func (f *Feature) forgetIfGone(e *entry) {
	if e.inMemory() || e.saved != nil {
		return
	}
	if ca := e.cache; ca.clearing == 0 || ca.entries[e.key] == e {
		delete(ca.entries, e.key)
	}
	f.overhead -= e.overhead()
}

// clear removes this worker's entries of a cache, and counts them. Their readers keep their bytes.
// No call finds them afterwards, but many are freed in turns, between which others get the lock.
func (f *Feature) clear(ca *cache) int {
	cleared := ca.entries
	ca.entries = make(map[string]*entry)
	ca.clearing++
	if len(cleared) <= maxClearedAtOnce {
		f.free(ca, cleared, func() {})
	} else {
		f.c.Go(func(context.Context) {}, func() { f.free(ca, cleared, f.c.InTurns()) })
	}
	return len(cleared)
}

func (f *Feature) free(ca *cache, cleared map[string]*entry, step func()) {
	for _, e := range cleared {
		if e.saved != nil {
			f.disk.forget(e)
		}
		if e.inMemory() {
			f.unload(e)
		}
		step()
	}
	ca.clearing--
}

// find returns the entry of each key, or nil. The entries of a prefix are used together, and so are
// mostly neighbours in the order of use. Trying that first saves the misses of a large map.
func (ca *cache) find(keys [][]byte) []*entry {
	entries := make([]*entry, len(keys))
	var next *fifo.Node[*entry]
	for i, key := range keys {
		if next != nil && next.Value.key == string(key) && next.Value.cache == ca {
			entries[i] = next.Value
		} else {
			entries[i] = ca.entries[string(key)]
		}
		if entries[i] != nil && ca.clearing == 0 {
			next = entries[i].node.Prev()
		}
	}
	return entries
}

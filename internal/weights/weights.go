// Package weights shares files of model weights by their hash, with one pull and one copy for each host.
//
// Weights are served only once this worker has hashed them in its arena, whether a client put them or
// it pulled them. What was put belongs to its key. What was pulled belongs to the cache, counts against
// the budget from before its first byte, and is evicted only while nobody else holds any of its tensors.
// What is borrowed from a peer on this host is the peer's, and is kept only by a Pin.
package weights

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	tick      = 100 * time.Millisecond
	maxFaults = 8
)

// Feature is the weights that a worker has, or is getting.
type Feature struct {
	core.Base
	// OnChange, if set, is called under the lock when Available may have changed.
	OnChange func()

	c          *core.Core
	neighbours func() []string
	holder     bookkeeping.Holder
	files      map[string]*file // by hash
	downloads  map[string]*download
	puts       map[string][]*put

	pinHolder bookkeeping.Holder
	pinned    map[string]map[*Pin]*file // by hash
	available []wire.HeldWeights        // nil after a change

	budget, used int64
	trimming     bool          // a timer will call trim
	arenaWait    time.Duration // how long something has been waiting for the arena

	pulls, pulledBytes, borrows, evictions, corrupt uint64
	faults                                          []string
}

// file is a verified copy in this worker's arena.
type file struct {
	hash, header string
	held         core.Hold // its key's, if it was put
	from         string    // the worker that it was pulled from, or empty if it was put
	asked        time.Time
	rechecking   bool
}

func fileSize(header string, layout *wire.Layout) int64 {
	const lengthSize = 8
	return lengthSize + int64(len(header)) + layout.Bytes
}

func (w *file) size() int64 { return fileSize(w.header, w.held.Pass.Layout) }

// brief shortens a hash for a message.
func brief(hash string) string { return fmt.Sprintf("%.12s", hash) }

// New makes the feature. budget bounds the bytes of pulled weights. neighbours lists the other
// workers that may be running; it is called without the lock.
func New(c *core.Core, budget int64, neighbours func() []string) *Feature {
	f := &Feature{
		c: c, budget: budget, neighbours: neighbours,
		files: make(map[string]*file), downloads: make(map[string]*download), puts: make(map[string][]*put),
		pinned: make(map[string]map[*Pin]*file),
	}
	c.Do(func() {
		f.holder = c.Holds.Store.NewHolder("cached weights")
		f.pinHolder = c.Holds.Store.NewHolder("weights of jobs")
	})
	return f
}

func (f *Feature) Handle(from *core.Endpoint, frame wire.Frame) (bool, error) {
	switch frame := frame.(type) {
	case *wire.Weights:
		f.request(from, frame)
		return true, nil
	case *wire.Drop:
		hash, ours := strings.CutPrefix(frame.Address, f.c.Name+"/"+wire.WeightsPrefix)
		if w := f.files[hash]; ours && w != nil {
			f.remove(w, wire.Error{})
			from.Reply(frame.ID, nil)
			return true, nil
		}
	}
	if from.Peer == nil {
		return false, nil
	}
	return f.handlePeer(from.Peer, frame)
}

// request answers a request for weights, or has it wait for them.
func (f *Feature) request(from *core.Endpoint, frame *wire.Weights) {
	id, hash := frame.ID, frame.Hash
	err := cmp.Or(wire.CheckHash(hash), from.CheckOpen())
	w := f.files[hash]
	if from.Peer == nil { // a pinned copy may be borrowed, and so not this worker's to lend
		w = f.find(hash)
	}
	switch {
	case err != nil:
		from.Reply(id, err)
	case w != nil:
		w.asked = f.c.Now
		f.grant(from, id, w)
	case from.Peer != nil && f.stockFor(from.Peer, hash) == wire.StockNone:
		deny(from, id, hash, wire.Errorf(wire.NotFound, "it no longer has them"))
	default:
		f.await(from, frame)
	}
}

func (f *Feature) grant(to *core.Endpoint, id uint64, w *file) {
	pass := w.held.Pass
	pass.ExtraClaim = int64(len(w.header))
	if err := to.Admit(pass.Claim()); err != nil {
		deny(to, id, w.hash, wire.AsError(err))
		return
	}
	described := to.Deliver(id, w.held)
	if to.Peer != nil {
		to.Tell(&wire.GrantWeights{ID: id, Hash: w.hash, Pass: described, Header: w.header})
	} else {
		to.Tell(&wire.Deliver{ID: id, Passes: []wire.Delivery{described}, Header: w.header})
	}
}

func deny(to *core.Endpoint, id uint64, hash string, why wire.Error) {
	if to.Peer != nil {
		to.Tell(&wire.GrantWeights{ID: id, Hash: hash, Error: why})
	} else {
		to.Reply(id, why)
	}
}

// keep adds a verified copy, in place of a pulled one, and gives it to those who wait.
func (f *Feature) keep(w *file) {
	if old := f.files[w.hash]; old != nil {
		f.remove(old, wire.Error{})
	}
	f.files[w.hash] = w
	f.changed()
	w.asked = f.c.Now
	how := "put here"
	if w.from != "" {
		f.used += w.size()
		how = fmt.Sprintf("pulled from worker %q", w.from)
	}
	if d := f.downloads[w.hash]; d != nil {
		d.complete(w, how)
	}
}

// remove ends the worker's own hold on a copy. Its readers have theirs.
func (f *Feature) remove(w *file, why wire.Error) {
	if w.from == "" {
		f.c.Keys.Remove(wire.WeightsPrefix+w.hash, why)
		return
	}
	f.forget(w.hash)
	f.used -= w.size()
	f.c.Holds.Release(w.held)
}

func (f *Feature) forget(hash string) {
	delete(f.files, hash)
	f.changed()
}

// noteFault records what was wrong with a holder's weights, or with this worker's own.
func (f *Feature) noteFault(hash, holder string, why error, corrupt bool) {
	kind := wire.KindWeightsHolderSkipped
	if corrupt {
		kind = wire.KindWeightsCorrupt
		f.corrupt++
	}
	fault := core.Clip(fmt.Sprintf("weights %s of worker %q: %v", brief(hash), holder, why))
	f.faults = append(f.faults[max(len(f.faults)+1-maxFaults, 0):], fault)
	f.c.Log.Warn("not using a copy of weights", "hash", hash, "holder", holder, "cause", why)
	f.c.Events.Note(kind, events.Because(why, "hash", hash, "holder", holder))
}

func (f *Feature) Describe(status *wire.Status) {
	status.BytesPulled += f.pulledBytes
	status.Cache = wire.CacheStatus{
		BudgetBytes: f.budget, UsedBytes: f.used,
		Weights: []wire.WeightsStatus{}, Downloads: f.downloadStatus(), Faults: append([]string{}, f.faults...),
		Pulls: f.pulls, Borrows: f.borrows, Evictions: f.evictions, Corrupt: f.corrupt,
	}
	for _, hash := range slices.Sorted(maps.Keys(f.files)) {
		w := f.files[hash]
		status.Cache.Weights = append(status.Cache.Weights,
			wire.WeightsStatus{Hash: hash, Bytes: w.size(), From: w.from, Held: f.heldByOthers(w)})
	}
}

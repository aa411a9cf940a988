package weights

import (
	"maps"
	"slices"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Pin gets some weights, one after another, and keeps them for this worker's clients until it is
// released. Its methods need the lock.
type Pin struct {
	f       *Feature
	hashes  []string
	notify  func(wire.Error)
	files   []*file // for the first of the hashes, each with a hold of the pin's own
	awaited *download
}

// Pin begins to get weights. It calls notify without an error once they are all here, perhaps before it
// returns. It calls notify with an error, even after that, if it cannot get or keep one, and is then released.
// It needs the lock.
func (f *Feature) Pin(hashes []string, notify func(wire.Error)) *Pin {
	p := &Pin{f: f, hashes: hashes, notify: notify}
	p.advance()
	return p
}

// advance takes the weights that are here, up to the first for which it must wait.
func (p *Pin) advance() {
	for _, hash := range p.hashes[len(p.files):] {
		w := p.f.find(hash)
		if w == nil {
			p.awaited = p.f.downloadOf(hash)
			p.awaited.pins[p] = true
			return
		}
		p.take(w)
	}
	p.notify(wire.Error{})
}

func (p *Pin) take(w *file) {
	f := p.f
	w.asked = f.c.Now
	own := &file{hash: w.hash, header: w.header, from: w.from, held: f.c.Holds.Copy(f.pinHolder, w.held)}
	p.files = append(p.files, own)
	p.awaited = nil
	if f.pinned[w.hash] == nil {
		f.pinned[w.hash] = make(map[*Pin]*file)
		f.changed()
	}
	f.pinned[w.hash][p] = own
}

// Progress returns how many bytes have come, and how many are known to be needed.
func (p *Pin) Progress() (done, total int64) {
	if p.awaited != nil {
		done, total = p.awaited.progress()
	}
	for _, w := range p.files {
		done += w.size()
		total += w.size()
	}
	return done, total
}

// Release lets the weights go. It may be called again.
func (p *Pin) Release() {
	f := p.f
	if d := p.awaited; d != nil {
		delete(d.pins, p)
		d.endIfUnwanted()
	}
	for _, w := range p.files {
		f.c.Holds.Release(w.held)
		delete(f.pinned[w.hash], p)
		if len(f.pinned[w.hash]) == 0 {
			delete(f.pinned, w.hash)
			f.changed()
		}
	}
	p.files, p.awaited = nil, nil
}

func (p *Pin) fail(why wire.Error) {
	p.Release()
	p.notify(why)
}

// downloadFailed tells a cache that is full for now from one that the pin's own weights would always overfill.
func (p *Pin) downloadFailed(why wire.Error) {
	if pull := p.awaited.latest; why.Code == wire.Full && pull != nil {
		needed := pull.size
		for _, w := range p.files {
			if w.from != "" {
				needed += w.size()
			}
		}
		if needed > p.f.budget {
			why = wire.Errorf(wire.TooLarge,
				"the weights take at least %s together, and the cache of worker %q holds at most %s; raise --cache",
				units.Size(needed), p.f.c.Name, units.Size(p.f.budget))
		}
	}
	p.fail(why)
}

// failPins fails the pins that have a copy which can no longer be given out.
func (f *Feature) failPins(why wire.Error, unusable func(*file) bool) {
	for _, pins := range f.pinned {
		for p, w := range pins {
			if unusable(w) {
				p.fail(why)
			}
		}
	}
}

// find returns the copy that a client would get at once, or nil.
func (f *Feature) find(hash string) *file {
	if w := f.files[hash]; w != nil {
		return w
	}
	for _, w := range f.pinned[hash] {
		return w
	}
	return nil
}

// Available lists the weights that a client would get at once, in the order of their hashes.
// It needs the lock, and the caller must not change the list.
func (f *Feature) Available() []wire.HeldWeights {
	if f.available == nil {
		hashes := slices.AppendSeq(slices.Collect(maps.Keys(f.files)), maps.Keys(f.pinned))
		slices.Sort(hashes)
		for _, hash := range slices.Compact(hashes) {
			f.available = append(f.available, wire.HeldWeights{Hash: hash, Bytes: f.find(hash).size()})
		}
	}
	return f.available
}

func (f *Feature) changed() {
	f.available = nil
	if f.OnChange != nil {
		f.OnChange()
	}
}

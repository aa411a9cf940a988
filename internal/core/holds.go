package core

import (
	"slices"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Pass is what staged tensors have in common beside their descriptors.
type Pass struct {
	Layout      *wire.Layout
	Metadata    wire.Metadata
	Traceparent string // what those who get it see; empty for none
	ExtraClaim  int64  // what a delivery of it counts for, beyond its description

	// A borrowed pass lies in a peer's arena, on the peer's hold for this worker.
	Source   *Peer
	Shipment uint64 // the peer's id for that hold
	holds    int    // on it here

	// Tagged says that each tensor's tag, and not the pass, tells Holds.OnFree where it goes.
	Tagged bool
}

func (p *Pass) isBorrowed() bool { return p != nil && p.Source != nil && !p.Tagged }

// Hold is a hold on the tensors of a pass, in their order. The pass may be nil
// if the tensors are not borrowed, and the hold is not for delivering them.
type Hold struct {
	Pass *Pass
	ID   bookkeeping.Hold
}

// Holds puts tensors into the store, holds them, and frees them with their last hold.
type Holds struct {
	Store *bookkeeping.Store
	// Transit is the holder of tensors between two others.
	Transit bookkeeping.Holder
	// OnFree, if set, takes the tagged tensors out of those that have been freed.
	OnFree func([]bookkeeping.Freed) []bookkeeping.Freed

	c *Core

	// Memory that is reused, so that no tensor costs an allocation.
	putting   []bookkeeping.Descriptor
	locations []bookkeeping.Location
	described bookkeeping.Descriptors
	freed     []bookkeeping.Freed
	extents   []arena.Extent
	counts    []int
}

// Stamp puts a pass that lies in this worker's arena into the store, which then owns its space.
// It takes one extent if the tensors lie together, and otherwise one for each.
func (hs *Holds) Stamp(holder bookkeeping.Holder, pass *Pass, at []arena.Extent) Hold {
	hs.locations = resize(hs.locations, len(at))
	for i, e := range at {
		hs.locations[i] = bookkeeping.Location{Segment: e.Segment, Offset: e.Offset, Span: e.Size}
	}
	return hs.stamp(holder, pass, hs.c.Name, hs.c.Generation, hs.locations)
}

func (hs *Holds) stamp(
	holder bookkeeping.Holder, pass *Pass, owner string, generation uint64, at []bookkeeping.Location,
) Hold {
	tensors := parts{pass.Layout}
	if len(at) == 1 {
		block := bookkeeping.Block{Parts: tensors, Owner: owner, Generation: generation, Location: at[0]}
		return newHold(pass, hs.Store.StampBlock(holder, hs.c.Now, block))
	}
	hs.putting = resize(hs.putting, len(at))
	for i := range hs.putting {
		d := &hs.putting[i]
		tensors.Describe(i, d)
		d.Owner, d.Generation = owner, generation
	}
	id := hs.Store.Put(holder, hs.c.Now, hs.putting)
	hs.Store.Stamp(hs.Store.IDs(id), at)
	return newHold(pass, id)
}

// parts describes a layout's tensors to the store.
type parts struct{ layout *wire.Layout }

func (p parts) Len() int     { return len(p.layout.Tensors) }
func (p parts) Bytes() int64 { return p.layout.Bytes }

func (p parts) Describe(i int, d *bookkeeping.Descriptor) {
	t := &p.layout.Tensors[i]
	d.DType, d.Shape, d.Size = t.DType, t.Shape, t.Size
	d.Offset, d.Span = t.Offset, t.Span
}

func newHold(pass *Pass, id bookkeeping.Hold) Hold {
	if pass.isBorrowed() {
		pass.holds++
	}
	return Hold{pass, id}
}

// Take gives a holder a hold on some tensors. Its ID is zero if one of them is gone.
func (hs *Holds) Take(holder bookkeeping.Holder, pass *Pass, ids []bookkeeping.ID) Hold {
	return newHold(pass, hs.Store.Hold(holder, hs.c.Now, ids))
}

// Copy gives a holder a hold of its own on what is left of another.
func (hs *Holds) Copy(holder bookkeeping.Holder, from Hold) Hold {
	return newHold(from.Pass, hs.Store.Clone(holder, hs.c.Now, from.ID))
}

// copyExcept holds the tensors of from but for some positions. The hold's ID is zero if any other has been released.
func (hs *Holds) copyExcept(holder bookkeeping.Holder, from Hold, except []uint32) Hold {
	slices.Sort(except)
	for i, id := range hs.IDs(from) {
		if _, skip := slices.BinarySearch(except, uint32(i)); id == 0 && !skip {
			return Hold{}
		}
	}
	held := hs.Copy(holder, from)
	if len(except) > 0 {
		hs.Release(held, except...)
	}
	return held
}

// IDs returns a hold's tensors, which from then on are held and freed singly.
// The result is valid until the store next changes.
func (hs *Holds) IDs(h Hold) []bookkeeping.ID { return hs.Store.IDs(h.ID) }

// Counts returns how often each tensor is held. The result is valid until the next call.
func (hs *Holds) Counts(ids []bookkeeping.ID) []int {
	hs.counts = hs.Store.Counts(ids, hs.counts[:0])
	return hs.counts
}

// Describe returns the tensors' descriptors. The result is valid until the next call.
func (hs *Holds) Describe(ids []bookkeeping.ID) []bookkeeping.Descriptor {
	hs.Store.Describe(ids, &hs.described)
	return hs.described.List
}

// Release ends a hold, or with positions, a part of it. It frees the tensors that
// nobody else holds, or returns them to the peer that lent them.
func (hs *Holds) Release(h Hold, positions ...uint32) {
	if !hs.Store.Live(h.ID) {
		return
	}
	if !h.Pass.isBorrowed() {
		hs.Free(hs.release(h, positions))
		return
	}
	p := h.Pass
	var last []uint32
	if _, whole := hs.Store.Whole(h.ID); p.holds > 1 && !whole || len(positions) > 0 {
		last = hs.heldOnlyBy(h, positions)
	}
	hs.release(h, positions)
	if !hs.Store.Live(h.ID) {
		p.holds--
	}
	if p.holds == 0 {
		p.Source.Tell(&wire.Release{Delivery: p.Shipment})
	} else if len(last) > 0 {
		p.Source.Tell(&wire.Release{Delivery: p.Shipment, Positions: last})
	}
}

func (hs *Holds) release(h Hold, positions []uint32) []bookkeeping.Freed {
	if h.Pass != nil {
		hs.c.Holders.Changed(h.Pass.Source)
	}
	if len(positions) == 0 {
		hs.freed = hs.Store.Release(h.ID, hs.freed[:0])
	} else {
		hs.freed = hs.Store.ReleaseAt(h.ID, positions, hs.freed[:0])
	}
	return hs.freed
}

// heldOnlyBy returns those of the positions, or of all, that only h holds.
func (hs *Holds) heldOnlyBy(h Hold, positions []uint32) (only []uint32) {
	ids := hs.IDs(h)
	if len(positions) == 0 {
		for i, count := range hs.Counts(ids) {
			if count == 1 {
				only = append(only, uint32(i))
			}
		}
	}
	for _, i := range positions {
		if int(i) < len(ids) && hs.Counts(ids[i : i+1])[0] == 1 {
			only = append(only, i)
		}
	}
	return only
}

// Free gives the space of tensors that have lost their last hold back to the arena.
func (hs *Holds) Free(freed []bookkeeping.Freed) {
	if hs.OnFree != nil {
		freed = hs.OnFree(freed)
	}
	if len(freed) == 0 {
		return
	}
	extents := hs.extents[:0]
	var run arena.Extent
	for i := range freed {
		at := &freed[i].Location
		if at.Segment == run.Segment && at.Offset == run.Offset+run.Size {
			run.Size += at.Span
			continue
		}
		extents = append(extents, run)
		run = arena.Extent{Segment: at.Segment, Offset: at.Offset, Size: at.Span}
	}
	hs.extents = append(extents, run)
	hs.c.Memory.Free(hs.extents...)
}

// resize returns s with length n, keeping its elements and reusing its memory.
func resize[T any](s []T, n int) []T {
	return slices.Grow(s, max(n-len(s), 0))[:n]
}

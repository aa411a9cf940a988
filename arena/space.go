package arena

import (
	"cmp"
	"slices"
	"time"
)

// A region is what placement knows of a segment.
type region struct {
	id         uint32
	size       int64
	free       holes
	emptySince time.Time
}

func (r *region) empty() bool { return r.free.bytes == r.size }

// A space is a list of regions in order of id, which is the order of first fit.
type space []*region

// A request is the items to place and the slice for their extents. Dry runs
// use out as scratch.
type request struct {
	items    []Item
	out      []Extent
	span     int64
	inMemory bool // it must not spill
	undone   int  // items placed and taken back again: a measure of wasted work
}

func newRequest(items []Item, out []Extent) request {
	return request{items: items, out: out[:len(items)], span: Span(items)}
}

// place reserves all of a request that is not empty, or none of it.
func (s space) place(r *request) bool {
	if in := s.firstFit(r.span); in != nil {
		Lay(r.items, in.id, in.free.take(in.free.firstFit(r.span), r.span), r.out)
		return true
	}
	// Splitting a run only adds padding, so the span is a lower bound.
	if r.span > s.freeBytes() {
		return false
	}
	n := s.scatter(r, 0)
	if n < len(r.items) {
		s.undo(r, n)
	}
	return n == len(r.items)
}

// scatter puts each item from index i on in the first hole that takes it,
// followed by as much of its run as fits there. It returns the index of the
// first item that fits nowhere, or the number of items.
func (s space) scatter(r *request, i int) int {
	for i < len(r.items) {
		size := r.items[i].Size
		if size == 0 {
			r.out[i] = Extent{}
			i++
			continue
		}
		in := s.firstFit(size)
		if in == nil {
			break
		}
		h := in.free.firstFit(size)
		end, room := i+1, h.usable()
		for ; end < len(r.items); end++ {
			next := r.items[end]
			if next.Size != 0 && (!next.Joined || next.Size > room-size) {
				break
			}
			size += next.Size
		}
		Lay(r.items[i:end], in.id, in.free.take(h, alignUp(size)), r.out[i:end])
		i = end
	}
	return i
}

// undo takes back the first n items of a request.
func (s space) undo(r *request, n int) {
	for e, rest := nextRange(r.out[:n]); e.Size != 0; e, rest = nextRange(rest) {
		s.find(e.Segment).free.add(e.Offset, e.Offset+e.Size)
	}
	clear(r.out[:n])
	r.undone += n
}

// firstFit returns the first region with a hole for size bytes, or nil.
func (s space) firstFit(size int64) *region {
	for _, r := range s {
		if r.free.largest() >= size {
			return r
		}
	}
	return nil
}

// find returns the region with the given id, or nil.
func (s space) find(id uint32) *region {
	if i, ok := slices.BinarySearchFunc(s, id, func(r *region, id uint32) int { return cmp.Compare(r.id, id) }); ok {
		return s[i]
	}
	return nil
}

func (s *space) remove(id uint32) {
	*s = slices.DeleteFunc(*s, func(r *region) bool { return r.id == id })
}

// copyFrom makes s a clone of from, reusing the storage of an earlier clone.
func (s *space) copyFrom(from space) {
	*s = slices.Grow((*s)[:0], len(from))[:len(from)]
	for i, r := range from {
		if (*s)[i] == nil {
			(*s)[i] = new(region)
		}
		clone := (*s)[i]
		clone.id, clone.size = r.id, r.size
		clone.free.copyFrom(&r.free)
	}
}

func (s space) size() (n int64) {
	for _, r := range s {
		n += r.size
	}
	return n
}

func (s space) freeBytes() (n int64) {
	for _, r := range s {
		n += r.free.bytes
	}
	return n
}

func (s space) largest() (n int64) {
	for _, r := range s {
		n = max(n, r.free.largest())
	}
	return n
}

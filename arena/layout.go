package arena

import "math"

// Align is the alignment of every item that is not joined to the one before.
const Align = 64

// An Item asks for the space of one tensor.
type Item struct {
	Size int64
	// Joined places the item directly after the previous one, without padding,
	// when both land in one hole. Otherwise it starts aligned like any other.
	// Items that touch in this way form a run.
	Joined bool
}

// An Extent is a range of bytes in a segment. The last item of a run owns the
// padding up to the next multiple of [Align], and its Size includes it. An
// empty item gets the zero Extent and does not break a run.
type Extent struct {
	Segment      uint32
	Offset, Size int64
}

// Span returns the number of bytes that items take when laid out contiguously.
// It is math.MaxInt64 if that overflows or if a size is negative.
func Span(items []Item) int64 {
	var end, seen uint64 // seen collects the top bit of every size and sum
	for _, item := range items {
		if !item.Joined && item.Size != 0 {
			end = alignUp(end)
		}
		end += uint64(item.Size)
		seen |= end | uint64(item.Size)
	}
	end = alignUp(end)
	if seen|end > math.MaxInt64 {
		return math.MaxInt64
	}
	return int64(end)
}

// Lay writes to out[:len(items)] the contiguous layout of items from offset,
// which must be aligned. The extents cover exactly Span(items) bytes, so space
// that was reserved as one item can be divided and then freed piece by piece.
func Lay(items []Item, segment uint32, offset int64, out []Extent) {
	out = out[:len(items)]
	last := new(Extent) // the latest item that is not empty
	for i, item := range items {
		if item.Size == 0 {
			out[i] = Extent{}
			continue
		}
		if !item.Joined && offset%Align != 0 {
			last.Size += alignUp(offset) - offset
			offset = alignUp(offset)
		}
		last = &out[i]
		*last = Extent{Segment: segment, Offset: offset, Size: item.Size}
		offset += item.Size
	}
	last.Size += alignUp(offset) - offset
}

// nextRange merges the leading extents that touch one another, and returns the
// result with the extents that remain. The result is empty only at the end.
func nextRange(extents []Extent) (Extent, []Extent) {
	var r Extent
	for i, e := range extents {
		switch {
		case e.Size == 0:
		case r.Size == 0:
			r = e
		case e.Segment == r.Segment && e.Offset == r.Offset+r.Size:
			r.Size += e.Size
		case e.Segment == r.Segment && e.Offset+e.Size == r.Offset:
			r.Offset, r.Size = e.Offset, r.Size+e.Size
		default:
			return r, extents[i:]
		}
	}
	return r, nil
}

func alignUp[T int64 | uint64](n T) T { return (n + Align - 1) &^ (Align - 1) }

func alignDown(n int64) int64 { return n &^ (Align - 1) }

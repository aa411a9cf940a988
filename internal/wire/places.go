package wire

import (
	"encoding/binary"
	"slices"

	"github.com/tensorferry/tensorferry/arena"
)

// Places says where tensors lie: for each, a segment's id and an offset, as
// little-endian 64-bit words. An empty tensor lies in segment 0. Tensors
// that lie together may have one place for all, which is that of their start.
type Places []byte

// PlaceSize is the size of one place.
const PlaceSize = 16

// Resize returns p with room for exactly n places, reusing its memory.
func (p Places) Resize(n int) Places {
	return slices.Grow(p[:0], n*PlaceSize)[:n*PlaceSize]
}

// Set writes the i-th place.
func (p Places) Set(i int, segment uint32, offset int64) {
	place := p[i*PlaceSize:][:PlaceSize]
	binary.LittleEndian.PutUint64(place, uint64(segment))
	binary.LittleEndian.PutUint64(place[8:], uint64(offset))
}

// Together reports whether there is one place for all tensors.
func (p Places) Together() bool { return len(p) == PlaceSize }

// At reads the i-th place. Check it with Within before use.
func (p Places) At(i int) (segment uint32, offset int64) {
	place := p[i*PlaceSize:][:PlaceSize]
	return binary.LittleEndian.Uint32(place), int64(binary.LittleEndian.Uint64(place[8:]))
}

// Within reports whether size bytes at offset fit in a segment of limit bytes.
func Within(offset, size, limit int64) bool {
	return offset >= 0 && size <= limit && offset <= limit-size
}

// Start returns where a tensor that is not empty starts, if it lies together with one that has the given end.
func Start(end int64, joined bool) int64 {
	if joined {
		return end
	}
	return (end + arena.Align - 1) &^ (arena.Align - 1)
}

// Place returns where the i-th tensor lies. The places must have been checked.
func (l *Layout) Place(places Places, i int) (segment uint32, offset int64) {
	if !places.Together() {
		return places.At(i)
	}
	if l.Tensors[i].Size == 0 {
		return 0, 0
	}
	segment, offset = places.At(0)
	return segment, offset + l.Tensors[i].Offset
}

// CheckPlaces refuses places that do not put every tensor inside a segment. sizeOf returns 0 for an unknown one.
func (l *Layout) CheckPlaces(places Places, sizeOf func(segment uint32) int64) error {
	var last uint32
	var limit int64
	inside := func(i int, size int64) bool {
		segment, offset := places.At(i)
		if segment != last {
			last, limit = segment, sizeOf(segment)
		}
		return Within(offset, size, limit) && (size > 0 || segment == 0)
	}
	switch {
	case places.Together() && inside(0, l.End):
		return nil
	case places.Together() && len(l.Tensors) != 1:
		return Errorf(Invalid, "a pass of %d tensors lies outside segment %d", len(l.Tensors), last)
	case len(places) != len(l.Tensors)*PlaceSize:
		return Errorf(Invalid, "%d tensors came with %d bytes of places", len(l.Tensors), len(places))
	}
	for i := range l.Tensors {
		if t := &l.Tensors[i]; !inside(i, t.Size) {
			return Errorf(Invalid, "tensor %q lies outside segment %d", t.Name, last)
		}
	}
	return nil
}

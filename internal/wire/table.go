package wire

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/tensorferry/tensorferry/tensor"
)

// Table describes the tensors of a pass, in two columns. It says nothing of
// where they lie, so a model's steps usually repeat it byte for byte.
type Table struct {
	// Names holds each name followed by 0xFF, which UTF-8 never uses.
	Names []byte
	// Specs holds little-endian 64-bit words: for each tensor,
	// dtype | rank<<8 | flags<<16, and then its dimensions.
	Specs []byte
}

const nameEnd = 0xFF

// Flags say how a tensor being sent should be laid out.
type Flags uint8

// Joined marks a tensor whose source directly follows that of the one before,
// which has the same dtype. The arena keeps such a run together when it can,
// so that it moves as one copy.
const Joined Flags = 1

// AddName appends a name, which must be valid UTF-8.
func (t *Table) AddName(name string) {
	t.Names = append(append(t.Names, name...), nameEnd)
}

// CheckNameCount refuses a table of n names if one of them held the byte that
// ends a name. Other faults are left for ParseLayout to find.
func CheckNameCount(t Table, n int) error {
	if bytes.Count(t.Names, []byte{nameEnd}) != n {
		return Errorf(Invalid, "a tensor's name is not valid UTF-8")
	}
	return nil
}

// AddSpec appends a tensor's type and shape.
func (t *Table) AddSpec(dtype tensor.DType, shape []int64, flags Flags) {
	specs := binary.LittleEndian.AppendUint64(t.Specs, uint64(dtype)|uint64(len(shape))<<8|uint64(flags)<<16)
	for _, dim := range shape {
		specs = binary.LittleEndian.AppendUint64(specs, uint64(dim))
	}
	t.Specs = specs
}

// Places says where tensors lie: for each, a segment's id and an offset, as
// little-endian 64-bit words. An empty tensor lies in segment 0.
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

// At reads the i-th place. Check it with Within before use.
func (p Places) At(i int) (segment uint32, offset int64) {
	place := p[i*PlaceSize:][:PlaceSize]
	return binary.LittleEndian.Uint32(place), int64(binary.LittleEndian.Uint64(place[8:]))
}

// Within reports whether size bytes at offset fit in a segment of limit bytes.
func Within(offset, size, limit int64) bool {
	return offset >= 0 && size <= limit && offset <= limit-size
}

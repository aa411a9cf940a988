package wire

import (
	"bytes"
	"encoding/binary"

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

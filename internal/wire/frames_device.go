package wire

import "encoding/binary"

// Import asks the worker to open a client's device allocation or event. The
// request's id names it from then on.
type Import struct {
	ID         uint64
	Handle     []byte // a CUipcMemHandle or CUipcEventHandle
	Event      bool
	DeviceUUID string // of the GPU that it belongs to
}

// Unimport closes an import. It is answered once no copy uses it.
type Unimport struct {
	ID     uint64
	Import uint64
}

// Pull asks the worker to copy imported memory into the space of a send, once
// that is reserved and an event has fired. It is answered when none of its
// copies is in flight; only then may the send be committed.
type Pull struct {
	ID     uint64
	Send   uint64
	Event  uint64 // an import
	Ranges Ranges
}

// Note tells of a slow path that the client is on, for the worker's status.
type Note struct {
	Text string
}

// Ranges lists Range values, each as four little-endian 64-bit words, by
// ascending position and without overlap.
type Ranges []byte

// RangeSize is the size of one range.
const RangeSize = 32

// Range is bytes of an import that belong in a send. It may span tensors.
type Range struct {
	Position int64 // counts the bytes of the batch's tensors, without padding
	Import   uint64
	Offset   int64
	Size     int64
}

// At reads the i-th range.
func (r Ranges) At(i int) Range {
	word := func(n int) uint64 { return binary.LittleEndian.Uint64(r[i*RangeSize+8*n:]) }
	return Range{int64(word(0)), word(1), int64(word(2)), int64(word(3))}
}

// Add appends a range.
func (r Ranges) Add(x Range) Ranges {
	for _, word := range []uint64{uint64(x.Position), x.Import, uint64(x.Offset), uint64(x.Size)} {
		r = binary.LittleEndian.AppendUint64(r, word)
	}
	return r
}

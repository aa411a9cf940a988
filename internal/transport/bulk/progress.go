package bulk

import "sync/atomic"

// A pass is split among streams in parts of at least minPart bytes. A part has
// at most maxPart, so that a huge pass does not keep the others waiting.
const minPart, maxPart = 512 << 10, 16 << 20

func partSize(size uint64) uint64 { return min(max((size+Streams-1)/Streams, minPart), maxPart) }

// Progress records which bytes of some runs have come. A pull that failed goes on
// from there if it is given the same runs again, even by another sender. The zero
// value has none. It serves one pull at a time.
type Progress struct {
	// Hashed says that the caller will check the bytes, so those that came without their trailer count too.
	Hashed bool

	filled atomic.Int64
	parts  []uint64 // how many leading bytes each has
}

// Filled counts the bytes that have come. It may be called during a pull.
func (p *Progress) Filled() int64 { return p.filled.Load() }

// Package cpu copies host memory as fast as the machine allows, and builds on
// that the device of a worker that has no GPU.
//
// A large pass is split among threads, and written with non-temporal stores:
// they skip reading the destination into the cache, where a pass of that size
// would not stay anyway. BenchmarkMethods measures where each choice pays.
//
// Invariants:
//   - When a copy returns, no thread still reads or writes its memory, and its
//     bytes are visible to whoever is told of them next.
//   - The caller copies too, so it never waits for a helper to start. Helpers
//     end when they have been idle for half a millisecond.
//   - A [Device] touches no device address outside what its Alloc returned.
package cpu

// Move copies Src to the start of Dst, which must be at least as long.
type Move = struct {
	Dst, Src []byte
}

const (
	streamPass  = 64 << 10  // passes from this size use non-temporal stores,
	streamPiece = 512       // for their moves from this size
	threadBytes = 192 << 10 // the least that is worth another thread
)

// Stream performs the moves on the calling thread, with non-temporal stores
// where the processor has AVX2.
func Stream(moves []Move) {
	if len(moves) > 0 {
		stream(moves, 0, len(moves[len(moves)-1].Src))
	}
}

// trim returns the i-th move, less what lies before from in the first and after
// to in the last.
func trim(moves []Move, i, from, to int) (dst, src []byte) {
	dst, src = moves[i].Dst, moves[i].Src
	if i == len(moves)-1 {
		src = src[:to]
	}
	if i == 0 {
		dst, src = dst[from:], src[from:]
	}
	return dst[:len(src)], src
}

// Copy performs the moves, which must not overlap. When it returns, the bytes
// are visible to whoever is told of them next.
func Copy(moves []Move) { CopyAndNotify(moves, nil) }

// CopyAndNotify is Copy. In a copy that is long enough for it, it calls nearlyDone, unless that is nil,
// on the calling goroutine and about as long before the end as a few threads take to wake each other.
func CopyAndNotify(moves []Move, nearlyDone func()) {
	total := 0
	for i := range moves {
		total += len(moves[i].Src)
	}
	switch helpers := min(total/threadBytes, maxThreads()) - 1; {
	case helpers > 0:
		copyParallel(moves, total, helpers, nearlyDone)
	case total >= streamPass:
		Stream(moves)
	default:
		for _, m := range moves {
			copy(m.Dst, m.Src)
		}
	}
}

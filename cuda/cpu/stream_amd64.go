package cpu

import "golang.org/x/sys/cpu"

const (
	cacheLine = 64
	// lookAhead is how far before its use the source is prefetched. The hardware
	// cannot foresee the jump from one scattered tensor to the next.
	lookAhead = 8192
)

func stream(moves []Move, from, to int) {
	for i := range moves {
		dst, src := trim(moves, i, from, to)
		if len(src) < streamPiece || !cpu.X86.HasAVX2 {
			copy(dst, src)
			continue
		}
		next := src
		if i+1 < len(moves) && len(moves[i+1].Src) > 0 {
			next = moves[i+1].Src
		}
		if head := toAlignment(&dst[0]); head > 0 {
			copy(dst[:head], src)
			dst, src = dst[head:], src[head:]
		}
		body := len(src) &^ (cacheLine - 1)
		early := max(body-lookAhead, 0)
		if early > 0 {
			streamLines(&dst[0], &src[0], &src[lookAhead], early)
		}
		streamLines(&dst[early], &src[early], &next[0], body-early)
		copy(dst[body:], src[body:])
	}
	fence()
}

// toAlignment returns the distance from p to the next cache line boundary.
//
//go:noescape
func toAlignment(p *byte) int

// streamLines copies n bytes, a positive multiple of cacheLine, to an aligned
// dst, and prefetches as many from ahead. A prefetch never faults.
//
//go:noescape
func streamLines(dst, src, ahead *byte, n int)

// fence orders the non-temporal stores before all later stores.
func fence()

func stores() string {
	if cpu.X86.HasAVX2 {
		return "non-temporal AVX2 stores"
	}
	return "plain stores"
}

// relax leaves the core's resources to its other hardware thread for a moment.
func relax()

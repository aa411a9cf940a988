//go:build !amd64

package cpu

// Stream performs the moves on the calling thread, with non-temporal stores
// where the processor has AVX2.
func Stream(moves []Move) {
	for _, m := range moves {
		copy(m.Dst, m.Src)
	}
}

func stores() string { return "plain stores" }

//go:build !amd64

package cpu

func stream(moves []Move, from, to int) {
	for i := range moves {
		copy(trim(moves, i, from, to))
	}
}

func stores() string { return "plain stores" }

func relax() {}

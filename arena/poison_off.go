//go:build !race && !invariants

package arena

const poisonFreed = false

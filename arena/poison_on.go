//go:build race || invariants

package arena

// poisonFreed makes Free overwrite what it frees, so a late read fails visibly.
const poisonFreed = true

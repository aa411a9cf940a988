// Package kernel holds the gather kernel and its scatter twin, as source and as
// PTX. It is not for direct use: its API may change in any release.
//
// Invariants:
//   - The first line of [PTX] has the hash of the source that it was built
//     from, and a test fails if that is not the source beside it.
//   - The fake driver runs the same [Indexing] as a GPU does.
package kernel

import _ "embed"

// PTX has the entries tf_gather and tf_scatter. Drivers from CUDA 12.0 on can
// load it. scripts/build-kernel.sh writes it.
//
//go:embed kernel.ptx
var PTX string

// Indexing is move.h, the part of the source that the fake driver compiles too.
//
//go:embed move.h
var Indexing string

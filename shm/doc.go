// Package shm creates and maps the segments of shared memory that tensors
// travel in. It runs on Linux only.
//
// A segment is a file without a name: a sealed memfd, or an unlinked file on
// disk for spill. Its owner makes it with [Create] or [CreateSpill] and passes
// a descriptor from [Segment.File] to other processes, which [Map] it.
//
// # Invariants
//
//   - Nothing outlives the processes. The kernel frees a segment with its last
//     descriptor and mapping, however their holders end.
//   - Memory or disk is committed before a segment is returned, so a shortage
//     is an error at creation and not a SIGBUS at first touch.
//   - No process can resize a memory segment or add seals to it.
//   - A read-only descriptor cannot be mapped writable.
//   - Descriptors are closed on exec, and a forked child inherits no writable
//     mapping.
package shm

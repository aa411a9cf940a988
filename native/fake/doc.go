// Package fake builds a strict fake of libcuda.so.1 and runs tests on it, so
// that a machine without a GPU exercises the real cgo path. It is for this
// project's tests only, and its API may change in any release.
//
// The fake punishes what a GPU would, and says why on standard error:
//   - Work is done only when a sync or an event reports that it has ended, and
//     the first poll of an event or a stream with work pending says "not ready".
//     An event that was never recorded counts as done.
//   - Reading or writing a device address on the host crashes.
//   - The current context is per thread. A child forked after cuInit gets
//     error 3 from every call, and its parent is unharmed.
//   - A copy lies within one device allocation, though allocations are
//     neighbours, and within one registration or outside all of them.
//   - Registrations are disjoint, writable unless flagged, and under 2 GiB. A
//     copy into a read-only one loses the context.
//   - Freeing, closing or unregistering under a pending copy loses the context,
//     and so does unregistering what has been unmapped.
//   - A batch has at most 8,192 copies, runs them out of order, refuses the
//     legacy stream, and reads its sources at once unless given stream order.
//   - The gather and scatter kernels run their real indexing code, and read
//     their table when they run. An access that is misaligned, or outside device
//     memory and host memory pinned with DEVICEMAP, loses the context.
//
// # Across processes
//
// Processes of one user and PID namespace can share memory and events:
//   - A handle exposes a whole allocation, at another address. It cannot be
//     opened by its exporter (201), on another GPU (217), or once its memory is
//     freed or its exporter dead (400). Opens are counted.
//   - An address that is reused has a new handle and a new buffer id, and cannot
//     be opened until the importer has closed what was there (208). Memory from
//     cuMemAllocAsync has no handle (1).
//   - An import outlives its exporter, but a copy of one that the exporter has
//     freed loses the importer's context.
//   - The work before an interprocess event is done by a background thread, no
//     sooner than 5 ms after it would have ended, unless the exporter waits for
//     it first. If the exporter dies before that, the event never fires. If it
//     destroys the event, importers get 400.
//   - cuMemGetInfo_v2 covers the processes that have the same FAKE_CUDA_COUNTERS.
//     An allocation counts until its exporter and all importers have let it go
//     or died, and until then no other can have its memory.
//   - A sticky error belongs to one process. Its events never fire for the
//     others, or with FAKE_CUDA_FAULTS_FIRE do so although their work was dropped.
//
// # Without Go
//
// The fake's GPUs have 16 GiB, committed when written, and names that start with
// "Fake". Its times mean nothing. To build it:
//
//	cc -shared -fPIC -O2 -pthread -o DIR/libcuda.so.1 native/fake/src/*.c
//
// Add -DFAKE_CUDA_VERSION=12080, say, for an older driver. A process finds it
// by LD_LIBRARY_PATH=DIR, and it reads these variables when loaded:
//
//	FAKE_CUDA_DEVICES         the number of GPUs, 0 to 8; 1 by default
//	CUDA_VISIBLE_DEVICES      which of them the process sees, and in what order: indices or UUIDs
//	FAKE_CUDA_HOST_POINTERS   0 for a GPU that cannot use the host's address of registered memory
//	FAKE_CUDA_NO_IPC          1 makes the cuIpc calls answer 801
//	FAKE_CUDA_READ_ONLY_PINS  0 for a GPU that cannot register memory read-only
//	FAKE_CUDA_EXCLUSIVE       1 allows one context among the processes that share FAKE_CUDA_COUNTERS
//	FAKE_CUDA_FAULTS_FIRE     1 shows other processes the events of a lost context as done
//	FAKE_CUDA_STICKY_UNKNOWN  1 makes an injected 999 lose the context
//	FAKE_CUDA_INTERLEAVE      1 runs the other streams in the middle of each copy
//	FAKE_CUDA_PAGEABLE_WAITS  1 makes a copy of memory that is not pinned wait for its stream
//	FAKE_CUDA_SLOW            SYMBOL,... makes each of those calls take 250 ms
//	FAKE_CUDA_EVENT_DELAY_US  the background thread's delay; 5000 by default
//	FAKE_CUDA_NUMA_NODE       device attribute 134; -1 by default
//	FAKE_CUDA_FAIL            SYMBOL:NTH:CODE,... fails the nth call, or each if 0
//	FAKE_CUDA_COUNTERS        a file in which to count calls
//
// The counters file appears when the first process loads the fake, and all
// processes add to it. It is an array of 64-byte records, "=56sQ" to Python's
// struct module: a symbol's exact name, padded with zeros, and how often it was
// called, failures included. The record "hinted batch" counts the batches that
// ask to overlap with compute. The fake keeps a second file beside it. The
// function fake_calls, in src/api.h, gives one process's counts.
//
// To stall a stream, on the fake or on a GPU, give the text of delayed_fill.ptx
// to cuModuleLoadData and launch its function delayed_fill as one block. It
// takes four 64-bit parameters: address, size, value and nanoseconds. It waits
// that long and then sets size bytes to value; address and size may be 0.
package fake

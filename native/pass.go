package native

// #include "native.h"
import "C"

import (
	"runtime"
	"unsafe"
)

// Address returns where host starts.
func Address(host []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(host))) }

// Pass collects copies for Run. The zero value is ready, and a reused Pass
// keeps its capacity.
type Pass struct {
	copies []C.tf_copy
	pinner runtime.Pinner
}

// Add appends a copy. Host must lie wholly inside one registration, or wholly
// outside all of them. Unless the caller vouches that it is registered, it may
// be Go's memory, and is pinned until Run returns.
func (p *Pass) Add(host []byte, device uint64, registered bool) {
	if !registered {
		p.pinner.Pin(unsafe.SliceData(host))
	}
	p.copies = append(p.copies, C.tf_copy{
		host:   C.uintptr_t(Address(host)),
		device: C.tf_ptr(device),
		size:   C.size_t(len(host)),
	})
}

// Direction is the way that a pass's bytes go.
type Direction bool

// The directions.
const (
	ToHost   Direction = true
	ToDevice Direction = false
)

// Report says what Run did, whether or not it failed.
type Report struct {
	Copies, Syncs uint64
	// BatchRefused means that the driver answered the batch call with
	// "unsupported", and the loop took over.
	BatchRefused bool
}

// Run submits p's copies to s and synchronises s once, all in one cgo call,
// and empties p. When it returns, with or without an error, none is in flight.
//
// With batch set, it uses the driver's batch call for more than one copy. It
// cuts a copy that runs from one device allocation into the next.
func (c *Context) Run(p *Pass, s Stream, dir Direction, batch bool) (Report, error) {
	r := C.tf_run(c.handle, C.uintptr_t(s), unsafe.SliceData(p.copies), C.size_t(len(p.copies)), C.bool(dir), C.bool(batch))
	p.copies = p.copies[:0]
	p.pinner.Unpin()
	return Report{Copies: uint64(r.copies), Syncs: uint64(r.syncs), BatchRefused: bool(r.batch_refused)}, check(r.result)
}

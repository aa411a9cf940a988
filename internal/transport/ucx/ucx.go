// Package ucx moves bytes between the arenas of two hosts with UCX: by RDMA where there is a device for it,
// and otherwise by TCP. The library is loaded with dlopen, so only a worker that asks for it needs it.
//
// Each extent is a tagged message between registered segments. For a large one on an RDMA device, UCX has the
// receiver's adapter read the sender's memory. They are not one-sided gets, because over TCP, UCX would answer a
// get of any address in the process.
package ucx

/*
#cgo LDFLAGS: -ldl
#include "ucx.h"
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/tensorferry/tensorferry/internal/transport/bulk"
)

var load = sync.OnceValues(func() (string, error) {
	var v [3]C.uint
	if problem := C.tf_ucx_load(&v[0]); problem != nil {
		return "", fmt.Errorf("UCX could not be loaded: %s", C.GoString(problem))
	}
	version := fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2])
	if v[0] != C.TF_UCP_MAJOR || v[1] < C.TF_UCP_MINOR {
		return "", fmt.Errorf("UCX is version %s, and %d.%d or later is needed",
			version, C.TF_UCP_MAJOR, C.TF_UCP_MINOR)
	}
	return version, nil
})

func check(what string, status C.ucs_status_t) error {
	if status == C.TF_UCS_OK {
		return nil
	}
	return fmt.Errorf("UCX could not %s: %s", what, C.GoString(C.tf_ucx_explain(status)))
}

// Fabric is UCX on some devices. It is a bulk.Fabric, and its methods may be called concurrently.
type Fabric struct {
	Version string // of the library
	Devices []Device

	context C.ucp_context_h

	mu       sync.RWMutex
	segments []segment // by address
}

type segment struct{ start, end, registration uintptr }

func startOf(memory []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(memory))) }

// Open starts UCX on the devices, and checks that it can listen there.
func Open(devices []Device) (*Fabric, error) {
	version, err := load()
	if err != nil {
		return nil, err
	}
	f := &Fabric{Version: version, Devices: devices}
	names := C.CString(f.DeviceNames())
	defer C.free(unsafe.Pointer(names))
	var context C.ucp_context_h
	if err := check("start on "+f.DeviceNames(), C.tf_ucx_open(names, &context)); err != nil {
		return nil, err
	}
	f.context = context
	trial, err := f.NewEndpoint()
	if err != nil {
		f.Close()
		return nil, err
	}
	trial.Close()
	return f, nil
}

// DeviceNames lists the devices as UCX_NET_DEVICES would.
func (f *Fabric) DeviceNames() string {
	var names []string
	for _, d := range f.Devices {
		names = append(names, d.Name)
	}
	return strings.Join(names, ",")
}

// RDMA reports whether the devices are RDMA devices.
func (f *Fabric) RDMA() bool { return f.Devices[0].RDMA }

// Close needs every endpoint to be closed, and every segment to be unregistered.
func (f *Fabric) Close() { C.tf_ucx_close(f.context) }

// find returns the position of the first segment that ends after an address.
func (f *Fabric) find(address uintptr) int {
	i, _ := slices.BinarySearchFunc(f.segments, address+1, func(s segment, end uintptr) int {
		return cmp.Compare(s.end, end)
	})
	return i
}

// Register lets transfers use a segment, which must not be Go's own memory.
func (f *Fabric) Register(memory []byte) error {
	start := startOf(memory)
	var registration C.uintptr_t
	status := C.tf_ucx_register(f.context, C.uintptr_t(start), C.size_t(len(memory)), &registration)
	if status != C.TF_UCS_OK {
		return check("register a segment", status)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	added := segment{start, start + uintptr(len(memory)), uintptr(registration)}
	f.segments = slices.Insert(f.segments, f.find(start), added)
	return nil
}

// Unregister undoes Register, if that has succeeded. No transfer may be using the segment.
func (f *Fabric) Unregister(memory []byte) error {
	f.mu.Lock()
	i := f.find(startOf(memory))
	if i == len(f.segments) || f.segments[i].start != startOf(memory) {
		f.mu.Unlock()
		return nil
	}
	registration := f.segments[i].registration
	f.segments = slices.Delete(f.segments, i, i+1)
	f.mu.Unlock()
	return check("unregister a segment", C.tf_ucx_unregister(f.context, C.uintptr_t(registration)))
}

// describe appends the pieces, each with its segment's registration. It reports false if one has none.
func (f *Fabric) describe(described []C.tf_piece, pieces [][]byte) ([]C.tf_piece, bool) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for _, piece := range pieces {
		start := startOf(piece)
		i := f.find(start)
		if i == len(f.segments) || start < f.segments[i].start || start+uintptr(len(piece)) > f.segments[i].end {
			return nil, false
		}
		described = append(described, C.tf_piece{
			address: C.uintptr_t(start), size: C.size_t(len(piece)),
			registration: C.uintptr_t(f.segments[i].registration),
		})
	}
	return described, true
}

// endpoint has a UCX worker of its own, so closing it ends its own transfer for certain, and no other.
type endpoint struct {
	fabric  *Fabric
	state   *C.tf_endpoint // UCX keeps a pointer to it
	address []byte
	pieces  []C.tf_piece
}

// NewEndpoint begins to listen for one peer.
func (f *Fabric) NewEndpoint() (bulk.Endpoint, error) {
	e := &endpoint{fabric: f, state: (*C.tf_endpoint)(C.calloc(1, C.sizeof_tf_endpoint))}
	if e.state == nil {
		return nil, errors.New("there is no memory for a UCX endpoint")
	}
	var address unsafe.Pointer
	var size C.size_t
	if err := check("listen on "+f.DeviceNames(), C.tf_endpoint_open(f.context, e.state, &address, &size)); err != nil {
		e.Close()
		return nil, err
	}
	defer C.free(address)
	e.address = C.GoBytes(address, C.int(size))
	return e, nil
}

func (e *endpoint) Address() []byte { return e.address }

func (e *endpoint) Connect(address []byte, tag uint64) error {
	e.state.tag = C.uint64_t(tag)
	what := "reach the peer from " + e.fabric.DeviceNames()
	return check(what, C.tf_endpoint_connect(e.state, unsafe.Pointer(unsafe.SliceData(address))))
}

func (e *endpoint) Reaches(pieces [][]byte) bool {
	_, ok := e.fabric.describe(e.pieces[:0], pieces)
	return ok
}

func (e *endpoint) Begin(pieces [][]byte, sending bool) {
	e.pieces, _ = e.fabric.describe(e.pieces[:0], pieces)
	s := e.state
	s.tag += C.uint64_t(s.count)
	s.sending, s.count, s.posted, s.done = C.bool(sending), C.size_t(len(e.pieces)), 0, 0
}

func (e *endpoint) Advance() (done int, err error) {
	status := C.tf_endpoint_advance(e.state, unsafe.SliceData(e.pieces))
	return int(e.state.done), check("move the bytes", status)
}

func (e *endpoint) Wake() { C.tf_endpoint_wake(e.state) }

func (e *endpoint) Close() {
	C.tf_endpoint_close(e.state)
	C.free(unsafe.Pointer(e.state))
}

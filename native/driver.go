// Package native binds the CUDA driver, and holds all of the project's C. It
// exists for package gpu and is not for direct use: its API may change in any
// release.
//
// The driver is loaded with dlopen, so building needs no CUDA toolkit and the
// program starts on a machine without one. Every call may come from any
// goroutine, and leaves the thread's current context as it found it.
package native

/*
#cgo LDFLAGS: -ldl
#include "native.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"
)

var load = sync.OnceValue(func() error {
	var problem, missing *C.char
	switch {
	case bool(C.tf_load(&problem, &missing)):
		return nil
	case missing != nil:
		return fmt.Errorf("the NVIDIA driver is too old: libcuda.so.1 lacks %s, and CUDA 11.4 (driver 470) or later is needed", C.GoString(missing))
	default:
		return fmt.Errorf("no NVIDIA driver could be loaded: %s", C.GoString(problem))
	}
})

// Properties is what the driver says about a GPU.
type Properties struct {
	Name          string
	UUID          [16]byte
	MemoryBytes   int64
	DriverVersion int    // 13000 for CUDA 13.0
	NUMANode      int    // the host's node that is nearest, or -1
	PCIBusID      string // such as "0000:3B:00.0", or empty
	HasBatch      bool   // the driver has cuMemcpyBatchAsync, in either signature
	HostPointers  bool   // the GPU can use the host's address of registered memory
}

// Context is a reference to a GPU's primary context, which the whole process
// shares. Its flags are left as they are.
type Context struct {
	Properties
	// OnSticky, unless nil, is given each sticky error before the call that met
	// it returns. Set it before the first call.
	OnSticky func(error)

	ordinal, device C.int
	handle          C.uintptr_t
}

// List starts the driver and describes the GPUs that it shows to this process,
// by ordinal. It creates no context. Its error says why there is none.
func List() ([]Properties, error) {
	count, err := start()
	if err != nil {
		return nil, err
	}
	list := make([]Properties, count)
	for ordinal := range list {
		if list[ordinal], _, err = describe(ordinal); err != nil {
			return nil, err
		}
	}
	return list, nil
}

// Open starts the driver and retains the primary context of a GPU. Its error
// says why there is none.
func Open(ordinal int) (*Context, error) {
	count, err := start()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("there is no GPU %d: the driver sees %d, numbered from 0", ordinal, count)
	}
	properties, device, err := describe(ordinal)
	if err != nil {
		return nil, err
	}
	r := C.tf_retain(device)
	if err := check(r); err != nil {
		return nil, explain(r.code, err)
	}
	return &Context{Properties: properties, ordinal: C.int(ordinal), device: device, handle: C.uintptr_t(r.value)}, nil
}

// start returns how many GPUs the driver sees, which is at least one.
func start() (int, error) {
	if err := load(); err != nil {
		return 0, err
	}
	r := C.tf_init()
	if err := check(r); err != nil {
		return 0, explain(r.code, err)
	}
	if r.value == 0 {
		return 0, explain(C.TF_NO_DEVICE, errors.New("cuDeviceGetCount: 0"))
	}
	return int(r.value), nil
}

func describe(ordinal int) (Properties, C.int, error) {
	var p C.tf_properties
	if err := check(C.tf_describe(C.int(ordinal), &p)); err != nil {
		return Properties{}, 0, fmt.Errorf("describe GPU %d: %w", ordinal, err)
	}
	return Properties{
		Name:          C.GoString(&p.name[0]),
		UUID:          *(*[16]byte)(unsafe.Pointer(&p.uuid)),
		MemoryBytes:   int64(p.memory),
		DriverVersion: int(p.driver_version),
		NUMANode:      int(p.numa_node),
		PCIBusID:      C.GoString(&p.pci_bus_id[0]),
		HasBatch:      bool(C.tf_has_batch()),
		HostPointers:  p.can_use_host_pointer != 0,
	}, p.device, nil
}

// Close drops the reference. The last one in the process destroys the context
// and everything in it.
func (c *Context) Close() error { return c.check(C.tf_release(c.device)) }

// Alloc returns the address of size new bytes of device memory.
func (c *Context) Alloc(size int64) (uint64, error) {
	r := C.tf_alloc(c.handle, C.size_t(size))
	return uint64(r.value), c.check(r)
}

// Free undoes Alloc.
func (c *Context) Free(ptr uint64) error { return c.check(C.tf_free(c.handle, C.tf_ptr(ptr))) }

// Register page-locks host, which must be writable. The driver keeps its
// address, so Go memory must stay pinned until Unregister.
func (c *Context) Register(host []byte) error {
	return c.check(C.tf_register(c.handle, unsafe.Pointer(unsafe.SliceData(host)), C.size_t(len(host))))
}

// Unregister undoes Register.
func (c *Context) Unregister(host []byte) error {
	return c.check(C.tf_unregister(c.handle, unsafe.Pointer(unsafe.SliceData(host))))
}

// MappedAddress returns where a kernel finds registered memory.
func (c *Context) MappedAddress(host []byte) (uint64, error) {
	r := C.tf_host_address(c.handle, unsafe.Pointer(unsafe.SliceData(host)))
	return uint64(r.value), c.check(r)
}

// AllocHost returns pinned host memory, which a kernel finds at its own address.
func (c *Context) AllocHost(size int) ([]byte, error) {
	var host unsafe.Pointer
	if err := c.check(C.tf_host_alloc(c.handle, C.size_t(size), &host)); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(host), size), nil
}

// FreeHost undoes AllocHost. The driver may first wait for all of the GPU's work.
func (c *Context) FreeHost(host []byte) error {
	return c.check(C.tf_host_free(c.handle, unsafe.Pointer(unsafe.SliceData(host))))
}

// Stream is a CUstream.
type Stream uintptr

// NewStream returns a stream that has no implicit order with the legacy stream.
func (c *Context) NewStream() (Stream, error) {
	r := C.tf_stream_create(c.handle)
	return Stream(r.value), c.check(r)
}

// Sync waits for the work on s.
func (c *Context) Sync(s Stream) error { return c.check(C.tf_stream_sync(c.handle, C.uintptr_t(s))) }

// DestroyStream undoes NewStream.
func (c *Context) DestroyStream(s Stream) error {
	return c.check(C.tf_stream_destroy(c.handle, C.uintptr_t(s)))
}

// Event is a CUevent.
type Event uintptr

// NewEvent returns an event without timing. It counts as done until recorded.
func (c *Context) NewEvent() (Event, error) {
	r := C.tf_event_create(c.handle, 0)
	return Event(r.value), c.check(r)
}

// Record makes e stand for the work queued on s so far.
func (c *Context) Record(e Event, s Stream) error {
	return c.check(C.tf_event_record(c.handle, C.uintptr_t(e), C.uintptr_t(s)))
}

// Done reports, without waiting, whether the work that e stands for has ended.
func (c *Context) Done(e Event) (bool, error) {
	r := C.tf_event_query(c.handle, C.uintptr_t(e))
	if r.code == C.TF_NOT_READY {
		return false, nil
	}
	return r.code == 0, c.check(r)
}

// DestroyEvent undoes NewEvent.
func (c *Context) DestroyEvent(e Event) error {
	return c.check(C.tf_event_destroy(c.handle, C.uintptr_t(e)))
}

// Package native binds the CUDA driver. It exists for package gpu and the Python
// module, which compiles its C too, and is not for direct use: its API may
// change in any release.
//
// The driver is loaded with dlopen, so building needs no CUDA toolkit and the
// program starts on a machine without one.
//
// Invariants:
//   - Every call may come from any goroutine, and leaves the thread's current
//     context as it found it. A [Pass] is for one goroutine at a time.
//   - The driver is loaded once and never unloaded. If it lacks a symbol that is
//     needed, [List] and [Open] name it; no later call finds one missing.
//   - [Context.Run] synchronises once, and leaves nothing of its pass in flight.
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
		return fmt.Errorf("the NVIDIA driver is too old: libcuda.so.1 lacks %s, "+
			"and CUDA 11.4 (driver 470) or later is needed", C.GoString(missing))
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
	Exclusive     bool   // only one process may have a context on it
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
		list[ordinal], _, err = describe(ordinal)
		if err != nil {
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
	if r.code != 0 {
		return nil, explain(r.code, newError(r))
	}
	return &Context{Properties: properties, ordinal: C.int(ordinal), device: device, handle: C.uintptr_t(r.value)}, nil
}

// start returns how many GPUs the driver sees, which is at least one.
func start() (int, error) {
	if err := load(); err != nil {
		return 0, err
	}
	r := C.tf_init()
	if r.code != 0 {
		return 0, explain(r.code, newError(r))
	}
	if r.value == 0 {
		return 0, explain(C.TF_NO_DEVICE, errors.New("cuDeviceGetCount: 0"))
	}
	return int(r.value), nil
}

func describe(ordinal int) (Properties, C.int, error) {
	var p C.tf_properties
	if r := C.tf_describe(C.int(ordinal), &p); r.code != 0 {
		return Properties{}, 0, fmt.Errorf("describe GPU %d: %w", ordinal, newError(r))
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
		Exclusive:     p.compute_mode == C.TF_EXCLUSIVE_PROCESS,
	}, p.device, nil
}

// Close drops the reference. The last one in the process destroys the context
// and everything in it.
func (c *Context) Close() error { return c.check(C.tf_release(c.device)) }

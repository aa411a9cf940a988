package native

// #include <stdlib.h>
// #include "native.h"
import "C"

import (
	"errors"
	"unsafe"

	"github.com/tensorferry/tensorferry/native/kernel"
)

// Kernel is a loaded kernel whose parameters are all 64 bits wide.
type Kernel struct {
	module, function C.uintptr_t
}

// KernelArgs holds a launch's arguments. A kernel reads as many as it declares.
type KernelArgs [C.TF_MAX_KERNEL_ARGS]uint64

// LoadKernel compiles ptx and finds the named entry in it.
func (c *Context) LoadKernel(ptx, name string) (Kernel, error) {
	text := C.CString(ptx)
	defer C.free(unsafe.Pointer(text))
	r := C.tf_module_load(c.handle, text)
	if err := c.check(r); err != nil {
		return Kernel{}, err
	}
	return c.findKernel(C.uintptr_t(r.value), name)
}

// findKernel finds an entry in a module. If it is not there, the module is unloaded.
func (c *Context) findKernel(module C.uintptr_t, name string) (Kernel, error) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	r := C.tf_module_function(c.handle, module, text)
	if err := c.check(r); err != nil {
		return Kernel{}, errors.Join(err, c.UnloadKernel(Kernel{module: module}))
	}
	return Kernel{module, C.uintptr_t(r.value)}, nil
}

// Mover is the gather kernel and its scatter twin, loaded.
type Mover struct {
	gather, scatter Kernel
}

// LoadMover compiles the two kernels for this GPU.
func (c *Context) LoadMover() (Mover, error) {
	gather, err := c.LoadKernel(kernel.PTX, "tf_gather")
	if err != nil {
		return Mover{}, err
	}
	scatter, err := c.findKernel(gather.module, "tf_scatter")
	if err != nil {
		return Mover{}, err
	}
	return Mover{gather, scatter}, nil
}

// UnloadMover undoes LoadMover. It does nothing with the zero Mover.
func (c *Context) UnloadMover(m Mover) error {
	if m == (Mover{}) {
		return nil
	}
	return c.UnloadKernel(m.gather)
}

// Launch queues k on s with a one-dimensional grid.
func (c *Context) Launch(k Kernel, s Stream, blocks, threads int, args KernelArgs) error {
	r := C.tf_launch(c.handle, k.function, C.uintptr_t(s), C.uint(blocks), C.uint(threads), (*C.uint64_t)(&args[0]))
	return c.check(r)
}

// UnloadKernel undoes LoadKernel. No launch of k may be in flight.
func (c *Context) UnloadKernel(k Kernel) error {
	return c.check(C.tf_module_unload(c.handle, k.module))
}

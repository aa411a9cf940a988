package native

// #include "native.h"
import "C"

import "unsafe"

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

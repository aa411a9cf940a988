package native

// #include "native.h"
import "C"

import (
	"errors"
	"unsafe"
)

// Handle names an allocation or an event to another process.
type Handle = [64]byte

// Export returns the handle of the whole allocation that ptr lies in.
func (c *Context) Export(ptr uint64) (h Handle, err error) {
	err = c.check(C.tf_memory_export(c.handle, C.tf_ptr(ptr), (*C.tf_memory_handle)(unsafe.Pointer(&h))))
	return h, err
}

// Import maps another process's allocation. The driver counts the imports of
// one handle, and gives them one address.
func (c *Context) Import(h Handle) (ptr uint64, size int64, err error) {
	var n C.size_t
	r := C.tf_memory_import(c.handle, *(*C.tf_memory_handle)(unsafe.Pointer(&h)), &n)
	return uint64(r.value), int64(n), c.check(r)
}

// CloseImport undoes one Import.
func (c *Context) CloseImport(ptr uint64) error {
	return c.check(C.tf_memory_close(c.handle, C.tf_ptr(ptr)))
}

// NewSharedEvent is NewEvent for an event that other processes can import.
func (c *Context) NewSharedEvent() (e Event, h Handle, err error) {
	r := C.tf_event_create(c.handle, C.TF_EVENT_INTERPROCESS)
	if err := c.check(r); err != nil {
		return 0, h, err
	}
	e = Event(r.value)
	r = C.tf_event_export(c.handle, C.uintptr_t(e), (*C.tf_event_handle)(unsafe.Pointer(&h)))
	if err := c.check(r); err != nil {
		return 0, h, errors.Join(err, c.DestroyEvent(e))
	}
	return e, h, nil
}

// ImportEvent opens another process's event, until DestroyEvent.
func (c *Context) ImportEvent(h Handle) (Event, error) {
	r := C.tf_event_import(c.handle, *(*C.tf_event_handle)(unsafe.Pointer(&h)))
	return Event(r.value), c.check(r)
}

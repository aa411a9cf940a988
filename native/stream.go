package native

// #include "native.h"
import "C"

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

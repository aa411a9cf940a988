package native

// #include "native.h"
import "C"

import (
	"errors"
	"fmt"
	"strings"
)

// Error is the failure of a driver call.
type Error struct {
	Call string // the symbol, such as "cuMemAlloc_v2"
	Name string // CUDA's name for Code; empty if the driver has none
	Code int

	lost bool
}

func (e *Error) Error() string {
	if e.Name == "" {
		return fmt.Sprintf("%s: CUDA error %d", e.Call, e.Code)
	}
	return fmt.Sprintf("%s: %s (%d)", e.Call, e.Name, e.Code)
}

// Sticky reports whether the context is lost: all further work in it fails,
// and only a new process can use the GPU again.
func (e *Error) Sticky() bool { return e.lost }

// Reset reports whether the context was destroyed under its user, as cudaDeviceReset does, with its streams and
// its pinned memory. The error of a call on an event or an imported allocation may be about another context.
func (e *Error) Reset() bool {
	foreign := strings.Contains(e.Call, "Event") || strings.HasPrefix(e.Call, "cuIpc")
	return e.Code == C.TF_CONTEXT_DESTROYED && !foreign
}

// Is makes "not supported" match errors.ErrUnsupported.
func (e *Error) Is(target error) bool {
	return target == errors.ErrUnsupported && e.Code == C.TF_NOT_SUPPORTED
}

func newError(r C.tf_result) *Error {
	return &Error{Call: C.GoString(r.call), Name: C.GoString(C.tf_error_name(r.code)), Code: int(r.code)}
}

func (c *Context) check(r C.tf_result) error {
	if r.code == 0 {
		return nil
	}
	err := newError(r)
	err.lost = err.Reset() || bool(C.tf_is_lost(c.handle, r.code))
	if err.lost && c.OnSticky != nil {
		c.OnSticky(err)
	}
	return err
}

// explain puts a failure to start in an operator's words.
func explain(code C.tf_code, err error) error {
	reason := "the NVIDIA driver could not start"
	switch code {
	case C.TF_STUB_LIBRARY:
		reason = "libcuda.so.1 is the CUDA toolkit's stub, not a driver; take its stubs folder off the library path"
	case C.TF_NO_DEVICE:
		reason = "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES and, in a container, that it was given one"
	case C.TF_DRIVER_MISMATCH:
		reason = "libcuda.so.1 and the NVIDIA kernel module differ in version; after a driver upgrade, reboot"
	case C.TF_COMPAT_UNSUPPORTED:
		reason = "libcuda.so.1 is a forward-compatibility library that this GPU does not support"
	case C.TF_SYSTEM_NOT_READY:
		reason = "the GPU system is not ready; on an NVSwitch machine, check that the fabric manager runs"
	case C.TF_DEVICE_UNAVAILABLE:
		reason = "the GPU is unavailable; its compute mode may be exclusive or prohibited"
	}
	return fmt.Errorf("%s (%w)", reason, err)
}

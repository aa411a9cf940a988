package gpu

import (
	"fmt"
	"sync/atomic"

	"github.com/tensorferry/tensorferry/cuda"
)

// Lost returns a channel that is closed at the first sticky error of any call,
// or when NVML reports a fatal Xid error of this GPU. From then on copies and
// event waits fail at once. A pass that the driver already has ends only when
// the driver gives it back, which a GPU that hangs may never do.
func (d *Device) Lost() <-chan struct{} { return d.loss.done }

// Err returns nil until the GPU is lost, and then the first cause, which
// matches cuda.ErrDeviceLost.
func (d *Device) Err() error { return d.loss.err() }

// A loss latches the first reason why a GPU is lost.
type loss struct {
	cause atomic.Pointer[error] // set before done is closed
	done  chan struct{}
}

func newLoss() *loss { return &loss{done: make(chan struct{})} }

func (l *loss) report(cause error) {
	if l.cause.CompareAndSwap(nil, new(fmt.Errorf("%w: %w", cause, cuda.ErrDeviceLost))) {
		close(l.done)
	}
}

func (l *loss) err() error {
	if cause := l.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

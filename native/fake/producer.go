package fake

import (
	_ "embed"
	"errors"
	"testing"
	"time"

	"github.com/tensorferry/tensorferry/native"
)

//go:embed delayed_fill.ptx
var delayedFill string

// Producer plays a model: it queues kernels on a stream of its own on GPU 0.
// It works on the fake and on a real GPU.
type Producer struct {
	t      testing.TB
	ctx    *native.Context
	stream native.Stream
	kernel native.Kernel
}

// NewProducer returns a Producer whose work is waited for when the test ends.
func NewProducer(t testing.TB) *Producer {
	t.Helper()
	p := &Producer{t: t}
	var err error
	p.ctx, err = native.Open(0)
	p.check(err)
	t.Cleanup(func() { p.check(p.ctx.Close()) })
	p.stream, err = p.ctx.NewStream()
	p.check(err)
	p.kernel, err = p.ctx.LoadKernel(delayedFill, "delayed_fill")
	p.check(err)
	t.Cleanup(func() {
		p.check(errors.Join(p.ctx.Sync(p.stream), p.ctx.UnloadKernel(p.kernel), p.ctx.DestroyStream(p.stream)))
	})
	return p
}

// Stream returns the producer's CUstream, which does not block the legacy one.
func (p *Producer) Stream() uintptr { return uintptr(p.stream) }

// Stall queues a kernel that takes d. It cannot be cancelled, and a real
// driver waits for it in calls that free or unregister memory.
func (p *Producer) Stall(d time.Duration) {
	p.t.Helper()
	p.check(p.ctx.Launch(p.kernel, p.stream, 1, 1, native.KernelArgs{3: uint64(d)}))
}

// Fill queues a kernel that sets size bytes of device memory to value.
func (p *Producer) Fill(ptr uint64, size int, value byte) {
	p.t.Helper()
	p.check(p.ctx.Launch(p.kernel, p.stream, 1, 1024, native.KernelArgs{ptr, uint64(size), uint64(value)}))
}

// Sync waits for the producer's work. The fake counts it as a call of
// cuStreamSynchronize.
func (p *Producer) Sync() {
	p.t.Helper()
	p.check(p.ctx.Sync(p.stream))
}

func (p *Producer) check(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatalf("producer: %v", err)
	}
}

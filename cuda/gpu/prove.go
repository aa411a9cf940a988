package gpu

import (
	"fmt"
	"sync"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

// switchOff stops the use of a path, and keeps the first reason.
func (d *Device) switchOff(p cuda.Path, why error) { d.off[p].CompareAndSwap(nil, &why) }

func (d *Device) isOff(p cuda.Path) bool { return d.off[p].Load() != nil }

// prove reports whether a path works. The first call readies the path and tries
// it out, so the caller must not hold a lane.
func (d *Device) prove(p cuda.Path) bool {
	d.proofs[p].Do(func() {
		if d.isOff(p) {
			return
		}
		err := errClosed
		if !d.closed.Load() {
			err = d.kernels.ready(d.ctx, p)
		}
		if err == nil {
			err = d.verify(p)
		}
		if err != nil {
			d.switchOff(p, classify(err))
		}
	})
	return !d.isOff(p)
}

// kernels holds what the kernel paths need. Each field is set before prove first
// vouches for a path that reads it, and not again.
type kernels struct {
	load    sync.Once
	loadErr error
	mover   native.Mover
	scratch uint64 // scratchSize bytes for each lane
}

// ready is called once for each path.
func (k *kernels) ready(ctx *native.Context, p cuda.Path) (err error) {
	if !isKernel(p) {
		return nil
	}
	k.load.Do(func() { k.mover, k.loadErr = ctx.LoadMover() })
	if k.loadErr != nil {
		return fmt.Errorf("the kernel, which needs CUDA 12.0 (driver 525), did not load: %w", k.loadErr)
	}
	if p == cuda.PathPacked {
		k.scratch, err = ctx.Alloc(laneCount * scratchSize)
	}
	return err
}

func (k *kernels) close(ctx *native.Context) error {
	err := ctx.UnloadMover(k.mover)
	if k.scratch != 0 && err == nil {
		err = ctx.Free(k.scratch)
	}
	return err
}

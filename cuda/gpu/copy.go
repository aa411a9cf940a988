package gpu

import (
	"errors"
	"fmt"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

var errClosed = errors.New("the GPU is closed")

// A lane is what one pass in flight needs.
type lane struct {
	stream native.Stream
	pass   native.Pass
	index  int // which part of the scratch memory is the lane's
}

// ToHost fills each Host from device memory, with one sync. It may overwrite
// copies. Copies are unordered, so their destinations must not overlap.
func (d *Device) ToHost(copies []cuda.Copy) error {
	return failed(d.run(copies, native.ToHost), "copy from the GPU")
}

// ToDevice fills device memory from each Host, with one sync. It may overwrite
// copies. Copies are unordered, so their destinations must not overlap.
func (d *Device) ToDevice(copies []cuda.Copy) error {
	return failed(d.run(copies, native.ToDevice), "copy to the GPU")
}

// A route is the paths that one pass takes.
type route struct {
	dense cuda.Path // of the copies that have no pattern
	batch bool      // whether the copy engine's share goes by the batch call
	// The kernel paths that are open to copies with a pattern.
	direct, packed bool
}

func (d *Device) run(copies []cuda.Copy, dir native.Direction) error {
	copies = cuda.Merge(copies)
	if len(copies) == 0 {
		return nil
	}
	chunks := d.host.snapshot()
	r, bytes, err := d.plan(copies, chunks, dir, true)
	if err != nil {
		return err
	}
	path, report, err := d.submit(copies, chunks, r, dir)
	if bad, ok := errors.AsType[*native.SpanError](err); ok && !bad.OneTensor {
		// The copy engine reaches further than a kernel, to other GPUs for
		// one, so it has the last word.
		d.syncs.Add(report.Syncs)
		r, _, _ = d.plan(copies, chunks, dir, false)
		path, report, err = d.submit(copies, chunks, r, dir)
	}
	d.syncs.Add(report.Syncs)
	d.copies.Add(report.Copies)
	if err != nil {
		return err
	}
	d.passes[path].Add(1)
	d.bytes.Add(uint64(bytes))
	return nil
}

// plan picks the route of a pass, and adds up its bytes.
func (d *Device) plan(copies []cuda.Copy, chunks []chunk, dir native.Direction, kernels bool) (route, int64, error) {
	var r route
	var dense int
	var bytes, denseBytes int64
	for _, c := range copies {
		size := int64(len(c.Host))
		bytes += size
		switch {
		case c.Pattern == nil:
			dense, denseBytes = dense+1, denseBytes+size
		case c.Pattern.Size() != size:
			return r, 0, fmt.Errorf("the strided tensor at %#x has %d bytes, not %d", c.Device, c.Pattern.Size(), size)
		case isImported(d.imports.snapshot(), c.Device, c.Pattern.Extent()): // no kernel may touch it
		case isMapped(chunks, c.Host) && d.prove(cuda.PathKernel):
			r.direct = true
		default:
			r.packed = d.prove(cuda.PathPacked)
		}
	}

	t := d.tuning.Load()
	usable := func(p cuda.Path) bool {
		switch {
		case d.isOff(p):
			return false
		case p == cuda.PathPacked && !t.forced && hostRanges(copies) > dense/4:
			return false // it would take nearly as many copies as without a kernel
		case isKernel(p):
			return kernels && d.suitsKernel(copies, chunks)
		}
		return true
	}
	planner := t.toDevice
	if dir == native.ToHost {
		planner = t.toHost
	}
	if t.forced {
		dense = max(dense, 2) // the planner would take one copy for merged
	}
	r.dense = planner.Pick(dense, denseBytes, usable)
	r.batch = r.dense != cuda.PathLoop && !d.isOff(cuda.PathBatch)
	return r, bytes, nil
}

// suitsKernel reports whether a kernel may make all the copies that have no
// pattern. On another process's memory it would time-slice against that process.
func (d *Device) suitsKernel(copies []cuda.Copy, chunks []chunk) bool {
	imports := d.imports.snapshot()
	for _, c := range copies {
		if c.Pattern == nil && (!isMapped(chunks, c.Host) || isImported(imports, c.Device, int64(len(c.Host)))) {
			return false
		}
	}
	return true
}

// hostRanges counts the copies that are left if only their host sides must touch.
func hostRanges(copies []cuda.Copy) int {
	n := 1
	for i := 1; i < len(copies); i++ {
		if !cuda.Adjacent(copies[i-1].Host, copies[i].Host) {
			n++
		}
	}
	return n
}

// submit runs a pass on a free lane, and returns the path that it counts under.
func (d *Device) submit(
	copies []cuda.Copy, chunks []chunk, r route, dir native.Direction,
) (cuda.Path, native.Report, error) {
	l, err := d.takeLane()
	if err != nil {
		return 0, native.Report{}, err
	}
	defer func() { d.lanes <- l }()

	b := builder{pass: &l.pass, chunks: chunks, imports: d.imports.snapshot(), route: r}
	if r.direct || r.packed || isKernel(r.dense) {
		l.pass.Mover = d.kernels.mover
	}
	if r.packed || r.dense == cuda.PathPacked {
		b.scratch = d.kernels.scratch + uint64(l.index)*scratchSize
	}
	if err := b.build(copies); err != nil {
		l.pass.Reset()
		return 0, native.Report{}, err
	}
	report, err := d.ctx.Run(&l.pass, l.stream, dir, r.batch)
	if report.BatchRefused {
		d.switchOff(cuda.PathBatch, errors.New("the driver answered that cuMemcpyBatchAsync is not supported"))
	}

	path := cuda.PathLoop
	switch {
	case isKernel(b.launched):
		path = b.launched
	case report.Copies == 1:
		path = cuda.PathMerged
	case r.batch && !report.BatchRefused:
		path = cuda.PathBatch
	}
	if err != nil {
		return path, report, classify(err)
	}
	// Bytes that were copied across a fatal Xid are not to be trusted.
	return path, report, d.Err()
}

// takeLane waits for an idle lane. On a GPU that hangs none may come back.
func (d *Device) takeLane() (*lane, error) {
	if err := d.Err(); err != nil {
		return nil, err
	}
	select {
	case l, ok := <-d.lanes:
		if !ok {
			return nil, errClosed
		}
		return l, nil
	case <-d.Lost():
		return nil, d.Err()
	}
}

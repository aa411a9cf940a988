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
}

// ToHost fills each Host from device memory, with one sync. It may overwrite
// copies. Copies are unordered, so their destinations must not overlap.
func (d *Device) ToHost(copies []cuda.Copy) error {
	if err := d.run(copies, native.ToHost); err != nil {
		return fmt.Errorf("copy from the GPU: %w", err)
	}
	return nil
}

// ToDevice fills device memory from each Host, with one sync. It may overwrite
// copies. Copies are unordered, so their destinations must not overlap.
func (d *Device) ToDevice(copies []cuda.Copy) error {
	if err := d.run(copies, native.ToDevice); err != nil {
		return fmt.Errorf("copy to the GPU: %w", err)
	}
	return nil
}

func (d *Device) run(copies []cuda.Copy, dir native.Direction) error {
	copies = cuda.Merge(copies)
	if len(copies) == 0 {
		return nil
	}
	l, ok := <-d.lanes
	if !ok {
		return errClosed
	}
	defer func() { d.lanes <- l }()

	chunks := d.host.snapshot()
	var bytes uint64
	for _, c := range copies {
		bytes += uint64(len(c.Host))
		for host, device := c.Host, uint64(c.Device); len(host) > 0; {
			n, registered := untilEdge(chunks, native.Address(host), len(host))
			l.pass.Add(host[:n], device, registered)
			host, device = host[n:], device+uint64(n)
		}
	}

	report, err := d.ctx.Run(&l.pass, l.stream, dir, d.loopReason.Load() == nil)
	d.syncs.Add(report.Syncs)
	d.copies.Add(report.Copies)
	if report.BatchRefused {
		d.useLoop("the driver answered that cuMemcpyBatchAsync is not supported")
	}
	if err != nil {
		return classify(err)
	}
	d.bytes.Add(bytes)
	return nil
}

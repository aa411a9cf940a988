package gpu

import (
	"fmt"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

const (
	// scratchSize is the device memory that a lane packs into. A larger pass
	// goes through it in rounds, still with one sync.
	scratchSize = 8 << 20

	// maxJob keeps a large tensor from being left to a few threads when it is
	// launched among small ones.
	maxJob = 256 << 10

	// maxRuns bounds the copies that one strided tensor makes without a kernel.
	maxRuns = 1 << 16
)

// A builder turns copies into the work of a native.Pass.
type builder struct {
	pass    *native.Pass
	chunks  []chunk
	imports []imported
	route   route

	launched cuda.Path // the kernel path that was last used, if any

	// The lane's scratch memory holds used bytes for this round. The last of them
	// belong to tail, whose copy has yet to be added.
	scratch, used uint64
	tail          []byte
}

func (b *builder) build(copies []cuda.Copy) error {
	for _, c := range copies {
		path := b.route.dense
		if c.Pattern != nil {
			path = b.stridedPath(c)
			b.pass.Require(uint64(c.Device), c.Pattern.Extent(), true)
		} else if isKernel(path) {
			b.pass.Require(uint64(c.Device), int64(len(c.Host)), false)
		}
		switch {
		case path == cuda.PathKernel:
			b.addDirect(c)
		case path == cuda.PathPacked:
			b.addPacked(c)
		case c.Pattern == nil:
			b.addCopy(c.Host, uint64(c.Device))
		default:
			if err := b.addRuns(c); err != nil {
				return err
			}
		}
	}
	b.endTail()
	return nil
}

func (b *builder) stridedPath(c cuda.Copy) cuda.Path {
	switch r := b.route; {
	case isImported(b.imports, c.Device, c.Pattern.Extent()): // no kernel may touch it
	case r.dense == cuda.PathPacked:
		return cuda.PathPacked
	case r.direct && isMapped(b.chunks, c.Host):
		return cuda.PathKernel
	case r.packed:
		return cuda.PathPacked
	}
	return cuda.PathLoop
}

// addCopy gives the copy engine a copy, cut at the edges of registrations.
func (b *builder) addCopy(host []byte, device uint64) {
	for len(host) > 0 {
		n, registered := untilEdge(b.chunks, native.Address(host), len(host))
		b.pass.Add(host[:n], device, registered)
		host, device = host[n:], device+uint64(n)
	}
}

// addRuns gives the copy engine a strided tensor, run by run.
func (b *builder) addRuns(c cuda.Copy) error {
	run := c.Pattern.Run()
	runs := c.Pattern.Size() / run
	if runs > maxRuns {
		return fmt.Errorf("no kernel can be used on the strided tensor at %#x, "+
			"and its %d pieces are too many to copy singly; make it contiguous", uint64(c.Device), runs)
	}
	for r := range runs {
		b.addCopy(c.Host[r*run:][:run], uint64(c.Device)+uint64(c.Pattern.Offset(r)))
	}
	return nil
}

// addDirect has the kernel reach host memory itself.
func (b *builder) addDirect(c cuda.Copy) {
	b.launched = cuda.PathKernel
	for done := 0; done < len(c.Host); {
		address, n := mappedAt(b.chunks, c.Host[done:])
		b.addJobs(c, done, n, address)
		done += n
	}
}

// addPacked has the kernel use scratch memory. What touches on the host touches
// there too, and so shares a copy.
func (b *builder) addPacked(c cuda.Copy) {
	b.launched = cuda.PathPacked
	for done := 0; done < len(c.Host); {
		if !cuda.Adjacent(b.tail, c.Host[done:]) {
			b.endTail()
			b.used = (b.used + 255) &^ 255
		}
		if b.used == scratchSize {
			b.endTail()
			b.pass.EndRound()
			b.used = 0
		}
		n := min(len(c.Host)-done, int(scratchSize-b.used))
		b.addJobs(c, done, n, b.scratch+b.used)
		if b.tail == nil {
			b.tail = c.Host[done:done]
		}
		b.tail = b.tail[:len(b.tail)+n]
		b.used += uint64(n)
		done += n
	}
}

func (b *builder) endTail() {
	b.addCopy(b.tail, b.scratch+b.used-uint64(len(b.tail)))
	b.tail = nil
}

// addJobs pairs the size bytes of c that follow its first skip with those at packed.
func (b *builder) addJobs(c cuda.Copy, skip, size int, packed uint64) {
	// A job's dimensions cover a block of the tensor. It has several blocks only
	// if it has more dimensions.
	job := native.Job{Spread: uint64(c.Device), Run: uint64(len(c.Host))}
	block := job.Run
	if p := c.Pattern; p != nil {
		job.Run, block = uint64(p.Run()), uint64(p.Run())
		for k, axis := range p.Axes()[:min(len(p.Axes()), native.JobDimensions)] {
			job.Count[k], job.Stride[k] = uint64(axis.Count), axis.Stride
			block *= job.Count[k]
		}
	}
	for at, end := uint64(skip), uint64(skip+size); at < end; at += job.Bytes {
		job.Packed, job.Skip = packed+at-uint64(skip), at%block
		job.Bytes = min(end-at, block-job.Skip, maxJob)
		if c.Pattern != nil {
			job.Spread = uint64(c.Device) + uint64(c.Pattern.Offset(int64((at-job.Skip)/job.Run)))
		}
		b.pass.AddJob(job)
	}
}

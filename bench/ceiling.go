package bench

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/cuda/cpu"
	"github.com/tensorferry/tensorferry/cuda/gpu"
	"github.com/tensorferry/tensorferry/shm"
)

const asyncLoop = "async loop, one sync"

// ceiling copies a workload's bytes into shared memory, and does nothing else.
type ceiling struct {
	gpu     *gpu.Device // nil in CPU mode; it makes a driver call for each copy
	sources *sources
	target  []byte
}

// method is one way to copy a rotation.
type method struct {
	name     string
	ceiling  bool // the fastest of these is the ceiling
	baseline bool // it is reported in its own right
	rotate   trial
}

func newCeiling(r *rig) (*ceiling, error) {
	info := r.device.Info()
	segment, err := shm.CreateOn("tensorferry:ceiling", int64(len(r.sources.host)), info.NUMANode)
	if err != nil {
		return nil, err
	}
	r.onClose(segment.Close)
	c := &ceiling{sources: r.sources, target: segment.Bytes()}
	if !r.onGPU() {
		return c, nil
	}
	c.gpu, err = gpu.Open(info.Ordinal)
	if err != nil {
		return nil, err
	}
	r.onClose(c.gpu.Close)
	if err := c.gpu.Tune("loop"); err != nil {
		return nil, err
	}
	return c, c.gpu.Register(c.target)
}

func (c *ceiling) methods(w *workload) []method {
	if c.gpu != nil {
		return c.gpuMethods(w)
	}
	var methods []method
	for threads := 1; ; threads = min(2*threads, runtime.GOMAXPROCS(0)) {
		shares, label := c.split(w, threads), fmt.Sprintf(", %d threads", threads)
		if threads == 1 {
			label = ", 1 thread"
		}
		methods = append(methods,
			method{"plain copy" + label, true, threads == 1, onThreads(w, shares, plainCopy)},
			method{"non-temporal stores" + label, true, false, onThreads(w, shares, cpu.Stream)})
		if threads == runtime.GOMAXPROCS(0) || threads == 32 {
			return methods
		}
	}
}

func (c *ceiling) gpuMethods(w *workload) []method {
	whole, each := make([][]cuda.Copy, w.passes()), make([][]cuda.Copy, w.passes())
	for pass := range w.passes() {
		at := pass * w.padded
		whole[pass] = []cuda.Copy{{Host: c.target[at:][:w.bytes], Device: c.sources.device + cuda.Ptr(at)}}
		for i, from := range w.offsets(pass) {
			// With no capacity to spare, neighbours are not merged.
			host := slices.Clip(c.target[at:][:w.sizes[i]])
			each[pass] = append(each[pass], cuda.Copy{Host: host, Device: c.sources.device + cuda.Ptr(from)})
			at += aligned(w.sizes[i])
		}
	}
	inGroups := func(passes [][]cuda.Copy, group int) trial {
		scratch := make([]cuda.Copy, group)
		return func(context.Context) (int, error) {
			for _, pass := range passes {
				for copies := range slices.Chunk(pass, group) {
					if err := c.gpu.ToHost(scratch[:copy(scratch, copies)]); err != nil {
						return 0, err
					}
				}
			}
			return len(passes), nil
		}
	}
	return []method{
		{"one pinned copy", true, false, inGroups(whole, 1)},
		{"a sync after each tensor", false, true, inGroups(each, 1)},
		{asyncLoop, false, true, inGroups(each, len(w.sizes))},
	}
}

// split gives each thread an equal part of a rotation's moves, rows merged.
func (c *ceiling) split(w *workload, threads int) [][]cpu.Move {
	shares := make([][]cpu.Move, threads)
	part, done := aligned(w.passes()*w.bytes/threads+1), 0
	for pass := range w.passes() {
		offsets, sizes := w.offsets(pass), w.sizes
		if w.layout == rows {
			offsets, sizes = offsets[:1], []int{w.bytes}
		}
		dst := c.target[pass*w.padded:]
		for i, from := range offsets {
			src := c.sources.host[from:][:sizes[i]]
			for at := 0; at < len(src); {
				n, thread := min(len(src)-at, part-done%part), done/part
				shares[thread] = append(shares[thread], cpu.Move{Dst: dst[at:][:n], Src: src[at:][:n]})
				at, done = at+n, done+n
			}
			dst = dst[aligned(len(src)):]
		}
	}
	return shares
}

// onThreads lets its threads run freely: they meet once a rotation, not once a pass.
func onThreads(w *workload, shares [][]cpu.Move, move func([]cpu.Move)) trial {
	return func(context.Context) (int, error) {
		var threads sync.WaitGroup
		for _, share := range shares[1:] {
			threads.Go(func() { move(share) })
		}
		move(shares[0])
		threads.Wait()
		return w.passes(), nil
	}
}

func plainCopy(moves []cpu.Move) {
	for _, m := range moves {
		copy(m.Dst, m.Src)
	}
}

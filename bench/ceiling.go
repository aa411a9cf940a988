package bench

import (
	"context"
	"fmt"
	"runtime"
	"sync"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/cuda/cpu"
	"github.com/tensorferry/tensorferry/shm"
)

// ceiling copies a workload's bytes into shared memory, and does nothing else.
type ceiling struct {
	device cuda.Device
	pool   *pool
	target []byte
}

// method is one way to copy a rotation.
type method struct {
	name   string
	rotate func(context.Context) (passes int, err error)
}

func newCeiling(r *rig, p *pool) (*ceiling, error) {
	segment, err := shm.Create("tensorferry:ceiling", rotation)
	if err != nil {
		return nil, err
	}
	r.onClose(segment.Close)
	r.onClose(func() error { return r.device.Unregister(segment.Bytes()) })
	return &ceiling{r.device, p, segment.Bytes()}, r.device.Register(segment.Bytes())
}

func (c *ceiling) methods(w workload) []method {
	if c.device.Info().Kind == cuda.KindCUDA {
		return []method{c.pinnedCopy(w)}
	}
	var methods []method
	for threads := 1; ; threads = min(2*threads, runtime.GOMAXPROCS(0)) {
		shares := c.split(w, threads)
		methods = append(methods,
			hostMethod(w, fmt.Sprintf("plain copy, %d threads", threads), shares, plainCopy),
			hostMethod(w, fmt.Sprintf("non-temporal stores, %d threads", threads), shares, cpu.Stream))
		if threads == runtime.GOMAXPROCS(0) || threads == 32 {
			return methods
		}
	}
}

// pinnedCopy moves each pass as one contiguous copy, with one sync.
func (c *ceiling) pinnedCopy(w workload) method {
	return method{"one pinned copy", func(context.Context) (int, error) {
		for pass := range w.passes() {
			at := pass * w.bytes()
			if err := c.device.ToHost([]cuda.Copy{{Host: c.target[at:][:w.bytes()], Device: c.pool.device + cuda.Ptr(at)}}); err != nil {
				return 0, err
			}
		}
		return w.passes(), nil
	}}
}

// split gives each thread an equal part of a rotation's moves, neighbours merged.
func (c *ceiling) split(w workload, threads int) [][]cpu.Move {
	shares := make([][]cpu.Move, threads)
	total := w.passes() * w.bytes()
	part := (total/threads + 63) &^ 63
	pieces, size := w.tensors, w.size
	if w.rows {
		pieces, size = 1, w.bytes()
	}
	at := 0
	for pass := range w.passes() {
		for i := range pieces {
			for src := c.pool.host[w.offset(pass, i):][:size]; len(src) > 0; {
				n, thread := min(len(src), part-at%part), min(at/part, threads-1)
				shares[thread] = append(shares[thread], cpu.Move{Dst: c.target[at:][:n], Src: src[:n]})
				src, at = src[n:], at+n
			}
		}
	}
	return shares
}

// hostMethod runs its threads freely: they meet once a rotation, not once a pass.
func hostMethod(w workload, name string, shares [][]cpu.Move, move func([]cpu.Move)) method {
	return method{name, func(context.Context) (int, error) {
		var threads sync.WaitGroup
		for _, share := range shares[1:] {
			threads.Go(func() { move(share) })
		}
		move(shares[0])
		threads.Wait()
		return w.passes(), nil
	}}
}

func plainCopy(moves []cpu.Move) {
	for _, m := range moves {
		copy(m.Dst, m.Src)
	}
}

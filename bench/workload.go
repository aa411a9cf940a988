package bench

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

const (
	// rotation is how much memory sources and destinations go through before
	// they repeat, so that no cache holds them.
	rotation = 256 << 20
	// maxPasses bounds a rotation of passes too small to fill it.
	maxPasses = 1024
)

// workload is a pass of equal tensors.
type workload struct {
	name    string
	tensors int
	size    int  // of each, in bytes
	rows    bool // they are neighbours, not scattered
	span    int  // the bytes that it rotates through
}

var standardWorkloads = []workload{
	{name: "decode", tensors: 256, size: 8 << 10},
	{name: "rows", tensors: 256, size: 8 << 10, rows: true},
	{name: "kv", tensors: 32, size: 1 << 20},
	{name: "large", tensors: 1, size: 64 << 20},
	{name: "token", tensors: 1, size: 8},
}

// chooseWorkloads returns the named workloads, or with no names, all.
func chooseWorkloads(names []string, span int) (chosen []workload, err error) {
	var known []string
	for _, w := range standardWorkloads {
		known = append(known, w.name)
	}
	if len(names) == 0 {
		names = known
	}
	for _, name := range names {
		i := slices.Index(known, name)
		if i < 0 {
			return nil, wire.Errorf(wire.Invalid, "there is no workload %q; there are %s", name, strings.Join(known, ", "))
		}
		w := standardWorkloads[i]
		w.span = span
		chosen = append(chosen, w)
	}
	return chosen, nil
}

func (w workload) bytes() int { return w.tensors * w.size }

// passes returns how many passes make a rotation.
func (w workload) passes() int { return min((w.span+w.bytes()-1)/w.bytes(), maxPasses) }

// kept returns how many passes a path holds on to, so that the arena cannot
// give the next one the same memory. For tiny passes that would measure nothing.
func (w workload) kept() int {
	if w.passes()*w.bytes() < w.span {
		return 0
	}
	return w.passes()
}

// arenaFor returns a size of segment that holds the passes that are kept, the
// one in flight and the space lent ahead, so that the arena need not grow.
func arenaFor(workloads []workload) (size int64) {
	for _, w := range workloads {
		size = max(size, int64((w.kept()+1)*w.bytes()+16<<20))
	}
	return size
}

// offset returns where in the pool tensor i of a pass lies.
func (w workload) offset(pass, i int) int {
	const prime = 7919
	if w.rows {
		return pass*w.bytes() + i*w.size
	}
	slots := w.passes() * w.tensors
	return (pass*w.tensors + i) * prime % slots * (w.span / slots)
}

// rotation returns the tensors of each pass, in device memory or the host's.
func (w workload) rotation(p *pool, onDevice bool) [][]tensor.Tensor {
	names, shape := make([]string, w.tensors), []int64{int64(w.size / 2)}
	for i := range names {
		names[i] = fmt.Sprintf("request.%d", i)
	}
	passes := make([][]tensor.Tensor, w.passes())
	for pass := range passes {
		for i, name := range names {
			t, at := tensor.Tensor{Name: name, DType: tensor.BF16, Shape: shape}, w.offset(pass, i)
			if onDevice {
				t.DevicePtr = uint64(p.device) + uint64(at)
			} else {
				t.Data = p.host[at:][:w.size]
			}
			passes[pass] = append(passes[pass], t)
		}
	}
	return passes
}

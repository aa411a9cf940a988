package bench

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

const (
	// rotation is how much memory sources and destinations go through before
	// they repeat, so that no cache holds them.
	rotation = 256 << 20
	// tinyPasses is the rotation of passes that would need more than maxPasses.
	maxPasses  = 4096
	tinyPasses = 256
)

// arrangement is how the tensors of a pass lie in the producer's memory.
type arrangement uint8

const (
	scattered arrangement = iota // each anywhere; they are of one size
	rows                         // each directly after the last
	inOrder                      // each aligned after the last
)

// workload is a pass, and enough copies of it to rotate through span bytes.
type workload struct {
	name    string
	tensors []tensor.Tensor // with Data only if they come from a file
	sizes   []int
	layout  arrangement
	bytes   int // of a pass
	padded  int // with each tensor aligned
	span    int
}

var (
	standardNames = []string{"decode", "rows", "kv", "large", "token"}
	standardSpecs = map[string]string{
		"decode": "256x8KiB", "rows": "rows:256x8KiB", "kv": "32x1MiB", "large": "1x64MiB", "token": "1x8",
	}
)

// sweepNames returns workloads whose tensors grow from 256 bytes to 64 MiB:
// 256 a pass, or as many as make 64 MiB.
func sweepNames() (names []string) {
	for size := 256; size <= 64<<20; size *= 4 {
		names = append(names, fmt.Sprintf("%dx%s", min(256, 64<<20/size), units.FlagSize(int64(size))))
	}
	return names
}

var customPattern = regexp.MustCompile(`^(rows:)?(\d+)x(?:(\w+)\[([\d, ]*)\]|([\d.]+\w*))$`)

// parseWorkload reads a standard name, COUNTxSIZE, COUNTxDTYPE[SHAPE], either
// of those after "rows:", or the path of a file. It gives onClose what closes that file.
func parseWorkload(name string, span int, onClose func(func() error)) (*workload, error) {
	w := &workload{name: name, span: span}
	var err error
	if match := customPattern.FindStringSubmatch(cmp.Or(standardSpecs[name], name)); match != nil {
		err = w.repeat(match[1] != "", match[2], match[3], match[4], match[5])
	} else if _, missing := os.Stat(name); missing != nil {
		err = fmt.Errorf("it is neither a file, nor like 128x16KiB or 32xBF16[4096,64], nor one of %s",
			strings.Join(standardNames, ", "))
	} else if file, err := tensor.Open(name); err != nil {
		return nil, err
	} else {
		onClose(file.Close)
		w.tensors, w.layout = file.Tensors, inOrder
	}
	for _, t := range w.tensors {
		size, _ := tensor.ByteSize(t.DType, t.Shape)
		w.sizes = append(w.sizes, int(size))
		w.bytes += int(size)
		w.padded += aligned(int(size))
	}
	if err == nil && w.bytes == 0 {
		err = errors.New("it has no bytes")
	}
	if err != nil {
		return nil, wire.Errorf(wire.Invalid, "workload %q: %v", name, err)
	}
	return w, nil
}

func (w *workload) repeat(asRows bool, count, dtype, shape, size string) (err error) {
	n, err := strconv.Atoi(count)
	if err != nil || n > wire.MaxTensors {
		return fmt.Errorf("a pass has at most %d tensors", wire.MaxTensors)
	}
	t := tensor.Tensor{DType: tensor.U8, Shape: []int64{0}}
	if size != "" {
		t.Shape[0], err = units.ParseSize(size)
	} else {
		t.DType, err = tensor.ParseDType(strings.ToUpper(dtype))
		t.Shape = nil
		for _, dim := range strings.FieldsFunc(shape, func(r rune) bool { return r == ',' || r == ' ' }) {
			value, _ := strconv.ParseInt(dim, 10, 64) // out of range, it saturates and is refused below
			t.Shape = append(t.Shape, value)
		}
	}
	if err != nil {
		return err
	}
	if bytes, err := tensor.ByteSize(t.DType, t.Shape); err != nil {
		return err
	} else if bytes > 1<<40/int64(max(n, 1)) {
		return fmt.Errorf("it is larger than %s", units.Size(1<<40))
	}
	for i := range n {
		t.Name = fmt.Sprintf("request.%d", i)
		w.tensors = append(w.tensors, t)
	}
	if asRows {
		w.layout = rows
	}
	return nil
}

func aligned(size int) int { return (size + arena.Align - 1) &^ (arena.Align - 1) }

// kept returns how many passes a path holds on to, so that the arena cannot
// give the next one the same memory. For tiny passes that would measure nothing.
func (w *workload) kept() int {
	if n := (w.span + w.bytes - 1) / w.bytes; n <= maxPasses {
		return n
	}
	return 0
}

// passes returns how many passes make a rotation.
func (w *workload) passes() int { return cmp.Or(w.kept(), tinyPasses) }

// extent returns how much memory the sources of a rotation lie in.
func (w *workload) extent() int { return max(w.span, w.passes()*w.padded) }

// offsets returns where in the sources the tensors of a pass lie.
func (w *workload) offsets(pass int) []int {
	const prime = 1_000_003
	offsets, slots := make([]int, len(w.sizes)), w.passes()*len(w.sizes)
	at := pass * w.padded
	for i, size := range w.sizes {
		offsets[i] = at
		switch w.layout {
		case scattered:
			offsets[i] = (pass*len(w.sizes) + i) * prime % slots * (w.extent() / slots &^ (arena.Align - 1))
		case rows:
			at += size
		case inOrder:
			at += aligned(size)
		}
	}
	return offsets
}

// rotation returns the tensors of each pass, in device memory or the host's.
func (w *workload) rotation(p *sources, onDevice bool) [][]tensor.Tensor {
	passes := make([][]tensor.Tensor, w.passes())
	for pass := range passes {
		passes[pass] = slices.Clone(w.tensors)
		for i, at := range w.offsets(pass) {
			t := &passes[pass][i]
			t.Strides, t.Data = nil, nil
			if onDevice {
				t.DevicePtr = uint64(p.device) + uint64(at)
			} else {
				t.Data = p.host[at:][:w.sizes[i]]
			}
		}
	}
	return passes
}

// needsOf returns the memory that some workloads take. The arena holds the
// passes that are kept, those in flight and the space lent ahead.
func needsOf(workloads []*workload) (sourceBytes int, arenaBytes int64) {
	for _, w := range workloads {
		sourceBytes = max(sourceBytes, w.extent())
		used := (w.kept()+2)*w.padded + 16<<20
		arenaBytes = max(arenaBytes, int64(used))
	}
	return sourceBytes, arenaBytes
}

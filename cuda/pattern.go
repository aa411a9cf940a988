package cuda

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
)

// Pattern says where the bytes of a strided tensor lie, from its first on: in
// runs of one length, along some axes. It never changes.
type Pattern struct {
	run, size, extent int64
	axes              []Axis
}

// Axis is a dimension of Count items, Stride bytes apart.
type Axis struct {
	Count, Stride int64
}

// NewPattern returns the pattern of a tensor whose strides count elements of
// elementSize bytes and are not negative. It is nil if the tensor is row-major
// without gaps, as it is when empty or without strides.
func NewPattern(elementSize int, shape, strides []int64) (*Pattern, error) {
	if len(strides) == 0 || slices.Contains(shape, 0) {
		return nil, nil
	}
	invalid := func(why string) (*Pattern, error) {
		return nil, fmt.Errorf("shape %v with strides %v of %d bytes: %s",
			slices.Clone(shape), slices.Clone(strides), elementSize, why)
	}
	if len(strides) != len(shape) {
		return invalid("their lengths differ")
	}
	if elementSize <= 0 || slices.Min(shape) < 0 || slices.Min(strides) < 0 {
		return invalid("a number is out of range")
	}

	var overflow uint64
	mulAdd := func(a, b, c int64) int64 {
		high, low := bits.Mul64(uint64(a), uint64(b))
		sum, carry := bits.Add64(low, uint64(c), 0)
		overflow |= high | carry | sum&^math.MaxInt64
		return int64(sum)
	}
	element := int64(elementSize)
	run, size, extent := element, element, element
	var axes []Axis
	for i, count := range slices.Backward(shape) {
		if count == 1 {
			continue
		}
		stride := mulAdd(strides[i], element, 0)
		size, extent = mulAdd(size, count, 0), mulAdd(count-1, stride, extent)
		switch last := len(axes) - 1; {
		case last < 0 && stride == run:
			run *= count
		case last >= 0 && stride == axes[last].Count*axes[last].Stride:
			axes[last].Count *= count
		default:
			axes = append(axes, Axis{count, stride})
		}
	}
	if overflow != 0 {
		return invalid("the size overflows 64 bits")
	}
	if len(axes) == 0 {
		return nil, nil
	}
	return &Pattern{run, size, extent, axes}, nil
}

// Size returns how many bytes the tensor takes in row-major order.
func (p *Pattern) Size() int64 { return p.size }

// Extent returns the distance from the tensor's first byte to just past its last.
func (p *Pattern) Extent() int64 { return p.extent }

// Run returns how many bytes lie together.
func (p *Pattern) Run() int64 { return p.run }

// Axes returns the dimensions, the fastest first. Do not change them.
func (p *Pattern) Axes() []Axis { return p.axes }

// Offset returns where run number r starts, counting in row-major order.
func (p *Pattern) Offset(r int64) (offset int64) {
	for _, a := range p.axes {
		offset += r % a.Count * a.Stride
		r /= a.Count
	}
	return offset
}

package tensor

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
	"strings"
)

// MaxRank is the largest number of dimensions a tensor may have.
const MaxRank = 64

// Tensor is a named view of bytes that someone else owns.
type Tensor struct {
	Name  string
	DType DType
	Shape []int64

	// Strides gives the distance in elements between neighbours along each
	// dimension. Nil means row-major without gaps. Every tensor is row-major
	// when it is received.
	Strides []int64

	// Data holds the elements of a tensor in host memory.
	Data []byte

	// DevicePtr is the address of a tensor in device memory, in place of Data.
	// Only a worker embedded in the process that owns the memory can send it.
	DevicePtr uint64
}

// Size validates the tensor and returns its row-major size in bytes. A host
// tensor without strides must have exactly that much Data. Strides must be
// non-negative, need a type at least a byte wide, and must stay inside Data; for
// a device tensor, the device checks that they stay inside its allocation.
func (t *Tensor) Size() (int64, error) {
	size, err := ByteSize(t.DType, t.Shape)
	switch {
	case err != nil:
	case len(t.Strides) != 0:
		err = t.checkStrides(size)
	case t.DevicePtr == 0 && int64(len(t.Data)) != size:
		err = fmt.Errorf("%s%v takes %d bytes, but its data has %d", t.DType, slices.Clone(t.Shape), size, len(t.Data))
	}
	if err != nil {
		return 0, named(t.Name, err)
	}
	return size, nil
}

func (t *Tensor) checkStrides(size int64) error {
	switch {
	case t.DType.Bits()%8 != 0:
		return fmt.Errorf("%s is narrower than a byte and cannot have strides", t.DType)
	case len(t.Strides) != len(t.Shape):
		return fmt.Errorf("%d strides for %d dimensions", len(t.Strides), len(t.Shape))
	case slices.Min(t.Strides) < 0:
		return fmt.Errorf("strides %v include a negative one", slices.Clone(t.Strides))
	case size == 0:
		return nil
	}
	var last, overflow uint64
	for i, stride := range t.Strides {
		high, reach := bits.Mul64(uint64(t.Shape[i]-1), uint64(stride))
		sum, carry := bits.Add64(last, reach, 0)
		last, overflow = sum, overflow|high|carry
	}
	element := uint64(t.DType.Bits() / 8)
	if t.DevicePtr != 0 {
		if overflow != 0 || last >= min(math.MaxInt64, -t.DevicePtr)/element {
			return fmt.Errorf("%s%v with strides %v reaches past the last address",
				t.DType, slices.Clone(t.Shape), slices.Clone(t.Strides))
		}
		return nil
	}
	if overflow != 0 || last >= uint64(len(t.Data))/element {
		return fmt.Errorf("%s%v with strides %v reaches past its %d bytes of data",
			t.DType, slices.Clone(t.Shape), slices.Clone(t.Strides), len(t.Data))
	}
	return nil
}

// named prefixes err with a tensor's name, cut short if a file made it absurd.
// Errors quote copies, so that a caller's Tensor can stay on its stack.
func named(name string, err error) error {
	return fmt.Errorf("tensor %.200q: %w", strings.Clone(name), err)
}

// ByteSize returns how many bytes a row-major tensor of this type and shape
// takes.
func ByteSize(dtype DType, shape []int64) (int64, error) {
	total := uint64(dtype.Bits())
	if total == 0 {
		return 0, fmt.Errorf("unknown dtype %d", uint8(dtype))
	}
	if len(shape) > MaxRank {
		return 0, fmt.Errorf("rank %d is above the limit of %d", len(shape), MaxRank)
	}
	var overflow uint64
	for _, dim := range shape {
		if dim < 0 {
			return 0, fmt.Errorf("shape %v has a negative dimension", slices.Clone(shape))
		}
		var high uint64
		high, total = bits.Mul64(total, uint64(dim))
		overflow |= high
	}
	if (overflow != 0 || total > math.MaxInt64) && !slices.Contains(shape, 0) {
		return 0, fmt.Errorf("the size of %s%v overflows 64 bits", dtype, slices.Clone(shape))
	}
	if total%8 != 0 {
		return 0, fmt.Errorf("%s%v is %d bits, which is not a whole number of bytes", dtype, slices.Clone(shape), total)
	}
	return int64(total / 8), nil
}

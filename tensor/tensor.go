// Package tensor describes tensors, and reads and writes them as safetensors
// and npy files.
//
// Elements are little-endian. A shape of length 0 is one element; a shape with
// a zero in it is no element and no bytes. Types narrower than a byte are
// packed, and a tensor of them must fill whole bytes.
package tensor

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
)

// MaxRank is the largest number of dimensions a tensor may have.
const MaxRank = 64

// Tensor is a named view of bytes that someone else owns.
type Tensor struct {
	Name  string
	DType DType
	Shape []int64

	// Strides gives the distance in elements between neighbours along each
	// dimension. Nil means row-major without gaps. Only host tensors may have
	// strides, and every tensor is row-major when it is received.
	Strides []int64

	// Data holds the elements of a tensor in host memory.
	Data []byte

	// DevicePtr is the address of a tensor in device memory, in place of Data.
	// Only a worker embedded in the process that owns the memory can send it.
	DevicePtr uint64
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

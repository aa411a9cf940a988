package tensor

import (
	"errors"
	"io"
	"slices"
)

const (
	// A transpose is copied in tiles of this many items, so that each cache line
	// of the source is fetched once. They are narrow because at a power-of-two
	// stride the columns of a tile compete for one cache set.
	tileRows, tileCols = 256, 16

	// pieceSize is the most that is packed or written at a time.
	pieceSize = 4 << 20
)

// axis is a dimension of n items, src bytes apart in the source and dst bytes
// apart in the destination.
type axis struct{ n, src, dst int }

// Pack writes the elements of a host tensor to dst in row-major order. The
// tensor must have passed [Tensor.Size], and dst must be at least that long.
func (t *Tensor) Pack(dst []byte) {
	if len(t.Strides) == 0 {
		copy(dst[:len(t.Data):len(dst)], t.Data)
		return
	}
	if slices.Contains(t.Shape, 0) {
		return
	}
	var buf [MaxRank]axis
	axes, width := t.axes(buf[:0])
	if len(axes) == 0 {
		copy(dst[:width:len(dst)], t.Data)
		return
	}
	if len(axes) == 1 {
		gather(dst[:axes[0].n*width:len(dst)], t.Data, axes[0].src, width)
		return
	}
	// Tiles span the axis that is densest in the destination, which is the
	// first, and the one among the others that is densest in the source.
	densest := 1
	for i := 2; i < len(axes); i++ {
		if axes[i].src < axes[densest].src {
			densest = i
		}
	}
	axes[1], axes[densest] = axes[densest], axes[1]
	packAxes(dst[:len(dst):len(dst)], t.Data, axes, width)
}

// axes appends the tensor's dimensions, innermost first, having dropped those
// of length 1 and merged those that continue one another. The innermost run of
// contiguous bytes becomes one item, whose width is returned.
func (t *Tensor) axes(axes []axis) (_ []axis, width int) {
	element := t.DType.Bits() / 8
	width = element
	packed := element
	for i := len(t.Shape) - 1; i >= 0; i-- {
		n, src := int(t.Shape[i]), int(t.Strides[i])*element
		switch last := len(axes) - 1; {
		case n == 1:
		case last < 0 && src == width:
			width *= n
		case last >= 0 && src == axes[last].n*axes[last].src:
			axes[last].n *= n
		default:
			axes = append(axes, axis{n: n, src: src, dst: packed})
		}
		packed *= n
	}
	return axes, width
}

func packAxes(dst, src []byte, axes []axis, width int) {
	if last := len(axes) - 1; last > 1 {
		outer := axes[last]
		for i := range outer.n {
			packAxes(dst[i*outer.dst:], src[i*outer.src:], axes[:last], width)
		}
		return
	}
	cols, rows := axes[0], axes[1]
	span := tileCols
	if cols.src <= rows.src {
		span = cols.n // not a transpose: whole rows already read in order
	}
	for top := 0; top < rows.n; top += tileRows {
		for left := 0; left < cols.n; left += span {
			length := min(span, cols.n-left) * width
			for row := top; row < min(top+tileRows, rows.n); row++ {
				at := row*rows.dst + left*width
				gather(dst[at:at+length], src[row*rows.src+left*cols.src:], cols.src, width)
			}
		}
	}
}

// gather fills dst with items of the given width that lie step bytes apart in
// src. The fixed widths compile to single moves.
func gather(dst, src []byte, step, width int) {
	switch width {
	case 1:
		for d := range dst {
			dst[d] = src[d*step]
		}
	case 2:
		for d, s := 0, 0; d < len(dst); d, s = d+2, s+step {
			*(*[2]byte)(dst[d : d+2]) = [2]byte(src[s : s+2])
		}
	case 4:
		for d, s := 0, 0; d < len(dst); d, s = d+4, s+step {
			*(*[4]byte)(dst[d : d+4]) = [4]byte(src[s : s+4])
		}
	case 8:
		for d, s := 0, 0; d < len(dst); d, s = d+8, s+step {
			*(*[8]byte)(dst[d : d+8]) = [8]byte(src[s : s+8])
		}
	default:
		for d, s := 0, 0; d < len(dst); d, s = d+width, s+step {
			copy(dst[d:d+width], src[s:s+width])
		}
	}
}

// hostSize is Size for a tensor whose bytes are about to be read.
func (t *Tensor) hostSize() (int64, error) {
	if t.DevicePtr != 0 {
		return 0, named(t.Name, errors.New("it is in device memory; copy it to the host first"))
	}
	return t.Size()
}

// streamer writes tensors in row-major order, packing strided ones through a
// buffer of at most pieceSize.
type streamer struct {
	w   io.Writer
	buf []byte
}

// write writes a validated host tensor of the given size.
func (s *streamer) write(t *Tensor, size int64) error {
	if len(t.Strides) == 0 {
		for piece := range slices.Chunk(t.Data, pieceSize) {
			if _, err := s.w.Write(piece); err != nil {
				return err
			}
		}
		return nil
	}
	if size <= pieceSize {
		s.buf = slices.Grow(s.buf[:0], int(size))[:size]
		t.Pack(s.buf)
		_, err := s.w.Write(s.buf)
		return err
	}
	// Split the outermost dimension that can be split.
	dim := slices.IndexFunc(t.Shape, func(n int64) bool { return n > 1 })
	rowSize, rowStep := size/t.Shape[dim], t.Strides[dim]*int64(t.DType.Bits()/8)
	part := Tensor{DType: t.DType, Shape: slices.Clone(t.Shape), Strides: t.Strides}
	for row := int64(0); row < t.Shape[dim]; row += part.Shape[dim] {
		part.Shape[dim] = min(max(pieceSize/rowSize, 1), t.Shape[dim]-row)
		part.Data = t.Data[row*rowStep:]
		if err := s.write(&part, part.Shape[dim]*rowSize); err != nil {
			return err
		}
	}
	return nil
}

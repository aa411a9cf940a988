package tensor

import (
	"fmt"
	"slices"

	"github.com/edsrzf/mmap-go"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/shm"
)

// packedArray is a tensor that cannot be a view of its file, because it is
// compressed or big-endian.
type packedArray struct {
	npyArray
	position int                    // among the file's tensors
	read     func(dst []byte) error // gives its bytes, in the file's byte order
}

func (f *File) addPacked(array npyArray, name string, read func(dst []byte) error) {
	f.packed = append(f.packed, packedArray{array, len(f.Tensors), read})
	f.Tensors = append(f.Tensors, array.tensor(name, nil))
}

// unpack gives the packed tensors their Data, if admit accepts their size.
func (f *File) unpack(admit func(size int64) error) error {
	var size int64
	for _, array := range f.packed {
		size += array.size
	}
	if size > 0 {
		if err := f.allocate(size, admit); err != nil {
			return fmt.Errorf("it unpacks to %s: %w", units.Size(size), err)
		}
	}
	rest := f.unpacked
	for _, array := range f.packed {
		t := &f.Tensors[array.position]
		t.Data, rest = rest[:array.size], rest[array.size:]
		if err := array.read(t.Data); err != nil {
			return named(t.Name, err)
		}
		if array.bigEndian {
			swapBytes(t.Data, t.DType)
		}
	}
	f.packed = nil
	return nil
}

// allocate maps memory, since running out of heap would end the process.
func (f *File) allocate(size int64, admit func(size int64) error) error {
	err := admit(size)
	if err != nil {
		return err
	}
	if shm.CheckHeadroom(size) != nil {
		return errNoMemory
	}
	f.unpacked, err = mmap.MapRegion(nil, int(size), mmap.COPY, mmap.ANON, 0)
	return err
}

// swapBytes changes the byte order of each number. A complex element is two.
func swapBytes(data []byte, dtype DType) {
	width := dtype.Bits() / 8
	if dtype == C64 || dtype == C128 {
		width /= 2
	}
	for number := range slices.Chunk(data, width) {
		slices.Reverse(number)
	}
}

package soak

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"strconv"
	"sync"

	"github.com/tensorferry/tensorferry/tensor"
)

// A sealed tensor is noise that ends in a checksum. That also covers the id of
// its pass and its place there, so another pass's intact tensor does not pass for it.

const minTensor = 16

var noise = sync.OnceValue(func() []byte {
	data := make([]byte, 64<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// blank describes tensors of the given sizes, which are at least minTensor.
func blank(sizes []int) []tensor.Tensor {
	tensors := make([]tensor.Tensor, len(sizes))
	for i, size := range sizes {
		tensors[i] = tensor.Tensor{Name: strconv.Itoa(i), DType: tensor.U8, Shape: []int64{int64(size)}}
	}
	return tensors
}

// sealed returns the tensors of a new pass.
func sealed(id string, sizes ...int) []tensor.Tensor {
	tensors := blank(sizes)
	for i, size := range sizes {
		tensors[i].Data = make([]byte, size)
	}
	seal(id, tensors)
	return tensors
}

// seal fills tensors.
func seal(id string, tensors []tensor.Tensor) {
	for i, t := range tensors {
		from := int(crc32.ChecksumIEEE(fmt.Append(nil, id, i)) >> 17)
		for at := 0; at < len(t.Data); {
			at += copy(t.Data[at:], noise()[from:])
		}
		binary.LittleEndian.PutUint32(t.Data[len(t.Data)-crc32.Size:], checksum(id, tensors, i))
	}
}

func checksum(id string, tensors []tensor.Tensor, i int) uint32 {
	t := tensors[i]
	place := crc32.ChecksumIEEE(fmt.Appendln(nil, id, i, len(tensors), t.DType, t.Shape))
	return crc32.Update(place, crc32.IEEETable, t.Data[:len(t.Data)-crc32.Size])
}

// verify checks the tensors of a pass, but for the first few, which have been released.
func verify(id string, tensors []tensor.Tensor, released int) error {
	if len(tensors) == 0 {
		return fmt.Errorf("%s has no tensors", id)
	}
	for i := released; i < len(tensors); i++ {
		data, size := tensors[i].Data, len(tensors[i].Data)
		if size < minTensor || binary.LittleEndian.Uint32(data[size-crc32.Size:]) != checksum(id, tensors, i) {
			return fmt.Errorf("tensor %d of %s, of %d bytes, fails its checksum", i, id, size)
		}
	}
	return nil
}

func bytesOf(tensors []tensor.Tensor) (total int64) {
	for _, t := range tensors {
		total += int64(len(t.Data))
	}
	return total
}

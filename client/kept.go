package client

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// keptTensor is an output, and its axis as in wire.Parcel.
type keptTensor struct {
	tensor.Tensor
	axis int

	node     string // that made it
	checksum uint32
}

func (k keptTensor) appendTo(staged []tensor.Tensor) []tensor.Tensor {
	k.Name = strconv.Itoa(len(staged))
	if k.axis > 1 {
		k.Tensor = moveAxis(k.Tensor, k.axis-1, 0)
	}
	return append(staged, k.Tensor)
}

// keptStore has the outputs that stay in a runner. Go can neither tell who else has a slice
// nor make it read-only. So an output stays in its node's buffer only until a step runs
// that does not read it, and a checksum shows whether one that does has changed it.
type keptStore struct {
	tensors  map[wire.Resident]keptTensor
	uncopied []wire.Resident
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// keep stores a row-major output. copied says that its node cannot reach its bytes.
func (k *keptStore) keep(key wire.Resident, out keptTensor, copied bool) {
	out.Shape, out.Data = slices.Clone(out.Shape), slices.Clip(out.Data)
	out.checksum = crc32.Checksum(out.Data, castagnoli)
	k.tensors[key] = out
	if !copied {
		k.uncopied = append(k.uncopied, key)
	}
}

// input returns a kept tensor for a node to read.
func (k *keptStore) input(key wire.Resident) tensor.Tensor {
	t := k.tensors[key].Tensor
	t.Shape = slices.Clone(t.Shape)
	return t
}

// copyExcept moves all but a step's inputs out of the nodes' buffers, which the step may reuse.
func (k *keptStore) copyExcept(inputs map[wire.Resident]bool) {
	k.uncopied = slices.DeleteFunc(k.uncopied, func(key wire.Resident) bool {
		out, needed := k.tensors[key]
		if needed && inputs[key] {
			return false
		}
		if needed {
			out.Data = slices.Clip(bytes.Clone(out.Data))
			k.tensors[key] = out
		}
		return true
	})
}

// check returns an error if a tensor is no longer as its node gave it.
func (k *keptStore) check(key wire.Resident) error {
	out := k.tensors[key]
	if crc32.Checksum(out.Data, castagnoli) == out.checksum {
		return nil
	}
	return fmt.Errorf("output %q of node %q was overwritten while it was an input, and inputs are read-only",
		out.Name, out.node)
}

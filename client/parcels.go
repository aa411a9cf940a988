package client

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// assemble turns parcels into tensors. One that came whole is a view; shards are joined into a copy.
func assemble(name string, parcels []wire.Parcel, passes []*Pass, kept *keptStore) (list []tensor.Tensor, _ error) {
	for len(parcels) > 0 {
		var t tensor.Tensor
		if passes[0] != nil {
			t = passes[0].At(0)
		} else if kept != nil {
			t = kept.input(parcels[0].Resident)
		}
		t.Name = name
		pieces := 1
		for ; pieces < len(parcels) && parcels[pieces].Continues; pieces++ {
			more := passes[pieces].At(0)
			if pieces == 1 {
				t.Shape = slices.Clone(t.Shape)
			}
			t.Shape[0] += more.Shape[0]
			t.Data = append(t.Data, more.Data...) // a view has no spare capacity
		}
		var err error
		if axis := int(parcels[0].Axis) - 1; axis > 0 {
			t, err = rowMajor(moveAxis(t, 0, axis))
			if err != nil {
				return nil, err
			}
		}
		list = append(list, t)
		parcels, passes = parcels[pieces:], passes[pieces:]
	}
	return list, nil
}

// moveAxis returns a strided view of t.
func moveAxis(t tensor.Tensor, from, to int) tensor.Tensor {
	if len(t.Strides) == 0 {
		t.Strides = make([]int64, len(t.Shape))
		stride := int64(1)
		for i, size := range slices.Backward(t.Shape) {
			t.Strides[i] = stride
			stride *= size
		}
	}
	move := func(dims []int64) []int64 {
		return slices.Insert(slices.Delete(slices.Clone(dims), from, from+1), to, dims[from])
	}
	t.Shape, t.Strides = move(t.Shape), move(t.Strides)
	return t
}

// rowMajor returns a copy of t that has no strides.
func rowMajor(t tensor.Tensor) (tensor.Tensor, error) {
	size, err := t.Size()
	if err != nil {
		return t, err
	}
	data := make([]byte, size)
	err = sender.GuardFiles(slices.Values([][]byte{t.Data}), func() error {
		t.Pack(data)
		return nil
	})
	t.Data, t.Strides = data, nil
	return t, err
}

// stack copies tensors of one type and shape into one with a new first axis.
func stack(items []tensor.Tensor) (tensor.Tensor, error) {
	all, parts := items[0], make([][]byte, len(items))
	for i, item := range items {
		if item.DType != all.DType || !slices.Equal(item.Shape, all.Shape) {
			return all, fmt.Errorf("its items are %s%v and %s%v, and cannot be stacked",
				all.DType, all.Shape, item.DType, item.Shape)
		}
		parts[i] = item.Data
	}
	all.Shape, all.Data = append([]int64{int64(len(items))}, all.Shape...), bytes.Join(parts, nil)
	return all, nil
}

package tensor_test

import (
	"fmt"
	"log"
	"os"

	"github.com/tensorferry/tensorferry/tensor"
)

// Write two tensors, one of them a transposed view, and map them back in.
func Example() {
	out, err := os.CreateTemp("", "example-*.safetensors")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.Remove(out.Name()) }()

	data := []byte{1, 2, 3, 4, 5, 6}
	err = tensor.WriteSafetensors(out, []tensor.Tensor{
		{Name: "x", DType: tensor.U8, Shape: []int64{2, 3}, Data: data},
		{Name: "x.T", DType: tensor.U8, Shape: []int64{3, 2}, Strides: []int64{1, 3}, Data: data},
	}, map[string]string{"step": "7"})
	if err != nil {
		log.Fatal(err)
	}
	if err := out.Close(); err != nil {
		log.Fatal(err)
	}

	file, err := tensor.Open(out.Name())
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	for _, t := range file.Tensors {
		fmt.Printf("%s %s %d %d\n", t.Name, t.DType, t.Shape, t.Data)
	}
	fmt.Println(file.Metadata)

	// Output:
	// x U8 [2 3] [1 2 3 4 5 6]
	// x.T U8 [3 2] [1 4 2 5 3 6]
	// map[step:7]
}

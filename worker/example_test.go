package worker_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/tensor"
	"github.com/tensorferry/tensorferry/worker"
)

// A program embeds a worker and sends from its own device memory. The same code
// runs on a GPU with Device set to "cuda:0".
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer func() { check(os.RemoveAll(dir)) }()

	w, err := worker.Start(worker.Config{Name: "a", Dir: dir, Device: "cpu", Arena: 1 << 20})
	check(err)
	defer func() { check(w.Close()) }()

	// A model would have left its output here.
	ids, err := w.Device().Alloc(4)
	check(err)
	defer func() { check(w.Device().Free(ids)) }()
	check(w.Device().ToDevice([]cuda.Copy{{Host: []byte{1, 2, 3, 4}, Device: ids}}))

	check(w.Send(ctx, worker.Message{
		To:       []string{"a/inbox"},
		Tensors:  []tensor.Tensor{{Name: "ids", DType: tensor.U8, Shape: []int64{4}, DevicePtr: uint64(ids)}},
		Metadata: map[string]string{"request": "7"},
	}))

	// The consumer is usually another process.
	c, err := client.Dialer{Dir: dir}.Dial(ctx, "a")
	check(err)
	defer func() { check(c.Close()) }()
	pass, err := c.Recv(ctx, "inbox")
	check(err)
	fmt.Printf("%s %v\n", pass.Metadata()["request"], pass.Tensors()[0].Data)
	check(pass.Close())
	// Output: 7 [1 2 3 4]
}

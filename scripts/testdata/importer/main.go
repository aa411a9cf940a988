// Command importer sends a pass from the worker a to the worker b, as a module
// other than tensorferry's own would.
package main

import (
	"context"
	"log"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	a, err := client.Dial(ctx, "a")
	if err != nil {
		log.Fatal(err)
	}
	ids := tensor.Tensor{Name: "ids", DType: tensor.U8, Shape: []int64{3}, Data: []byte{7, 8, 9}}
	if err := a.Send(ctx, client.Message{To: []string{"b/go"}, Tensors: []tensor.Tensor{ids}}); err != nil {
		log.Fatal(err)
	}
	if err := a.Close(); err != nil {
		log.Fatal(err)
	}
}

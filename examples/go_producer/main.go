// Command go_producer draws images in a worker's arena and sends them to consumer.py.
package main

import (
	"context"
	"log"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

const frames, height, width = 3, 480, 640

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	c, err := client.Dial(ctx, "camera")
	if err != nil {
		return err
	}
	defer func() { _ = c.Close() }()

	for frame := range frames {
		r, err := c.Reserve(ctx, tensor.Tensor{Name: "image", DType: tensor.U8, Shape: []int64{height, width}})
		if err != nil {
			return err
		}
		pixels := r.Tensors[0].Data // the memory that the consumer will read
		for y := range height {
			for x := range width {
				pixels[y*width+x] = byte(x + y + frame)
			}
		}
		err = r.Send(ctx, client.Message{
			To:       []string{"camera/frames"},
			Metadata: map[string]string{"frame": strconv.Itoa(frame)},
		})
		if err != nil {
			return err
		}
	}
	return nil
}

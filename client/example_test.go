//go:build cgo

package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// The examples need the workers that these start:
//
//	tensorferry worker --name a &
//	tensorferry worker --name b &
func Example() {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	producer, err := client.Dial(ctx, "a")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = producer.Close() }()
	err = producer.Send(ctx, client.Message{
		To:       []string{"b/inbox"},
		Tensors:  []tensor.Tensor{{Name: "ids", DType: tensor.U8, Shape: []int64{3}, Data: []byte{1, 2, 3}}},
		Metadata: map[string]string{"request": "7"},
	})
	if err != nil {
		log.Fatal(err)
	}

	consumer, err := client.Dial(ctx, "b")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = consumer.Close() }()
	pass, err := consumer.Recv(ctx, "inbox")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = pass.Close() }()
	ids, _ := pass.Tensor("ids") // a view of a's arena, until the pass is closed
	fmt.Printf("request %s has the ids %d\n", pass.Metadata()["request"], ids.Data)
	// Output: request 7 has the ids [1 2 3]
}

func dial(worker string) *client.Client {
	c, err := client.Dialer{Name: "example", Wait: 5 * time.Second}.Dial(context.Background(), worker)
	if err != nil {
		log.Fatal(err)
	}
	return c
}

func ExampleClient_Start() {
	ctx, c := context.Background(), dial("a")
	defer func() { _ = c.Close() }()

	hidden := tensor.Tensor{Name: "hidden", DType: tensor.BF16, Shape: []int64{4096}, Data: make([]byte, 8192)}
	receipt := c.Start(ctx, client.Message{To: []string{"a/log", "b/unread"}, Tensors: []tensor.Tensor{hidden}, TTL: 10 * time.Millisecond})
	if err := receipt.Staged(ctx); err != nil {
		log.Fatal(err)
	}
	clear(hidden.Data) // the source may change from here on

	if failure, ok := errors.AsType[*client.SendError](receipt.Done(ctx)); ok {
		for _, outcome := range failure.Outcomes {
			fmt.Println(outcome.To, outcome.Result, errors.Is(outcome.Err, client.ErrExpired))
		}
	}
	// Output:
	// a/log failed true
	// b/unread failed true
}

func ExampleClient_Reserve() {
	ctx, c := context.Background(), dial("a")
	defer func() { _ = c.Close() }()

	r, err := c.Reserve(ctx, tensor.Tensor{Name: "image", DType: tensor.U8, Shape: []int64{224, 224, 3}})
	if err != nil {
		log.Fatal(err)
	}
	defer r.Abort()
	for i := range r.Tensors[0].Data {
		r.Tensors[0].Data[i] = byte(i) // straight into the arena
	}
	if err := r.Send(ctx, client.Message{To: []string{"b/images"}}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(c.Purge(ctx, "b/images"))
	// Output: 1 <nil>
}

func ExampleClient_RecvMany() {
	c := dial("b")
	defer func() { _ = c.Close() }()

	for {
		passes, err := c.RecvMany(context.Background(), "inbox", 64)
		if err != nil {
			log.Fatal(err)
		}
		for _, pass := range passes {
			if _, ok := pass.Tensor("hidden"); !ok {
				_ = pass.Fail("it has no hidden state") // the sender is told why
			}
		}
		if err := client.CloseAll(passes); err != nil {
			log.Fatal(err)
		}
	}
}

func ExampleClient_Await() {
	ctx, c := context.Background(), dial("b")
	defer func() { _ = c.Close() }()

	go func() {
		prefill := dial("a")
		defer func() { _ = prefill.Close() }()
		_ = prefill.Send(ctx, client.Message{Key: "kv-7", Tensors: []tensor.Tensor{{Name: "k", DType: tensor.U8, Shape: []int64{16}, Data: make([]byte, 16)}}})
	}()
	pass, err := c.Await(ctx, "a/kv-7", "k")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = pass.Close() }()
	if err := c.Drop(ctx, "a/kv-7"); err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(pass.At(0).Data)) // the view outlives the key
	// Output: 16
}

func ExampleClient_SubmitJob() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	runner, submitter := dial("b"), dial("a")
	defer func() { _, _ = runner.Close(), submitter.Close() }()
	go func() {
		_ = runner.ServeJobs(ctx, client.JobRunner{Channel: "echo", Labels: []string{"model=v2"}, Handle: func(_ context.Context, job *client.Assignment) error {
			job.SetResult(job.Input.Tensors(), nil)
			return nil
		}})
	}()

	run, err := submitter.SubmitJob(ctx, client.Job{
		Channel: "echo", Labels: [][]string{{"model=v2"}}, Patience: 30 * time.Second,
		Tensors: []tensor.Tensor{{Name: "ids", DType: tensor.U8, Shape: []int64{3}, Data: []byte{1, 2, 3}}},
	})
	if err != nil {
		log.Fatal(err)
	}
	result, err := run.Wait(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = result.Close() }()
	fmt.Printf("%d\n", result.At(0).Data)
	// Output: [1 2 3]
}

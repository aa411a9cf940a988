package bench

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

const (
	busyStep     = time.Millisecond
	busyRequests = 16
)

// runnerBusy measures the share of its time that a runner spends in its steps,
// with its worker in another process and a client that reads every token.
func (b *bench) runnerBusy(ctx context.Context, pace pace) ([]Check, error) {
	var shares [2]float64
	for i, speculate := range []bool{false, true} {
		var err error
		if shares[i], err = b.busyShare(ctx, speculate, 20*pace.rounds); err != nil {
			return nil, err
		}
	}
	return []Check{atLeast("runner busy with speculation, 1 ms steps", shares[1], 0.9, fmt.Sprintf("%.2f without; %d requests", shares[0], busyRequests))}, nil
}

func (b *bench) busyShare(ctx context.Context, speculate bool, steps int) (float64, error) {
	var clients [2]*client.Client
	for i := range clients {
		c, err := b.dial(ctx, b.dir, "b")
		if err != nil {
			return 0, err
		}
		defer func() { _ = c.Close() }()
		clients[i] = c
	}
	name := fmt.Sprint("busy-", speculate)
	if err := clients[0].Deploy(ctx, fmt.Appendf(nil, decodeGraph, name, speculate)); err != nil {
		return 0, err
	}
	var reading sync.WaitGroup
	defer reading.Wait()
	running, stop := context.WithCancel(ctx)
	defer stop()
	scalar := tensor.Tensor{DType: tensor.I64, Data: make([]byte, 8)}
	inputs := []tensor.Tensor{scalar, scalar}
	inputs[0].Name, inputs[1].Name = "token", "state"
	for range busyRequests {
		s, err := clients[0].Submit(running, client.Request{Graph: name, Inputs: inputs})
		if err != nil {
			return 0, err
		}
		reading.Go(func() {
			for output, err := s.Next(); err == nil; output, err = s.Next() {
				output.Release()
			}
		})
	}

	const warm = 20
	var first time.Time
	var busy, whole time.Duration
	done := 0
	decode := client.Node{Handle: func(_ context.Context, batch []*client.Task) error {
		start := time.Now()
		if done++; done == warm {
			first, busy = start, 0
		} else if done == warm+steps {
			whole = start.Sub(first)
			stop()
			return nil
		}
		_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(busyStep))), nil) // as a wait for the GPU would
		busy += time.Since(start)
		for _, task := range batch {
			task.Output("token", scalar)
			task.Output("state", scalar)
		}
		return nil
	}}
	err := clients[1].Serve(running, client.Runner{Graph: name, Nodes: map[string]client.Node{"decode": decode, "wait": decode}})
	if whole == 0 {
		return 0, err
	}
	return float64(busy) / float64(whole), clients[0].Undeploy(ctx, name)
}

package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// decodeGraph is a decode loop whose token leaves the runner and whose state
// stays, and a walk in which requests can be left waiting.
const decodeGraph = `
name: %s
inputs: [token, state]
admission: {active: 20000}
walks:
  decode:
    - loop: tokens
      max: 2000000000
      body: [{node: decode, speculate: %t, inputs: [token, state], outputs: {token: [decode, client], state: decode}}]
  wait: [{node: wait, inputs: [token]}]
placement: [{nodes: [decode, wait], workers: [b]}]
`

// bareRuntime is the graph runtime alone. Its runner answers at once, and nothing is encoded.
type bareRuntime struct {
	rt       *runtime.Runtime
	store    *bookkeeping.Store
	tensors  *runtime.Tensors
	holder   bookkeeping.Holder
	runner   *runtime.Runner
	requests uint64

	tokens []bookkeeping.Descriptor
	ids    []bookkeeping.ID
	freed  []bookkeeping.Freed
	answer wire.Complete
	batch  int // of the latest step
}

func newBareRuntime(batch, idle int) (*bareRuntime, error) {
	g, err := spec.Compile("decode", fmt.Appendf(nil, decodeGraph, "bare", false))
	if err != nil {
		return nil, err
	}
	r := &bareRuntime{store: bookkeeping.New()}
	r.tensors = runtime.NewTensors(r.store)
	r.holder = r.store.NewHolder("staging")
	r.rt = runtime.New(g, 0, 1, r.tensors, r)
	r.tokens = slices.Repeat([]bookkeeping.Descriptor{{DType: tensor.I64, Size: 8, Owner: "b", Staged: true}}, batch)
	r.answer.Results = slices.Repeat([]wire.TaskResult{{Counts: []uint32{2, 2}, Staged: 1}}, batch)
	_, _, errBusy := r.rt.Attach("busy", []wire.Offer{{Node: "wait", MaxBatch: 1}})
	r.runner, _, err = r.rt.Attach("decoder", []wire.Offer{{Node: "decode", MaxBatch: batch}})
	if err := errors.Join(errBusy, err); err != nil {
		return nil, err
	}
	inputs := slices.Clone(r.store.IDs(r.store.Put(r.holder, time.Now(), r.tokens[:2])))
	tickets := make([]*runtime.Ticket, batch+idle)
	for i := range tickets {
		tickets[i], err = r.rt.Submit(&wire.Submit{Steer: []string{"main"}}, []string{"token", "state"}, inputs)
		if err != nil {
			return nil, err
		}
	}
	r.rt.Advance()
	for i, t := range tickets {
		r.rt.Steer(t, &wire.Steer{Partition: "main", Walk: g.Walks[min(i/batch, 1)].Name}, nil, nil)
	}
	r.rt.Advance()
	return r, nil
}

// steps completes and routes a step, and pops the next, a number of times.
func (r *bareRuntime) steps(context.Context) (int, error) {
	const steps = 8
	for range steps {
		if r.batch != len(r.tokens) {
			return 0, fmt.Errorf("a step has %d requests, not %d", r.batch, len(r.tokens))
		}
		now := time.Now()
		r.rt.SetTime(now)
		safety := r.store.Put(r.holder, now, r.tokens)
		r.ids = append(r.ids[:0], r.store.IDs(safety)...)
		r.batch = 0
		r.rt.Complete(r.runner, &r.answer, r.ids)
		r.freed = r.store.Release(safety, r.freed[:0])
		r.rt.Advance()
	}
	return steps, nil
}

func (r *bareRuntime) Work(to *runtime.Runner, w *wire.Work, _ []bookkeeping.ID) {
	if to == r.runner {
		r.answer.Number, r.batch = w.Number, len(w.Tasks)
	}
}

func (r *bareRuntime) Free(freed []bookkeeping.Freed) { r.tensors.Collect(freed, nil) }

func (*bareRuntime) Post(spec.WorkerID, *wire.Letter, []bookkeeping.ID)                   {}
func (*bareRuntime) Tell(*runtime.Runner, wire.Frame)                                     {}
func (*bareRuntime) Output(*runtime.Ticket, *spec.Result, wire.Indices, []bookkeeping.ID) {}
func (*bareRuntime) Turn(*runtime.Ticket, string, string)                                 {}
func (*bareRuntime) End(*runtime.Ticket, wire.Account, wire.Error)                        {}
func (r *bareRuntime) Number() uint64 {
	r.requests++
	return r.requests
}

func (*bareRuntime) Blocked(*runtime.Runner) string { return "" }

func graphSteps(ctx context.Context, s schedule) ([]Check, error) {
	var trials []trial
	for _, size := range [][2]int{{128, 0}, {16, 0}, {1024, 0}, {128, 10_000}} {
		r, err := newBareRuntime(size[0], size[1])
		if err != nil {
			return nil, err
		}
		trials = append(trials, r.steps)
	}
	rates, err := s.alternate(ctx, nil, trials...)
	if err != nil {
		return nil, err
	}
	allocated, err := allocations(ctx, trials[0])
	us := func(i int) float64 { return 1e6 / rates[i].median() }
	return []Check{
		atMost("graph step of 128 requests, us", us(0), 50, "%d allocations in 8 steps", allocated),
		atMost("graph step per request, batch 1,024 / 16", us(2)/1024/(us(1)/16), 1.5,
			"%.0f us, %.1f us a step", us(2), us(1)),
		atMost("graph step, 10,000 idle requests / none", us(3)/us(0), 1.2, "%.0f us, %.0f us", us(3), us(0)),
	}, err
}

const (
	busyStep     = time.Millisecond
	busyRequests = 16
)

// runnerBusy measures the share of its time that a runner spends in its steps,
// with its worker in another process and a client that reads every token.
func (b *bench) runnerBusy(ctx context.Context, s schedule) ([]Check, error) {
	without, err := b.busyShare(ctx, false, 20*s.rounds)
	if err != nil {
		return nil, err
	}
	with, err := b.busyShare(ctx, true, 20*s.rounds)
	return []Check{atLeast("runner busy with speculation, 1 ms steps", with, 0.9,
		"%.2f without; %d requests", without, busyRequests)}, err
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
		done++
		switch done {
		case warm:
			first, busy = start, 0
		case warm + steps:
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
	nodes := map[string]client.Node{"decode": decode, "wait": decode}
	err := clients[1].Serve(running, client.Runner{Graph: name, Nodes: nodes})
	if whole == 0 {
		return 0, err
	}
	return float64(busy) / float64(whole), clients[0].Undeploy(ctx, name)
}

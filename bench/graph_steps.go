package bench

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/graph/runtime"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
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
	r.tensors, r.holder = runtime.NewTensors(r.store), r.store.NewHolder("staging")
	r.rt = runtime.New(g, 0, 1, r.tensors, r)
	r.tokens = slices.Repeat([]bookkeeping.Descriptor{{DType: tensor.I64, Size: 8, Owner: "b", Staged: true}}, batch)
	r.answer.Results = slices.Repeat([]wire.TaskResult{{Counts: []uint32{2, 2}, Staged: 1}}, batch)
	if _, _, err = r.rt.Attach("busy", []wire.Offer{{Node: "wait", MaxBatch: 1}}); err != nil {
		return nil, err
	} else if r.runner, _, err = r.rt.Attach("decoder", []wire.Offer{{Node: "decode", MaxBatch: batch}}); err != nil {
		return nil, err
	}
	inputs := slices.Clone(r.store.IDs(r.store.Put(r.holder, time.Now(), r.tokens[:2])))
	tickets := make([]*runtime.Ticket, batch+idle)
	for i := range tickets {
		if tickets[i], err = r.rt.Submit(&wire.Submit{Steer: []string{"main"}}, []string{"token", "state"}, inputs); err != nil {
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
		r.ids, r.batch = append(r.ids[:0], r.store.IDs(safety)...), 0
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
func (*bareRuntime) End(*runtime.Ticket, []wire.NodeTime, wire.Error)                     {}
func (r *bareRuntime) Number() uint64 {
	r.requests++
	return r.requests
}

func (*bareRuntime) Blocked(*runtime.Runner) string { return "" }
func (*bareRuntime) Warn(string)                    {}

func graphSteps(ctx context.Context, pace pace) ([]Check, error) {
	var trials []trial
	for _, size := range [][2]int{{128, 0}, {16, 0}, {1024, 0}, {128, 10_000}} {
		r, err := newBareRuntime(size[0], size[1])
		if err != nil {
			return nil, err
		}
		trials = append(trials, r.steps)
	}
	rates, err := pace.race(ctx, nil, trials...)
	if err != nil {
		return nil, err
	}
	allocated, err := allocations(ctx, trials[0])
	us := func(i int) float64 { return 1e6 / rates[i].median() }
	return []Check{
		atMost("graph step of 128 requests, us", us(0), 50, fmt.Sprintf("%d allocations in 8 steps", allocated)),
		atMost("graph step per request, batch 1,024 / 16", us(2)/1024/(us(1)/16), 1.5, fmt.Sprintf("%.0f us, %.1f us a step", us(2), us(1))),
		atMost("graph step, 10,000 idle requests / none", us(3)/us(0), 1.2, fmt.Sprintf("%.0f us, %.0f us", us(3), us(0))),
	}, err
}

package runners

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// GraphJobs runs a worker's jobs for graphs, each as a request.
//
// It is an ordinary client, which costs a copy each way. But a graph sends on only
// what its worker owns, and a result is one pass, so both copies are needed. Outputs
// leave the arena as they come, since the requests need that room to reach their ends.
type GraphJobs struct {
	Dir, Worker string
	// Arena and Spill are the worker's settings. They bound a result, and what the jobs keep on the heap.
	Arena int64
	Spill string
}

// heapShare is the part of the arena's size that all the jobs together may keep on the heap.
const heapShare = 4

// Serve runs jobs until ctx ends.
func (g GraphJobs) Serve(ctx context.Context) error {
	c, err := client.Dialer{Dir: g.Dir, Name: "graph jobs"}.Dial(ctx, g.Worker)
	if err != nil {
		return err
	}
	defer func() { _ = c.Close() }()
	budget := new(atomic.Int64)
	budget.Store(g.Arena / heapShare)
	handle := func(ctx context.Context, job *client.Assignment) error {
		outputs := &spool{budget: budget, dir: g.Spill}
		job.Cleanup(outputs.close)
		return g.run(ctx, c, job, outputs)
	}
	return c.ServeJobs(ctx, client.JobRunner{Channel: wire.GraphJobs, Handle: handle})
}

func (g GraphJobs) run(ctx context.Context, c *client.Client, job *client.Assignment, outputs *spool) error {
	params := []byte(job.Input.Metadata()["params"])
	s, err := c.Submit(ctx, client.Request{
		Graph: job.Graph, Inputs: job.Input.Tensors(), Params: params, Traceparent: job.Input.Traceparent(),
	})
	if errors.Is(err, client.ErrNotFound) || errors.Is(err, client.ErrFull) {
		return wire.Errorf(wire.Unavailable, "%v", err)
	} else if err != nil {
		return err
	}
	defer s.Close()
	var result resultSize
	var steps uint64
	err = eachOutput(s, func(node string, tensors []tensor.Tensor) error {
		for _, t := range tensors {
			if err := g.admit(t, &result); err != nil {
				return err
			}
			if err := outputs.add(t); err != nil {
				return err
			}
		}
		steps++
		return job.Step(node, steps, 0)
	})
	if err != nil {
		return err
	}
	tensors, err := outputs.all()
	job.SetResult(tensors, nil)
	return err
}

// resultSize is what a result counts for against the limits of a pass.
type resultSize struct {
	bytes                int64
	tensors, description int
}

// admit counts a tensor, and refuses a result that could never be sent, without waiting for the rest of it.
func (g GraphJobs) admit(t tensor.Tensor, r *resultSize) error {
	const dimensionSize = 8
	r.bytes += int64(len(t.Data))
	r.tensors++
	r.description += len(t.Name) + dimensionSize*len(t.Shape)
	if r.bytes > g.Arena && g.Spill == "" {
		return wire.Errorf(wire.TooLarge,
			"its outputs have reached %s, and the arena of worker %q holds at most %s; raise --arena or set --spill",
			units.Size(r.bytes), g.Worker, units.Size(g.Arena))
	}
	return wire.CheckBatch(r.tensors, 1, r.description)
}

// Gather copies a request's outputs out of the arena.
func Gather(s *client.Submission) (all []tensor.Tensor, _ error) {
	err := eachOutput(s, func(_ string, tensors []tensor.Tensor) error {
		for _, t := range tensors {
			t.Data = bytes.Clone(t.Data)
			all = append(all, t)
		}
		return nil
	})
	return all, err
}

// eachOutput lends use the tensors of each output. Those that may be several are NAME.0, NAME.1 and so on.
func eachOutput(s *client.Submission, use func(node string, tensors []tensor.Tensor) error) error {
	counts := make(map[string]int)
	for {
		output, err := s.Next()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if output.Repeats || len(output.Tensors) > 1 {
			for i := range output.Tensors {
				output.Tensors[i].Name = fmt.Sprint(output.Name, ".", counts[output.Name])
				counts[output.Name]++
			}
		}
		err = use(output.Node, output.Tensors)
		output.Release()
		if err != nil {
			return err
		}
	}
}

package runners

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// ServeGraphJobs runs a worker's jobs for graphs, each as a request, until ctx ends.
//
// It is an ordinary client, which costs a copy each way. But a graph sends on only
// what its worker owns, and a result is one pass, so both copies are needed.
func ServeGraphJobs(ctx context.Context, dir, worker string) error {
	c, err := client.Dialer{Dir: dir, Name: "graph jobs"}.Dial(ctx, worker)
	if err != nil {
		return err
	}
	defer func() { _ = c.Close() }()
	return c.ServeJobs(ctx, client.JobRunner{Channel: wire.GraphJobs, Handle: func(ctx context.Context, job *client.Assignment) error {
		s, err := c.Submit(ctx, client.Request{Graph: job.Graph, Inputs: job.Input.Tensors(), Params: []byte(job.Input.Metadata()["params"])})
		if errors.Is(err, client.ErrNotFound) || errors.Is(err, client.ErrFull) {
			return wire.Errorf(wire.Unavailable, "%v", err)
		} else if err != nil {
			return err
		}
		defer s.Close()
		var outputs uint64
		tensors, err := Gather(s, func(o *client.Output) error {
			outputs++
			return job.Step(o.Node, outputs, 0)
		})
		job.SetResult(tensors, nil)
		return err
	}})
}

// Gather copies a request's outputs out of the arena, and calls each, unless it is
// nil, for every one. Those that may be several are NAME.0, NAME.1 and so on.
func Gather(s *client.Submission, each func(*client.Output) error) (tensors []tensor.Tensor, _ error) {
	counts := make(map[string]int)
	for {
		output, err := s.Next()
		if err == io.EOF {
			return tensors, nil
		} else if err != nil {
			return nil, err
		}
		for _, t := range output.Tensors {
			if t.Data = bytes.Clone(t.Data); output.Repeats || len(output.Tensors) > 1 {
				t.Name = fmt.Sprint(output.Name, ".", counts[output.Name])
				counts[output.Name]++
			}
			tensors = append(tensors, t)
		}
		if output.Release(); each != nil {
			if err := each(output); err != nil {
				return nil, err
			}
		}
	}
}

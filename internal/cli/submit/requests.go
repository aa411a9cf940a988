package submit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/tensorfile"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/jobs/runners"
	"github.com/tensorferry/tensorferry/tensor"
)

// Requests is files that go through a graph together, each to an output of its own.
type Requests struct {
	Inputs, Outputs    []string // without inputs, the one request has no tensors
	Params             string
	Timings, ShowUsage bool
	Traceparent        string

	sources []*tensor.File
	files   []*tensorfile.Output
}

// Result is what a request has written.
type Result struct {
	Path, Summary string
	Timings       []client.NodeTiming
	Usage         client.Usage
}

// Check refuses outputs that do not go with the inputs, or that cannot be written.
func (r *Requests) Check() error {
	if len(r.Inputs) != len(r.Outputs) && (len(r.Inputs) > 0 || len(r.Outputs) > 1) {
		return config.Usagef("give one -o for each --input")
	}
	for i, path := range r.Outputs {
		if slices.Contains(r.Outputs[:i], path) || tensorfile.IsStdout(path) {
			return config.Usagef("each -o needs a file of its own, not %q", path)
		} else if err := tensorfile.CheckName(path); err != nil {
			return err
		}
	}
	return nil
}

// Open finds out about bad files before any work is done. Call Close even if it fails.
func (r *Requests) Open(ctx context.Context, open func(context.Context, string) (*tensor.File, error)) (err error) {
	for i, path := range r.Outputs {
		source := new(tensor.File)
		if len(r.Inputs) > 0 {
			source, err = open(ctx, r.Inputs[i])
			if err != nil {
				return err
			}
		}
		r.sources = append(r.sources, source)
		file, err := tensorfile.Create(ctx, path)
		if err != nil {
			return err
		}
		r.files = append(r.files, file)
	}
	return nil
}

// Close closes the inputs, and removes the outputs that were not written.
func (r *Requests) Close() {
	for _, source := range r.sources {
		_ = source.Close()
	}
	for _, file := range r.files {
		file.Discard()
	}
}

// Run submits all the requests at once. It returns the results of those that succeed, in order.
func (r *Requests) Run(ctx context.Context, conn *client.Client, graph string) ([]*Result, error) {
	results, failures := make([]*Result, len(r.files)), make([]error, len(r.files))
	var running sync.WaitGroup
	for i := range r.files {
		running.Go(func() {
			results[i], failures[i] = r.runOne(ctx, conn, graph, i)
			if failures[i] != nil && len(r.files) > 1 {
				failures[i] = fmt.Errorf("%s: %w", r.Inputs[i], failures[i])
			}
		})
	}
	running.Wait()
	return slices.DeleteFunc(results, func(result *Result) bool { return result == nil }), errors.Join(failures...)
}

func (r *Requests) runOne(ctx context.Context, conn *client.Client, graph string, i int) (*Result, error) {
	request := client.Request{Graph: graph, Inputs: r.sources[i].Tensors, Params: []byte(r.Params), Timings: r.Timings}
	request.Traceparent = r.Traceparent
	s, err := conn.Submit(ctx, request)
	if err != nil {
		return nil, err
	}
	defer s.Close()
	tensors, err := runners.Gather(s)
	if err != nil {
		return nil, err
	}
	err = r.files[i].WriteResult(context.WithoutCancel(ctx), tensors, nil) // writing has no time limit
	if err != nil {
		return nil, err
	}
	return &Result{r.Outputs[i], tensorfile.Summary(tensors), s.Timings, s.Usage}, nil
}

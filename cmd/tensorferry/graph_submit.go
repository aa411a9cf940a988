package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/atomicfile"
	"github.com/tensorferry/tensorferry/internal/jobs/runners"
	"github.com/tensorferry/tensorferry/tensor"
)

// requests is the flags of a command that submits files to a graph.
type requests struct {
	inputs, outputs []string
	params          string
	timings         bool

	sources []*tensor.File
	files   []*atomicfile.File
}

func (r *requests) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&r.inputs, "input", nil, "a safetensors, npy or npz `FILE` of a request's inputs; repeat it, with -o, for requests that run together")
	flags.StringArrayVarP(&r.outputs, "output", "o", nil, "the `FILE` for its outputs: safetensors, or npy or npz if it ends so")
	flags.StringVar(&r.params, "params", "", "`TEXT` that reaches every node as the request's parameters")
	flags.BoolVar(&r.timings, "timings", false, "print the queue, compute and transfer times of each node")
	_ = cmd.MarkFlagRequired("output")
}

func (r *requests) check() error {
	if len(r.inputs) != len(r.outputs) && (len(r.inputs) > 0 || len(r.outputs) > 1) {
		return usagef("give one -o for each --input")
	}
	for i, path := range r.outputs {
		if slices.Contains(r.outputs[:i], path) || isStdout(path) {
			return usagef("each -o needs a file of its own, not %q", path)
		}
		err := checkOutputName(path)
		if err != nil {
			return usage(err)
		}
	}
	return nil
}

// open finds out about bad files before any work is done. Call close even if it fails.
func (r *requests) open(ctx context.Context, c *connection) (err error) {
	for i, path := range r.outputs {
		source := new(tensor.File)
		if len(r.inputs) > 0 {
			source, err = c.openFile(ctx, r.inputs[i])
			if err != nil {
				return err
			}
		}
		r.sources = append(r.sources, source)
		file, err := atomicfile.Create(path)
		if err != nil {
			return err
		}
		r.files = append(r.files, file)
	}
	return nil
}

func (r *requests) close() {
	for _, source := range r.sources {
		_ = source.Close()
	}
	for _, file := range r.files {
		file.Discard()
	}
}

func (r *requests) run(ctx context.Context, conn *client.Client, graph string) error {
	failures, reports := make([]error, len(r.files)), make([]bytes.Buffer, len(r.files))
	var running sync.WaitGroup
	for i := range r.files {
		running.Go(func() {
			request := client.Request{Graph: graph, Inputs: r.sources[i].Tensors, Params: []byte(r.params), Timings: r.timings}
			if failures[i] = r.runOne(ctx, conn, request, i, &reports[i]); failures[i] != nil && len(r.files) > 1 {
				failures[i] = fmt.Errorf("%s: %w", r.inputs[i], failures[i])
			}
		})
	}
	running.Wait()
	for i := range reports {
		_, _ = reports[i].WriteTo(os.Stdout)
	}
	return errors.Join(failures...)
}

func (r *requests) runOne(ctx context.Context, conn *client.Client, request client.Request, i int, report io.Writer) error {
	s, err := conn.Submit(ctx, request)
	if err != nil {
		return err
	}
	defer s.Close()
	tensors, err := runners.Gather(s)
	if err != nil {
		return err
	}
	err = writeTensors(context.WithoutCancel(ctx), r.files[i], r.outputs[i], tensors, nil) // writing has no time limit
	if err != nil {
		return err
	}
	t := tableTo(report)
	if t.row("wrote %s to %s", summary(tensors), r.outputs[i]); r.timings {
		t.row("NODE\tSTEPS\tQUEUE\tCOMPUTE\tTRANSFER")
	}
	for _, n := range s.Timings {
		t.row("%s\t%d\t%v\t%v\t%v", n.Node, n.Steps, n.Queue, n.Compute, n.Transfer)
	}
	return t.Flush()
}

func graphSubmitCommand() *cobra.Command {
	var c connection
	var r requests
	cmd := &cobra.Command{
		Use:   "submit GRAPH --input FILE -o FILE",
		Short: "Run a request on a deployed graph, and write its outputs to a file",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			defer r.close()
			err := r.check()
			if err == nil {
				err = c.findWorker(cmd.Context(), args[0])
			}
			if err == nil {
				err = r.open(cmd.Context(), &c)
			}
			if err != nil {
				return err
			}
			return c.with(cmd, func(ctx context.Context, conn *client.Client) error { return r.run(ctx, conn, args[0]) })
		},
	}
	c.addGraphFlags(cmd)
	r.addFlags(cmd)
	return cmd
}

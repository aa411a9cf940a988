package main

import (
	"context"
	"fmt"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/launch"
	"github.com/tensorferry/tensorferry/internal/cli/submit"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

func addRequestFlags(cmd *cobra.Command, r *submit.Requests) {
	flags := cmd.Flags()
	flags.StringArrayVar(&r.Inputs, "input", nil,
		"a safetensors, npy or npz `FILE` of a request's inputs; repeat it, with -o, for requests that run together")
	flags.StringArrayVarP(&r.Outputs, "output", "o", nil,
		"the `FILE` for its outputs: safetensors, or npy or npz if it ends so")
	flags.StringVar(&r.Params, "params", "", "`TEXT` that reaches every node as the request's parameters")
	flags.BoolVar(&r.Timings, "timings", false, "print the queue, compute and transfer times of each node")
	addTraceparentFlag(cmd, &r.Traceparent, "each request")
	flags.BoolVar(&r.ShowUsage, "usage", false, "print the new tokens, the streams' use and the attached resources")
	_ = cmd.MarkFlagRequired("output")
}

// runRequests runs the requests, and prints what each has written.
func runRequests(ctx context.Context, conn *client.Client, r *submit.Requests, graph string) error {
	results, err := r.Run(ctx, conn, graph)
	for _, result := range results {
		t := newTable()
		t.row("wrote %s to %s", result.Summary, result.Path)
		if used := describeUsage(result.Usage); used != "" && r.ShowUsage {
			t.row("%s", used)
		}
		t.head(len(result.Timings), "NODE\tSTEPS\tQUEUE\tCOMPUTE\tTRANSFER")
		for _, n := range result.Timings {
			t.row("%s\t%d\t%v\t%v\t%v", n.Node, n.Steps, n.Queue, n.Compute, n.Transfer)
		}
		_ = t.Flush() // the file is written, whether or not that can be said
	}
	return err
}

func graphSubmitCommand() *cobra.Command {
	var c connection
	var r submit.Requests
	cmd := &cobra.Command{
		Use:   "submit GRAPH --input FILE -o FILE",
		Short: "Run a request on a deployed graph, and write its outputs to a file",
		Args:  cobra.ExactArgs(1),
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, args []string) error {
			defer r.Close()
			err := r.Check()
			if err == nil && c.worker == "" {
				c.worker, err = submit.FindWorker(cmd.Context(), dir, args[0])
			}
			if err == nil {
				err = r.Open(cmd.Context(), c.openFile)
			}
			if err != nil {
				return c.explain(cmd, err)
			}
			return c.with(cmd, func(ctx context.Context, conn *client.Client) error {
				return runRequests(ctx, conn, &r, args[0])
			})
		}),
	}
	c.addOptionalFlags(cmd, graphWorker)
	addRequestFlags(cmd, &r)
	return cmd
}

func graphRunCommand() *cobra.Command {
	var c connection
	var r submit.Requests
	cmd := &cobra.Command{
		Use:     "run FILE --input FILE -o FILE",
		Short:   "Start a graph's workers and runners, run a request, and clean up",
		Example: "  tensorferry graph run graph.yaml --input in.safetensors -o out.safetensors",
		Args:    cobra.ExactArgs(1),
	}
	addRequestFlags(cmd, &r)
	cmd.Flags().Var((*durationFlag)(&c.timeout), "timeout", "how long all of it may take (default: for ever)")
	flags := config.RegisterOnly(cmd.Flags(), "device", "arena", "segment")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		defer r.Close()
		run, err := launch.LoadGraph(args[0])
		if err != nil {
			return err
		}
		s, err := loadSettings(flags, nil)
		if err == nil {
			err = r.Check()
		}
		if err == nil {
			err = r.Open(cmd.Context(), c.openFile)
		}
		if err != nil {
			return c.explain(cmd, err)
		}
		ctx, cancel := c.bounded(cmd)
		defer cancel()
		ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP)
		defer stop()
		run.Device, run.Flags, run.Log = s.Device, flags, s.log
		return c.explain(cmd, run.Run(ctx, func(ctx context.Context, conn *client.Client) error {
			return runRequests(ctx, conn, &r, run.Graph.Name)
		}))
	}
	return cmd
}

// describeUsage words a request's counts and resources, in one line.
func describeUsage(u client.Usage) string {
	var parts []string
	for _, t := range u.Tokens {
		parts = append(parts, fmt.Sprintf("output %s has had %d tokens", t.Output, t.Tokens))
	}
	for _, s := range u.Streams {
		parts = append(parts, fmt.Sprintf("stream %s has had %d items given and %d consumed",
			s.Stream, s.Items, s.Consumed))
	}
	for _, r := range u.Resources {
		parts = append(parts, fmt.Sprintf("resource %q has %d bytes: %.60q", r.Name, len(r.Value), r.Value))
	}
	return strings.Join(parts, "; ")
}

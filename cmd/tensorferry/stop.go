package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// stopTimeout is how long a worker may take to give back its memory and its name.
const stopTimeout = time.Minute

func stopCommand() *cobra.Command {
	var c control
	cmd := &cobra.Command{
		Use:   "stop [--worker NAME | --all]",
		Short: "End a worker at once, with its passes and keys",
		Long: `End a worker at once, and wait until it has gone.

Its unfinished passes and its keys are lost. Use drain to deliver the passes first.`,
		Args: cobra.NoArgs,
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, _ []string) error {
			stop := func(_, name string) (*wire.StopReport, error) { return stopWorker(cmd.Context(), dir, name) }
			return interrupted(cmd, request(cmd.Context(), dir, &c, stop, tellStop))
		}),
	}
	c.addFlags(cmd)
	return cmd
}

// stopWorker returns once the worker's name is free, or a successor has it.
func stopWorker(ctx context.Context, dir *rundir.Dir, name string) (*wire.StopReport, error) {
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	pid, _ := dir.Holder(name)
	report, err := admin.Stop(ctx, dir, name)
	if err != nil {
		return nil, err
	}
	for wait.Sleep(ctx, 5*time.Millisecond) {
		if holder, held := dir.Holder(name); !held || holder != pid {
			return report, nil
		}
	}
	return nil, fmt.Errorf("worker %q (pid %d) has not gone within %v", name, pid, stopTimeout)
}

func tellStop(r *wire.StopReport) (string, error) {
	if *r == (wire.StopReport{}) {
		return "stopped", nil
	}
	return fmt.Sprintf("stopped; it had %s, %s and %s", termtext.Count(r.Clients, "client", "clients"),
		termtext.Count(r.Passes, "unfinished pass", "unfinished passes"), termtext.Count(r.Keys, "key", "keys")), nil
}

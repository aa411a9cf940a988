package main

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func probeCommand() *cobra.Command {
	var live bool
	cmd := &cobra.Command{
		Use:     "probe [--live] WORKER...",
		Short:   "Exit with 0 if all these workers are available",
		Example: "  tensorferry probe gpu0 gpu1",
		Args:    cobra.MinimumNArgs(1),
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, workers []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), survey.Timeout)
			defer cancel()
			failures := make([]error, len(workers))
			var asking sync.WaitGroup
			for i, worker := range workers {
				asking.Go(func() { failures[i] = probe(ctx, dir, worker, live) })
			}
			asking.Wait()
			return errors.Join(failures...)
		}),
	}
	cmd.Flags().BoolVar(&live, "live", false, "accept workers that boot or drain too")
	return cmd
}

func probe(ctx context.Context, dir *rundir.Dir, worker string, live bool) error {
	status, err := admin.Status(ctx, dir, worker)
	if err != nil {
		return err
	}
	if status.State == wire.StateAvailable || live && status.State != wire.StateFaulted {
		return nil
	}
	return fmt.Errorf("worker %q is %s", worker, status.State)
}

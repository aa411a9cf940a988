package main

import (
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/cli/top"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// shortestInterval bounds what watching costs the workers: each answer walks
// their holds.
const shortestInterval = 100 * time.Millisecond

func topCommand() *cobra.Command {
	interval, once := time.Second, false
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Watch the throughput, arenas, channels, caches and oldest holders of all local workers",
		Long: `Watch the throughput, arenas, channels, caches and oldest holders of all local workers.

IN is what a worker stages, and OUT what it delivers to consumers. IN/s and
OUT/s count the passes. Type q or Ctrl-C to leave.`,
		Args: cobra.NoArgs,
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, _ []string) error {
			if interval < shortestInterval {
				return usagef("--interval must be at least %v", shortestInterval)
			}
			ctx := cmd.Context()
			if !once && termtext.IsCapable(os.Stdout) {
				return top.Live(ctx, dir, interval)
			}
			return interrupted(cmd, top.Once(ctx, dir, interval))
		}),
	}
	cmd.Flags().Var((*durationFlag)(&interval), "interval", "the time between frames, over which rates are taken")
	cmd.Flags().BoolVar(&once, "once", false, "print one plain frame, as is done without a terminal")
	return cmd
}

package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/shm"
	"github.com/tensorferry/tensorferry/worker"
)

const (
	deviceHelp   = "the `DEVICE`: cpu, cuda:N, or auto for the first GPU if there is one"
	copyPathHelp = "a GPU's copy `PATH`: auto measures batch against loop, all adds the kernels; batch, loop, kernel or packed forces one"
)

func workerCommand() *cobra.Command {
	config := worker.Config{
		Arena:       arena.DefaultCapacity,
		Segment:     arena.DefaultSegmentSize,
		SpillAfter:  arena.DefaultSpillAfter,
		RetireAfter: 30 * time.Second,
		Log:         slog.New(slog.NewTextHandler(os.Stderr, nil)),
	}
	var untilEOF bool
	cmd := &cobra.Command{
		Use:     "worker --name NAME",
		Short:   "Run a worker until it is interrupted",
		Example: "  tensorferry worker --name a --device cuda:0 --arena 8GiB",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("spill-after") && config.Spill == "" {
				return usagef("--spill-after needs --spill")
			}
			// To a Config, zero means the default.
			config.SpillAfter, config.RetireAfter = max(config.SpillAfter, 1), max(config.RetireAfter, 1)
			w, err := worker.Start(config)
			if errors.Is(err, client.ErrInvalid) {
				return usage(err)
			} else if err != nil {
				return err
			}
			if err := shm.ConfineTo(w.Device().Info().NUMANode); err != nil {
				config.Log.Warn("the worker's threads are not on its GPU's NUMA node", "cause", err)
			}
			status := w.Status()
			config.Log.Info("available", "worker", w.Name(), "device", status.Device.Name, "copy_path", status.Device.CopyPath,
				"arena", units.Size(status.Arena.CapacityBytes), "arena_limit", units.Size(status.Arena.LimitBytes))
			ctx, stop := context.WithCancel(cmd.Context())
			defer stop()
			if untilEOF {
				go func() {
					_, _ = io.Copy(io.Discard, os.Stdin)
					stop()
				}()
			}
			<-ctx.Done()
			config.Log.Info("stopping", "worker", w.Name())
			return w.Close()
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&config.Name, "name", "", "the worker's `NAME` on this host")
	flags.StringVar(&config.Device, "device", "auto", deviceHelp)
	flags.StringVar(&config.CopyPath, "copy-path", "auto", copyPathHelp)
	flags.Var((*sizeFlag)(&config.Arena), "arena", "the size to which shared memory may grow")
	flags.Var((*sizeFlag)(&config.Segment), "segment", "the step by which it grows")
	flags.Var((*durationFlag)(&config.RetireAfter), "retire-after", "how long to keep an empty segment")
	flags.StringVar(&config.Spill, "spill", "", "a `DIR` for passes that do not fit a full arena")
	flags.Var((*durationFlag)(&config.SpillAfter), "spill-after", "how long a pass waits for the arena before it spills")
	flags.Var((*sizeFlag)(&config.ChannelLimit), "channel-limit", "unfinished bytes per channel before its senders wait (default 1GiB, or a quarter of a larger arena)")
	flags.BoolVar(&untilEOF, "until-eof", false, "also stop when standard input ends, as it does when a parent that holds it dies")
	_ = cmd.MarkFlagRequired("name")
	return cmd
}

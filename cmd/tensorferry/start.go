package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/ondemand"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

func startCommand() *cobra.Command {
	var c connection
	var device string
	cmd := &cobra.Command{
		Use:   "start [--device DEVICE]",
		Short: "Start the default worker in the background, unless it is running",
		Long: `Start the default worker in the background, unless it is running, and print its name.

A client that names no worker does this by itself. The worker exits after 10 s with no
client, no unfinished pass and no key. Its settings are in ~/.config/tensorferry/default.yaml.`,
		Args: cobra.NoArgs,
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, _ []string) error {
			worker, err := ondemand.For(device)
			if err != nil {
				return err
			}
			ctx, cancel := c.bounded(cmd)
			defer cancel()
			if err := ondemand.Start(ctx, dir, worker); err != nil {
				return c.explain(cmd, err)
			}
			fmt.Println(worker.Name)
			return nil
		}),
	}
	cmd.Flags().StringVar(&device, "device", "cpu",
		"the `DEVICE` whose default worker it is: cpu, cuda:N or a GPU's UUID")
	c.addTimeout(cmd)
	return cmd
}

package main

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func purgeCommand() *cobra.Command {
	return addressCommand("purge [WORKER/]CHANNEL", "Fail the passes that wait in a channel",
		func(ctx context.Context, conn *client.Client, address string) (string, error) {
			purged, err := conn.Purge(ctx, address)
			return fmt.Sprintf("purged %s from %s", termtext.Count(purged, "pass", "passes"), address), err
		})
}

func dropCommand() *cobra.Command {
	return addressCommand("drop [WORKER/]KEY", "Remove a key; those who fetched it keep their views",
		func(ctx context.Context, conn *client.Client, address string) (string, error) {
			return "dropped " + address, conn.Drop(ctx, address)
		})
}

// addressCommand makes a command that asks the worker of its one argument.
func addressCommand(
	use, short string, ask func(context.Context, *client.Client, string) (string, error),
) *cobra.Command {
	var c connection
	cmd := &cobra.Command{
		Use:   use,
		Short: short,
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			address, err := wire.ResolveAddress(args[0], cmp.Or(os.Getenv("TENSORFERRY_WORKER"), wire.DefaultWorker))
			if err != nil {
				return usage(err)
			}
			c.worker = address.Worker
			return c.with(cmd, func(ctx context.Context, conn *client.Client) error {
				result, err := ask(ctx, conn, address.String())
				if err == nil {
					fmt.Println(printable(result))
				}
				return err
			})
		},
	}
	c.addTimeout(cmd)
	return cmd
}

package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/bench"
	"github.com/tensorferry/tensorferry/internal/units"
)

func linkCommand() *cobra.Command {
	options := bench.LinkOptions{Duration: 3 * time.Second, Progress: showDoing}
	var asJSON bool
	var size string
	cmd := &cobra.Command{
		Use:   "link",
		Short: "Check and measure the link between two hosts",
		Long: `Check and measure the link between two hosts.

Run it with --listen on one host. It prints the command to run on the other.
They start workers of their own, fetch tensors from each other, compare every
byte, and both print the rates. With --transport ucx, they measure TLS too.
No pool is needed or touched. The exit status is 1 if anything failed.`,
		Example: "  tensorferry bench link --listen 10.0.0.1 --transport ucx --ucx-devices mlx5_0",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			options.Size, err = units.ParseSize(size)
			if err != nil {
				return usagef("--size: %w", err)
			}
			options.Invite = func(token string) {
				fmt.Fprintf(os.Stderr, "Run this on the other host:\n\n  %s\n\n", joinCommand(options, token))
			}
			report, err := bench.CheckLink(cmd.Context(), options)
			showDoing("")
			if err != nil {
				return benchError(cmd, err)
			}
			return show(asJSON, report, printLink)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&options.Listen, "listen", "",
		"this host's `ADDRESS` on the link; with --join, the default is the one that reaches the other host")
	flags.StringVar(&options.Join, "join", "", "the `TOKEN` that the other host printed")
	flags.StringVar(&options.Transport, "transport", "tls", "the `NAME` of the transport to check: tls or ucx")
	flags.StringSliceVar(&options.UCXDevices, "ucx-devices", nil,
		"the `DEVICES` of this host that UCX may use, as for a worker")
	flags.StringVar(&size, "size", "64MiB", "the `SIZE` of a pass, from 1MiB to 1GiB")
	flags.Var((*durationFlag)(&options.Duration), "duration", "how long this host fetches by each transport")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// joinCommand is the other host's command. It takes that host's devices to have the names of this one's.
func joinCommand(options bench.LinkOptions, token string) string {
	line := "tensorferry bench link --transport " + options.Transport
	if len(options.UCXDevices) > 0 {
		line += " --ucx-devices " + strings.Join(options.UCXDevices, ",")
	}
	return fmt.Sprintf("%s --size %s --duration %v --join %s",
		line, units.FlagSize(options.Size), options.Duration, token)
}

func printLink(report *bench.LinkReport) error {
	t := newTable()
	t.row("TRANSPORT\tFROM\tDEVICE\tTO\tDEVICE\tRDMA\tGB/S\tSPREAD\tTIMES TLS\tVERIFIED")
	for i, r := range report.Results {
		tls := report.Results[i%2] // its two directions come first
		rdma := "no"
		if r.From.RDMA && r.To.RDMA {
			rdma = "yes"
		}
		t.row("%s\t%s\t%s\t%s\t%s\t%s\t%.2f\t%.0f%%\t%.2f\t%s", r.Transport, r.From.Address, r.From.Device,
			r.To.Address, r.To.Device, rdma, r.GBps, 100*r.Spread, r.GBps/tls.GBps, units.Size(r.VerifiedBytes))
	}
	t.row("\nEvery byte arrived as it was sent, in both directions.")
	for _, warning := range report.Warnings {
		t.row("warning: %s", warning)
	}
	return t.Flush()
}

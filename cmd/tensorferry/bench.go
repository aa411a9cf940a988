package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tensorferry/tensorferry/bench"
	"github.com/tensorferry/tensorferry/client"
)

const deviceHelp = "the `DEVICE`: cpu, cuda:N, or auto for the first GPU if there is one"

func demoCommand() *cobra.Command {
	var options bench.Options
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Send tensors through two workers, verify them and print the throughput",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return benchError(cmd, bench.Demo(cmd.Context(), os.Stdout, options))
		},
	}
	cmd.Flags().StringVar(&options.Device, "device", "auto", deviceHelp)
	return cmd
}

func benchCommand() *cobra.Command {
	var options bench.Options
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure each path against the fastest plain copy",
		Long: `Measure each path against the fastest plain copy of the same bytes.

Paths:      stage   reserve, copy, stamp and free, in one process
            e2e     producer to consumer, on one worker, one pass in flight
            peer    the same through two workers
Workloads:  decode  256 x 8 KiB, scattered      kv     32 x 1 MiB
            rows    256 rows of 8 KiB           large  1 x 64 MiB
            token   1 x 8 bytes`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			options.Progress = showDoing
			report, err := bench.Run(cmd.Context(), options)
			showDoing("")
			if err != nil {
				return benchError(cmd, err)
			}
			if asJSON {
				return printJSON(report)
			}
			return printReport(report)
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	flags.BoolVar(&options.Quick, "quick", false, "take fewer and shorter rounds")
	flags.StringArrayVar(&options.Workloads, "workload", nil, "the `NAME` of a workload to run, in place of all; may be repeated")
	flags.StringVar(&options.Device, "device", "auto", deviceHelp)
	cmd.AddCommand(&cobra.Command{
		Use:    "consumer WORKER CHANNEL",
		Hidden: true,
		Args:   cobra.ExactArgs(2),
		RunE:   func(cmd *cobra.Command, args []string) error { return bench.Consume(cmd.Context(), args[0], args[1]) },
	})
	return cmd
}

func benchError(cmd *cobra.Command, err error) error {
	if err != nil && cmd.Context().Err() != nil {
		return errors.New("interrupted")
	}
	if errors.Is(err, client.ErrInvalid) {
		return usage(err)
	}
	return err
}

// showDoing keeps one line of a terminal up to date.
func showDoing(doing string) {
	if term.IsTerminal(int(os.Stderr.Fd())) {
		fmt.Fprint(os.Stderr, "\r\x1b[K", doing)
	}
}

func printReport(report *bench.Report) error {
	t, m := newTable(), report.Machine
	device := "CPU mode"
	if m.GPU != "" {
		device = fmt.Sprintf("%s %s, CUDA %s", m.GPU, m.PCIe, m.Driver)
	}
	t.row("%s, %d cores; %s; copies: %s\n", m.CPU, m.Cores, device, m.CopyPath)
	if m.Fake {
		t.row("The driver is a fake, so nothing is timed. The bytes of %d runs were verified.", len(report.Results))
		return t.Flush()
	}
	t.row("WORKLOAD\tPATH\tGB/S\tPASSES/S\tP50 US\tP99 US\tRATIO\tCEILING GB/S")
	for _, r := range report.Results {
		t.row("%s\t%s\t%.2f\t%.0f\t%.1f\t%.1f\t%.2f\t%.2f, %s", r.Workload, r.Path, r.GBps, r.PassesPerS, r.P50us, r.P99us, r.Ratio, r.CeilingGBps, r.Ceiling)
	}
	return t.Flush()
}

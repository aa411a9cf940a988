package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tensorferry/tensorferry/bench"
	"github.com/tensorferry/tensorferry/bench/soak"
	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/atomicfile"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/units"
)

func demoCommand() *cobra.Command {
	var device string
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Send tensors through two workers, verify them and print the throughput",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return benchError(cmd, bench.Demo(cmd.Context(), os.Stdout, device))
		},
	}
	cmd.Flags().StringVar(&device, "device", "auto", config.DeviceHelp)
	return cmd
}

func benchCommand() *cobra.Command {
	var options bench.Options
	var asJSON bool
	var svg string
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure each path against the fastest plain copy",
		Long: `Measure each path against the fastest plain copy of the same bytes.

Paths:      stage    reserve, copy, stamp and free, in one process
            e2e      producer to consumer, on one worker, one pass in flight
            peer     the same through two workers
            remote   the same between two hosts, on loopback, against bare TLS
            link     remote without staging: fetches of keys that are published
            remote-ucx, link-ucx   those two by UCX, against ucx_perftest
            overlap  on a GPU: stage, with two passes in flight
Workloads:  decode   256 x 8 KiB, scattered      kv     32 x 1 MiB
            rows     256 rows of 8 KiB           large  1 x 64 MiB
            token    1 x 8 bytes
            or your own: 128x16KiB, 32xBF16[4096,64], rows:64x4KiB, or a file`,
		Example: "  tensorferry bench --workload model.safetensors\n  tensorferry bench --sweep --svg throughput.svg",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			var plot *atomicfile.File
			if svg != "" {
				plot, err = atomicfile.Create(svg)
				if err != nil {
					return err
				}
				defer plot.Discard()
			}
			options.Progress = showDoing
			report, err := bench.Run(cmd.Context(), options)
			showDoing("")
			if err != nil {
				return benchError(cmd, err)
			}
			err = show(asJSON, report, printReport)
			if err != nil || plot == nil {
				return err
			}
			if err := report.WriteSVG(plot); err != nil {
				return err
			}
			return plot.Commit()
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	flags.BoolVar(&options.Quick, "quick", false, "take fewer rounds")
	flags.StringArrayVar(&options.Workloads, "workload", nil,
		"a `WORKLOAD` to run, in place of the standard ones; may be repeated")
	flags.BoolVar(&options.Sweep, "sweep", false,
		"run tensors from 256 bytes to 64 MiB, in place of the standard workloads")
	flags.BoolVar(&options.Control, "control", false,
		"with --workload or --sweep: measure the control path too (CPU mode only)")
	flags.BoolVar(&options.Remote, "remote", false, "send every workload between two hosts, and not only large")
	flags.StringArrayVar(&options.Transports, "transport", nil,
		"with --remote: the `NAME` of a transport to measure, tls (the default) or ucx; may be repeated")
	flags.IntVar(&options.Pool, "pool", 0,
		"time a pool of `N` workers that start at once (a full run in CPU mode has 200)")
	flags.StringVar(&svg, "svg", "", "plot throughput against tensor size in this `FILE`")
	flags.StringVar(&options.Device, "device", "auto", config.DeviceHelp)
	flags.StringVar(&options.CopyPath, "copy-path", "auto", config.CopyPathHelp)
	cmd.AddCommand(linkCommand(), soakCommand())
	cmd.AddCommand(roleCommand("role", bench.Serve), roleCommand(soak.PlayCommand, soak.Play))
	return cmd
}

// roleCommand is how a benchmark starts its other processes.
func roleCommand(name string, play func(context.Context, []string) error) *cobra.Command {
	return &cobra.Command{
		Use:    name + " ARGS...",
		Hidden: true,
		RunE:   func(cmd *cobra.Command, args []string) error { return play(cmd.Context(), args) },
	}
}

func benchError(cmd *cobra.Command, err error) error {
	if errors.Is(err, client.ErrInvalid) {
		err = usage(err)
	}
	return interrupted(cmd, err)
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
	t.row("WORKLOAD\tPATH\tGB/S\tSPREAD\tPASSES/S\tP50 US\tP99 US\tRATIO\tCEILING\tSPREAD\tBY")
	for _, r := range report.Results {
		t.row("%s\t%s\t%.2f\t%.0f%%\t%.0f\t%.1f\t%.1f\t%.2f\t%.2f\t%.0f%%\t%s",
			r.Workload, r.Path, r.GBps, 100*r.Spread,
			r.PassesPerS, r.P50us, r.P99us, r.Ratio, r.CeilingGBps, 100*r.CeilingSpread, r.Ceiling)
	}
	t.row("\nWORKLOAD\tBASELINE\tGB/S\tSTAGE IS")
	for _, r := range report.Results {
		for _, name := range slices.Sorted(maps.Keys(r.Baselines)) {
			t.row("%s\t%s\t%.2f\t%.2fx", r.Workload, name, r.Baselines[name], r.GBps/r.Baselines[name])
		}
	}
	t.head(len(report.Checks), "\nMEASURE\tVALUE\tTARGET\tRESULT\tFROM")
	for _, c := range report.Checks {
		bound, result := ">=", "missed"
		if c.AtMost {
			bound = "<="
		}
		if c.Met {
			result = "met"
		}
		t.row("%s\t%.2f\t%s %g\t%s\t%s", c.Name, c.Value, bound, c.Target, result, c.Detail)
	}
	if p := report.Pool; p != nil {
		t.row("\n%d workers that started at once all knew of each other after %.2f s", p.Workers, p.Seconds)
	}
	return t.Flush()
}

func soakCommand() *cobra.Command {
	options := soak.Options{Progress: showDoing}
	var asJSON bool
	var logFile string
	cmd := &cobra.Command{
		Use:   "soak",
		Short: "Check every tensor while processes are killed and links are cut",
		Long: `Check every tensor while processes are killed and links are cut.

It runs four workers of its own in CPU mode, with producers, consumers and
runners, and accounts for all that they send. The exit status is 1 if anything
was corrupted, lost without a report or leaked, or if another promise broke.

With --hosts 3 the workers are a pool, in network namespaces that the soak
makes and removes. That needs iproute2, and root or "unshare --map-root-user".`,
		Example: "  tensorferry bench soak --duration 20m --seed 7\n" +
			"  tensorferry bench soak --hosts 3 --python python3 --worker-flag=--plain-data",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if logFile != "" {
				log, err := os.Create(logFile)
				if err != nil {
					return err
				}
				defer func() { _ = log.Close() }()
				options.Log = log
			}
			report, err := soak.Run(cmd.Context(), options)
			showDoing("")
			if report == nil {
				return benchError(cmd, err)
			}
			err = benchError(cmd, errors.Join(err, show(asJSON, report, printSoak)))
			if len(report.Broken) > 0 {
				return errors.Join(fmt.Errorf("promises broke: %w", errorOfLines(report.Broken)), err)
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.DurationVar(&options.Duration, "duration", time.Minute,
		"how long faults go on; the checks after every 10s add to it")
	flags.Uint64Var(&options.Seed, "seed", 1, "the number `N` that chooses the faults and their moments")
	flags.IntVar(&options.Hosts, "hosts", 1, "run on `N` hosts: 1, or 3 with a coordinator and faults of the links")
	flags.StringVar(&options.Python, "python", "", "add Python clients and runners, run by this `PROGRAM`")
	flags.StringArrayVar(&options.WorkerFlags, "worker-flag", nil,
		"give every worker this `FLAG`, written as --name=value; may be repeated")
	flags.StringVar(&logFile, "log", "", "write the faults, the failures and the processes' logs to this `FILE`")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func printSoak(r *soak.Report) error {
	t := newTable()
	t.row("Seed %d, %.0f s: %d passes (%s) and %d faults.", r.Seed, r.Seconds, r.Passes, units.Size(r.Bytes), r.Faults)
	t.row("%d corrupted, %d lost without a report, %d bytes leaked.", r.Corrupted, r.Lost, r.LeakedBytes)
	t.row("%d redeliveries; %d views were held across a death.", r.Redelivered, r.HeldAcrossDeaths)
	t.row("Cache entries: %d put, %d matched, %d got, and %d held across a death.",
		r.Entries.Put, r.Entries.Matched, r.Entries.Got, r.Entries.HeldAcrossDeaths)
	t.row("Weights: %d loaded and %d missed. Python clients sent or received %d passes.",
		r.Weights.Loaded, r.Weights.Missed, r.PythonPasses)
	t.row("Jobs: %d attempts, %d of them by supervised runners; %d jobs had weights, and %d ran more than once.",
		r.Jobs.Attempts, r.Jobs.Supervised, r.Jobs.Prepared, r.Jobs.RanAgain)
	if r.Hosts > 1 {
		n := r.FaultsByRole["link"]
		t.row("The pool's records agree on %d jobs.", r.Jobs.Compared)
		t.row("Links: %d cut, %d one-way, %d slow and %d reset; workers saw %d end.",
			n["cut"], n["one-way"], n["slow"], n["reset"], r.LinksEnded)
	}

	t.row("\nSENT\tREFUSED\tACCEPTED\tDELIVERED\tREPORTED\tABANDONED")
	tally := func(what string, n soak.Tally) {
		t.row("%s\t%d\t%d\t%d\t%d\t%d", what, n.Refused, n.Accepted, n.Delivered, n.Reported, n.Abandoned)
	}
	tally("passes", r.Outcomes.Passes)
	tally("requests", r.Outcomes.Requests)
	tally("jobs", r.Outcomes.Jobs)

	t.row("\nFAULTS\tKILL\tSTOP\tHANG\tRESTART")
	for _, role := range slices.Sorted(maps.Keys(r.FaultsByRole)) {
		if n := r.FaultsByRole[role]; role != "link" {
			t.row("%s\t%d\t%d\t%d\t%d", role, n["kill"], n["stop"], n["hang"], n["restart"])
		}
	}

	t.row("\nWORKER\tLIVES\tMOST SPILLED\tMOST SENDS WAITING\tMOST EVICTIONS\tMOST ENTRIES ON DISK")
	for _, w := range r.Workers {
		spilled := "no spill"
		if w.Spills {
			spilled = units.Size(w.PeakSpilledBytes)
		}
		t.row("%s\t%d\t%s\t%d\t%d\t%s",
			w.Name, w.Lives, spilled, w.PeakWaitingSends, w.PeakEvictions, units.Size(w.PeakCacheDiskBytes))
	}

	const rows = 10
	t.row("\nWORKER\tAT\tMEMORY\tOPEN FILES\tJOBS")
	for _, w := range r.Workers {
		step := (len(w.Samples) + rows - 1) / rows
		for i, s := range w.Samples {
			if (len(w.Samples)-1-i)%step == 0 {
				t.row("%s\t%.0f s\t%s\t%d\t%d", w.Name, s.Seconds, units.Size(s.MemoryBytes), s.OpenFiles, s.Jobs)
			}
		}
	}
	return t.Flush()
}

package main

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/bench/soak"
	"github.com/tensorferry/tensorferry/internal/units"
)

func soakCommand() *cobra.Command {
	options := soak.Options{Progress: showDoing}
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "soak",
		Short: "Check every tensor while processes are killed, stopped and restarted",
		Long: `Check every tensor while processes are killed, stopped and restarted.

It runs four workers of its own in CPU mode, with producers, consumers and
runners, and accounts for all that they send. The exit status is 1 if anything
was corrupted, lost without a report or leaked, or if another promise broke.`,
		Example: "  tensorferry bench soak --duration 20m --seed 7",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			report, err := soak.Run(cmd.Context(), options)
			showDoing("")
			switch {
			case report == nil:
			case asJSON:
				err = errors.Join(err, printJSON(report))
			default:
				err = errors.Join(err, printSoak(report))
			}
			if err = benchError(cmd, err); report != nil && len(report.Broken) > 0 {
				return errors.Join(fmt.Errorf("promises broke: %w", errorOfLines(report.Broken)), err)
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.DurationVar(&options.Duration, "duration", time.Minute, "how long faults go on; the checks after every 10s add to it")
	flags.Uint64Var(&options.Seed, "seed", 1, "the number `N` that chooses the faults and their moments")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func printSoak(r *soak.Report) error {
	t := newTable()
	t.row("Seed %d, %.0f s: %d passes (%s) and %d faults.", r.Seed, r.Seconds, r.Passes, units.Size(r.Bytes), r.Faults)
	t.row("%d corrupted, %d lost without a report, %d bytes leaked.", r.Corrupted, r.Lost, r.LeakedBytes)
	t.row("%d redeliveries; %d views were held across a death.", r.Redelivered, r.HeldAcrossDeaths)

	t.row("\nSENT\tREFUSED\tACCEPTED\tDELIVERED\tREPORTED\tABANDONED")
	tally := func(what string, n soak.Tally) {
		t.row("%s\t%d\t%d\t%d\t%d\t%d", what, n.Refused, n.Accepted, n.Delivered, n.Reported, n.Abandoned)
	}
	tally("passes", r.Outcomes.Passes)
	tally("requests", r.Outcomes.Requests)
	tally("jobs", r.Outcomes.Jobs)

	t.row("\nFAULTS\tKILL\tSTOP\tHANG\tRESTART")
	for _, role := range slices.Sorted(maps.Keys(r.FaultsByRole)) {
		n := r.FaultsByRole[role]
		t.row("%s\t%d\t%d\t%d\t%d", role, n["kill"], n["stop"], n["hang"], n["restart"])
	}

	t.row("\nWORKER\tLIVES\tMOST SPILLED\tMOST SENDS WAITING")
	for _, w := range r.Workers {
		spilled := "no spill"
		if w.Spills {
			spilled = units.Size(w.PeakSpilledBytes)
		}
		t.row("%s\t%d\t%s\t%d", w.Name, w.Lives, spilled, w.PeakWaitingSends)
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

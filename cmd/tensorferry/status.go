package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func statusCommand() *cobra.Command {
	var c connection
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status [--worker NAME]",
		Short: "List the workers, or show one's device, arena, channels, keys and holders",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			dir, err := rundir.Open("")
			if err != nil {
				return err
			}
			defer dir.Close()
			ctx, cancel := c.bounded(cmd)
			defer cancel()
			if c.worker == "" {
				return listWorkers(ctx, dir, asJSON)
			}
			status, err := survey.One(ctx, dir, c.worker, startGrace)
			if err != nil {
				return c.explain(cmd, err)
			} else if asJSON {
				return printJSON(status)
			}
			return printStatus(status)
		},
	}
	cmd.Flags().Var((*workerFlag)(&c.worker), "worker", "the `NAME` of the worker to show")
	c.addTimeout(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func listWorkers(ctx context.Context, dir *rundir.Dir, asJSON bool) error {
	workers := survey.All(ctx, dir, survey.Patience)
	if asJSON {
		return printJSON(workers)
	} else if len(workers) == 0 {
		fmt.Println(printable("no worker is running in " + dir.Path() + "; `tensorferry up` starts them"))
		return nil
	}
	t := termtext.Table{Columns: []termtext.Column{
		{Title: "WORKER", Least: 12}, {Title: "STATE"}, {Title: "PID", Right: true, Spare: 3}, {Title: "UP", Right: true, Spare: 4},
		{Title: "DEVICE", Least: 10, Spare: 2}, {Title: "ARENA"}, {Title: "QUEUED", Right: true}, {Title: "CLIENTS", Right: true, Spare: 1}, {Title: "WARNINGS", Right: true, Spare: 5},
	}}
	for _, w := range workers {
		if !w.Serving() {
			t.Add(termtext.Text(w.Name), w.StateSpan(), termtext.Text(w.Trouble()))
			continue
		}
		queued := 0
		for _, c := range w.Channels {
			queued += c.Depth
		}
		t.Add(termtext.Text(w.Name), w.StateSpan(), termtext.Textf("%d", w.PID), termtext.Text(termtext.Age(w.UptimeSeconds)), termtext.Text(w.DeviceName()),
			termtext.Textf("%s of %s", units.Size(w.Arena.UsedBytes), units.Size(w.Arena.LimitBytes)),
			termtext.Textf("%d", queued), termtext.Textf("%d", w.Clients), termtext.Textf("%d", len(w.Warnings)))
	}
	screen := termtext.ScreenOf(os.Stdout)
	_, err := fmt.Print(termtext.Join(t.Lines(screen.Width), screen))
	return err
}

func printStatus(s *client.Status) error {
	t, size := newTable(), units.Size
	t.row("worker\t%s, pid %d, %s", s.Name, s.PID, s.State)
	if len(s.Missing) > 0 {
		t.row("missing\t%s", strings.Join(s.Missing, ", "))
	}
	if s.Fault != "" {
		t.row("fault\t%s", s.Fault)
	}
	if s.HTTP != "" {
		t.row("http\t%s", s.HTTP)
	}
	if s.Device.Kind == "" {
		return t.Flush()
	}
	t.row("device\t%s: %s", s.Device.Kind, s.Device.Name)
	if d := s.Device; d.UUID != "" {
		t.row("\t%s, %s, CUDA %s", d.UUID, size(d.MemoryBytes), d.Driver)
		if d.PCIe != "" {
			t.row("\tPCIe %s, at best %s", d.PCIe, d.MaxPCIe)
		}
		t.row("pinned\t%s, and %s not", size(d.PinnedBytes), size(d.UnpinnedBytes))
	}
	t.row("copies\t%s", s.Device.CopyPath)
	a := s.Arena
	t.row("arena\t%s used, %s lent, %s spilled; %s mapped of %s; largest free run %s",
		size(a.UsedBytes), size(a.LentBytes), size(a.SpilledBytes), size(a.CapacityBytes), size(a.LimitBytes), size(a.LargestFreeBytes))
	t.row("staged\t%d passes, %s, %d device syncs", s.PassesStaged, size(int64(s.BytesStaged)), s.DeviceSyncs)
	t.row("delivered\t%d passes, %s, %d redeliveries", s.PassesDelivered, size(int64(s.BytesDelivered)), s.Redeliveries)
	t.row("now\t%d tensors, %d clients, %d waiting sends", s.Tensors, s.Clients, s.WaitingSends)
	t.row("labels\t%v", label.Profile{Labels: s.Labels, Mandatory: s.MandatoryLabels})
	if j := s.Jobs; j != (wire.JobsStatus{Limit: j.Limit}) {
		t.row("jobs\truns %d of at most %d; owns %d pending and %d placed; %d completed, %d failed, %d cancelled, %d retries",
			j.Active, j.Limit, j.Pending, j.Placed, j.Completed, j.Failed, j.Cancelled, j.Retries)
	}
	if p := s.Pool; p != nil {
		t.row("pool\tat %s, with %d members; coordinator %s", p.Address, len(p.Members), cmp.Or(p.Coordinator, "lost"))
	}
	if len(s.Peers) > 0 {
		t.row("peers\t%s", strings.Join(s.Peers, ", "))
	}
	for _, warning := range s.Warnings {
		t.row("warning\t%s", warning)
	}
	if len(s.Channels) > 0 {
		t.row("\nCHANNEL\tWAITING\tBYTES\tOLDEST\tUNFINISHED\tCONSUMERS")
	}
	for _, c := range s.Channels {
		t.row("%s\t%d\t%s\t%.1fs\t%d\t%d", c.Name, c.Depth, size(c.Bytes), c.OldestAgeSeconds, c.Unfinished, c.Consumers)
	}
	if len(s.Keys) > 0 {
		t.row("\nKEY\tTENSORS\tBYTES\tAGE")
	}
	for _, k := range s.Keys {
		t.row("%s\t%d\t%s\t%.1fs", k.Name, k.Tensors, size(k.Bytes), k.AgeSeconds)
	}
	printRunners(t, s)
	printCache(t, s)
	if len(s.Holders) > 0 {
		t.row("\nHOLDER\tTENSORS\tBYTES\tOLDEST")
	}
	for _, h := range s.Holders {
		t.row("%s\t%d\t%s\t%.1fs", h.Name, h.Tensors, size(h.Bytes), h.AgeSeconds)
		for _, there := range h.OnPeer {
			t.row("  there, %s\t%d\t%s\t%.1fs", there.Name, there.Tensors, size(there.Bytes), there.AgeSeconds)
		}
	}
	for _, g := range s.Graphs {
		t.row("\ngraph %s: %s, %d active and %d queued requests", g.Name, readiness(g.Ready), g.Active, g.Queued)
		for _, line := range slices.Concat(g.Missing, waits(g)) {
			t.row("  %s", line)
		}
	}
	return t.Flush()
}

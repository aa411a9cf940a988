package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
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
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, _ []string) error {
			ctx, cancel := c.bounded(cmd)
			defer cancel()
			if c.worker == "" {
				return listWorkers(ctx, dir, asJSON)
			}
			status, err := survey.One(ctx, dir, c.worker)
			if err != nil {
				return c.explain(cmd, err)
			}
			return show(asJSON, status, printStatus)
		}),
	}
	c.addOptionalFlags(cmd, "to show")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func listWorkers(ctx context.Context, dir *rundir.Dir, asJSON bool) error {
	workers := survey.All(ctx, dir)
	if asJSON {
		return printJSON(workers)
	} else if len(workers) == 0 {
		fmt.Println(printable("no worker is running in " + dir.Path() + "; `tensorferry up` starts them"))
		return nil
	}
	t := termtext.Table{Columns: []termtext.Column{
		{Title: "WORKER", Least: 12}, {Title: "STATE"}, {Title: "PID", Right: true, Spare: 3},
		{Title: "UP", Right: true, Spare: 4},
		{Title: "DEVICE", Least: 10, Spare: 2}, {Title: "ARENA"}, {Title: "QUEUED", Right: true},
		{Title: "CLIENTS", Right: true, Spare: 1}, {Title: "WARNINGS", Right: true, Spare: 5},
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
		t.Add(termtext.Text(w.Name), w.StateSpan(), termtext.Textf("%d", w.PID),
			termtext.Text(termtext.Age(w.UptimeSeconds)), termtext.Text(w.DeviceName()),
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
	t.field("missing", strings.Join(s.Missing, ", "))
	t.field("fault", s.Fault)
	t.field("http", s.HTTP)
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
		size(a.UsedBytes), size(a.LentBytes), size(a.SpilledBytes), size(a.CapacityBytes), size(a.LimitBytes),
		size(a.LargestFreeBytes))
	t.row("staged\t%d passes, %s, %d device syncs", s.PassesStaged, size(int64(s.BytesStaged)), s.DeviceSyncs)
	t.row("delivered\t%d passes, %s, %d redeliveries", s.PassesDelivered, size(int64(s.BytesDelivered)), s.Redeliveries)
	t.row("now\t%d tensors, %d clients, %d waiting sends", s.Tensors, s.Clients, s.WaitingSends)
	t.row("labels\t%v", label.Profile{Labels: s.Labels, Mandatory: s.MandatoryLabels})
	if j := s.Jobs; j != (wire.JobsStatus{Limit: j.Limit}) {
		t.row("jobs\truns %d of at most %d; owns %d pending and %d placed; "+
			"%d completed, %d failed, %d cancelled, %d retries",
			j.Active, j.Limit, j.Pending, j.Placed, j.Completed, j.Failed, j.Cancelled, j.Retries)
	}
	if p := s.Pool; p != nil {
		t.row("pool\tat %s, with %d members; coordinator %s", p.Address, len(p.Members), cmp.Or(p.Coordinator, "lost"))
		for _, link := range p.Links {
			t.row("link\tto %s by %s on %s", link.Peer, link.Transport, link.Device)
		}
	}
	t.field("peers", strings.Join(s.Peers, ", "))
	for _, warning := range s.Warnings {
		t.row("warning\t%s", warning)
	}
	t.head(len(s.Channels), "\nCHANNEL\tWAITING\tBYTES\tOLDEST\tUNFINISHED\tCONSUMERS")
	for _, c := range s.Channels {
		t.row("%s\t%d\t%s\t%.1fs\t%d\t%d",
			c.Name, c.Depth, size(c.Bytes), c.OldestAgeSeconds, c.Unfinished, c.Consumers)
	}
	t.head(len(s.Keys), "\nKEY\tTENSORS\tBYTES\tAGE")
	for _, k := range s.Keys {
		t.row("%s\t%d\t%s\t%.1fs", k.Name, k.Tensors, size(k.Bytes), k.AgeSeconds)
	}
	printRunners(t, s)
	printCache(t, s)
	t.head(len(s.Holders), "\nHOLDER\tTENSORS\tBYTES\tOLDEST")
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

// printRunners is the part of a worker's status that is about jobs.
func printRunners(t table, s *client.Status) {
	t.head(len(s.Runners), "\nRUNNER\tSERVES\tJOBS\tLABELS\tSTATUS")
	for _, r := range s.Runners {
		labels := label.Profile{Labels: r.Labels, Mandatory: r.MandatoryLabels}.String()
		t.row("%s\t%s\t%d/%d\t%s\t%s", r.Name, cmp.Or(r.Channel, r.Graph, "any graph"), r.Active, r.Limit,
			cmp.Or(labels, "-"), runnerState(r.Status, r.Reason, r.DoneBytes, r.TotalBytes))
	}
}

func runnerState(status, reason string, done, total int64) string {
	if status == wire.RunnerDownloading {
		return fmt.Sprintf("%s, %s of %s", status, units.Size(done), units.Size(total))
	}
	return strings.TrimSuffix(status+": "+reason, ": ")
}

// printCache prints nothing for a worker that has had no weights and no caches.
func printCache(t table, s *client.Status) {
	c, size := s.Cache, units.Size
	if len(c.Weights)+len(c.Downloads)+len(c.Faults)+len(c.Caches) == 0 && c.Pulls+c.Borrows == 0 {
		return
	}
	t.row("\ncache: %s of %s used; weights: %d pulled, %d borrowed, %d evicted, %d corrupt",
		size(c.UsedBytes), size(c.BudgetBytes), c.Pulls, c.Borrows, c.Evictions, c.Corrupt)
	for _, fault := range c.Faults {
		t.row("  %s", fault)
	}
	t.head(len(c.Caches), "\n"+cacheTitles)
	printCacheParts(t, partsOf(s))
	t.head(len(c.Weights), "\nWEIGHTS\tBYTES\tFROM\tHELD")
	for _, w := range c.Weights {
		t.row("%s\t%s\t%s\t%t", w.Hash, size(w.Bytes), cmp.Or(w.From, "(put)"), w.Held)
	}
	t.head(len(c.Downloads), "\nDOWNLOAD\tSTATE\tFROM\tDONE\tRUNNERS")
	for _, d := range c.Downloads {
		t.row("%s\t%s\t%s\t%s of %s\t%s",
			d.Hash, d.State, cmp.Or(d.From, "-"), size(d.DoneBytes), size(d.TotalBytes), strings.Join(d.Runners, ", "))
	}
}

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

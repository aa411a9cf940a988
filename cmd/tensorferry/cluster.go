package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/units"
)

// statusView makes a command that shows a part of a pool's status, and has --json.
func statusView(use, short string, pick func(*api.Status) any, fill func(table, *api.Status)) *cobra.Command {
	var asJSON bool
	cmd := poolCommand(use, short, 0, func(ctx context.Context, pool *api.Client, _ []string) error {
		status, err := pool.Status(ctx)
		if err != nil {
			return err
		} else if asJSON {
			return printJSON(pick(status))
		}
		t := newTable()
		fill(t, status)
		return t.Flush()
	})
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func clusterCommand() *cobra.Command {
	status := statusView("status", "Show a pool's workers, devices, graphs, runners and links",
		func(s *api.Status) any { return s }, tabulatePool)
	return group("cluster", "Look at a pool, and change its shared settings",
		status, clusterEventsCommand(), clusterConfigCommand())
}

func tabulatePool(t table, s *api.Status) {
	t.row("coordinators: %s; %s so far", strings.Join(s.Coordinators, ", "), termtext.Count(s.Index, "event", "events"))
	for _, warning := range s.Warnings {
		t.row("warning: %s", warning)
	}
	var jobs []string
	for _, state := range slices.Sorted(maps.Keys(s.Jobs)) {
		jobs = append(jobs, fmt.Sprint(s.Jobs[state], " ", state))
	}
	if len(jobs) > 0 {
		t.row("jobs: %s", strings.Join(jobs, ", "))
	}
	t.row("\nWORKER\tSTATE\tADDRESS\tVERSION\tDEVICE\tARENA\tLABELS")
	for _, w := range s.Workers {
		device, arena := "-", "-"
		if w.Profile != nil {
			device, arena = w.Profile.Device, units.Size(w.Profile.ArenaBytes)
		}
		if w.Heartbeat != nil {
			arena = units.Size(w.Heartbeat.FreeBytes) + " free of " + arena
		}
		labels := strings.Join(w.Labels, ",")
		if len(w.Posts) > 0 {
			labels = w.Posts[0].String()
		}
		t.row("%s\t%s\t%s\t%s\t%s\t%s\t%s", w.Name, w.State, w.Address, w.Software, device, arena, labels)
	}
	listWorkersBehind(t, s)
	t.head(len(s.Instances), "\nGRAPH\tSTATE\tWORKERS")
	for _, i := range s.Instances {
		state := "waiting"
		if len(i.Prior) > 0 {
			state = "replacing"
		} else if i.Active {
			state = "active"
		} else if i.Deployed {
			state = "degraded"
		}
		t.row("%s\t%s\t%s", i.Name, state, strings.Join(i.Workers, ", "))
	}
	for _, i := range s.Instances {
		for _, why := range i.Unplaced {
			t.row("%s waits: %s", i.Name, why)
		}
	}
	t.head(len(s.Runners), "\nRUNNER\tWORKER\tSTATUS")
	for _, r := range s.Runners {
		t.row("%s\t%s\t%s",
			cmp.Or(r.Name, r.Graph+"."+r.Node), r.Worker, runnerState(r.Status, r.Reason, r.DoneBytes, r.TotalBytes))
	}
	t.head(len(s.Links), "\nLINK\tDATA\tTHROUGHPUT\tROUND TRIP\tJITTER")
	for _, e := range s.Links {
		speed := "-"
		if e.BytesPerSecond > 0 {
			speed = termtext.Speed(e.BytesPerSecond)
		}
		t.row("%s to %s\t%s\t%s\t%.2f ms\t%.2f ms",
			e.From, e.To, e.Protocol, speed, 1e3*e.LatencySeconds, 1e3*e.JitterSeconds)
	}
}

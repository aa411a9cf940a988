package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/units"
)

func graphPlanCommand() *cobra.Command {
	var asJSON bool
	cmd := poolCommand("plan FILE", "Show where a pool would place a graph, and why, without deploying it", 1,
		func(ctx context.Context, pool *api.Client, args []string) error {
			g, err := spec.Load(args[0])
			if err != nil {
				return err
			}
			plan, err := pool.Plan(ctx, g.Source)
			if err != nil {
				return err
			}
			err = show(asJSON, plan, printPlan)
			if err == nil && len(plan.Waits) > 0 {
				return exitStatus(1)
			}
			return err
		})
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func printPlan(plan *state.Plan) error {
	head := plan.Graph
	if plan.Replaces {
		head += ", in place of the deployed graph,"
	}
	if len(plan.Waits) > 0 {
		printList(head+" would wait:", plan.Waits)
	} else {
		printList(head+" fits:", nil)
	}
	t := newTable()
	t.head(len(plan.Places), "NODES\tLAYERS\tWORKER\tNEEDS\tLEAVES\tWHY")
	for _, p := range plan.Places {
		layers, needs := "-", "-"
		if p.Layers.Total > 0 {
			layers = fmt.Sprintf("%d to %d", p.Layers.Start, p.Layers.Stop-1)
		}
		if p.MemoryBytes > 0 {
			needs = units.Size(p.MemoryBytes)
		}
		t.row("%s\t%s\t%s\t%s\t%s\t%s",
			placeName(plan, p), layers, p.Worker, needs, units.Size(p.FreeBytes), strings.Join(p.Reasons, "; "))
	}
	return t.Flush()
}

// placeName gives a place's nodes, with its replica and its rank if those nodes have several.
func placeName(plan *state.Plan, p state.Place) string {
	var replicas, ranks bool
	for _, other := range plan.Places {
		if slices.Equal(other.Nodes, p.Nodes) {
			replicas = replicas || other.Replica > 0
			ranks = ranks || other.Rank > 0
		}
	}
	name := strings.Join(p.Nodes, ",")
	if replicas {
		name += fmt.Sprint(" replica ", p.Replica)
	}
	if ranks {
		name += fmt.Sprint(" rank ", p.Rank)
	}
	return name
}

package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wait"
)

const graphPoll = 100 * time.Millisecond

// deployToPool deploys a file, and prints what the graph lacks once its workers have had a moment to report.
func deployToPool(ctx context.Context, pool *api.Client, path, worker string, replace, untilReady bool) error {
	g, err := spec.Load(path)
	if err != nil {
		return err
	} else if err := pool.Deploy(ctx, g.Source, worker, replace); err != nil {
		return err
	}
	var waits []string
	settled := time.Now().Add(2 * survey.StartGrace)
	for {
		status, err := pool.Graph(ctx, g.Name)
		switch {
		case err != nil && len(waits) > 0:
			return fmt.Errorf("%w: %s", err, strings.Join(waits, "; "))
		case err != nil:
			return err
		case len(status.Waits) == 0:
			return printLine("deployed " + g.Name + ", which is ready")
		case !untilReady && (len(status.Unplaced) > 0 || time.Now().After(settled)):
			printList("deployed "+g.Name+", which waits:", status.Waits)
			return nil
		}
		waits = status.Waits
		wait.Sleep(ctx, graphPoll)
	}
}

func listPoolGraphs(ctx context.Context, pool *api.Client, asJSON bool) error {
	graphs, err := pool.Graphs(ctx)
	if err != nil {
		return err
	} else if asJSON {
		return printJSON(graphs)
	} else if len(graphs) == 0 {
		return printLine("no graph is deployed")
	}
	for _, g := range graphs {
		head := g.Name + ": " + readiness(len(g.Waits) == 0)
		if len(g.Workers) > 0 {
			head += ", on " + strings.Join(g.Workers, ", ")
		}
		printList(head, g.Waits)
	}
	return nil
}

func removeFromPool(ctx context.Context, pool *api.Client, args []string) error {
	if err := pool.RemoveGraph(ctx, args[0]); err != nil {
		return err
	}
	return printLine("removed " + args[0])
}

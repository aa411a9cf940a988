// Package submit is what the commands do with jobs and graphs: it finds a worker,
// gives it the work, waits for the end and writes the result.
package submit

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

const pollEvery = 20 * time.Millisecond

// Deployed asks the workers of this host. It returns each graph's status by worker, and the workers that answered.
func Deployed(ctx context.Context, dir *rundir.Dir) (graphs map[string]map[string]client.GraphStatus, up []string) {
	graphs = make(map[string]map[string]client.GraphStatus)
	for _, w := range survey.All(ctx, dir) {
		if w.Status == nil {
			continue
		}
		up = append(up, w.Name)
		for _, g := range graphsOf(w.Status) {
			if graphs[g.Name] == nil {
				graphs[g.Name] = make(map[string]client.GraphStatus)
			}
			graphs[g.Name][w.Name] = g
		}
	}
	return graphs, up
}

// FindWorker picks a worker that has the graph, or else one of the candidates that is running.
func FindWorker(ctx context.Context, dir *rundir.Dir, graph string, candidates ...string) (string, error) {
	for start := time.Now(); ; time.Sleep(pollEvery) {
		graphs, up := Deployed(ctx, dir)
		if holders := slices.Sorted(maps.Keys(graphs[graph])); len(holders) > 0 {
			candidates = graphs[graph][holders[0]].Workers
			up = holders
		}
		if i := slices.IndexFunc(candidates, func(name string) bool { return slices.Contains(up, name) }); i >= 0 {
			return candidates[i], nil
		} else if len(candidates) == 0 {
			return "", fmt.Errorf("no graph %q is deployed on the workers of this host", graph)
		} else if time.Since(start) > survey.StartGrace {
			return "",
				fmt.Errorf("none of the workers of graph %q is running: %s", graph, strings.Join(candidates, ", "))
		}
	}
}

// FindDeployer is FindWorker for a file. Any worker will do for one that gives labels.
func FindDeployer(ctx context.Context, dir *rundir.Dir, g *spec.Graph) (string, error) {
	var names, up []string
	for _, w := range g.Workers {
		names = append(names, w.Name)
	}
	for start := time.Now(); g.Vacancies() > 0; time.Sleep(pollEvery) {
		_, up = Deployed(ctx, dir)
		if len(up) > 0 {
			break
		} else if time.Since(start) > survey.StartGrace {
			return "", errors.New("no worker is running on this host")
		}
	}
	return FindWorker(ctx, dir, g.Name, append(names, up...)...)
}

// AwaitGraph waits until nothing of a graph is missing, or until enough says so.
func AwaitGraph(
	ctx context.Context, conn *client.Client, name string, enough func(*client.GraphStatus) bool,
) (missing []string, _ error) {
	for absences := 0; ; time.Sleep(pollEvery) {
		status, err := conn.Status(ctx)
		if err != nil && len(missing) > 0 {
			return nil, fmt.Errorf("%w: %s", err, strings.Join(missing, "; "))
		} else if err != nil {
			return nil, err
		}
		graphs := graphsOf(status)
		i := slices.IndexFunc(graphs, func(g client.GraphStatus) bool { return g.Name == name })
		if i < 0 {
			absences++
			if status.Pool == nil || absences > 10 { // in a pool it is on its way for a moment
				return nil, errors.New("the graph was removed")
			}
			continue
		}
		missing = graphs[i].Missing
		if len(missing) == 0 || enough(&graphs[i]) {
			return missing, nil
		}
	}
}

// graphsOf returns a worker's graphs, and then those that its pool has yet to deploy.
func graphsOf(s *client.Status) []client.GraphStatus {
	graphs := s.Graphs
	if s.Pool != nil {
		for name, why := range s.Pool.Pending {
			graphs = append(graphs, client.GraphStatus{Name: name, Workers: []string{s.Name}, Missing: why})
		}
	}
	return graphs
}

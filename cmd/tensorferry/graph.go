package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// group returns a command that only has subcommands.
func group(use, short string, subcommands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(subcommands...)
	return cmd
}

func graphCommand() *cobra.Command {
	return group("graph", "Check, draw, deploy and run graphs of model stages",
		fileCommand("check FILE", "Report a graph file's mistakes, with their lines", func(g *spec.Graph) string {
			workers := termtext.Count(len(g.Workers)+g.Vacancies(), "worker", "workers")
			if g.Vacancies() > 0 {
				workers = fmt.Sprintf("up to %s, %d of them chosen by labels", workers, g.Vacancies())
			}
			return fmt.Sprintf("graph %s is valid: %s in %s, on %s\n", g.Name, termtext.Count(len(g.Names), "node", "nodes"),
				termtext.Count(len(g.Walks), "walk", "walks"), workers)
		}),
		fileCommand("draw FILE", "Print a graph as a Mermaid flowchart", (*spec.Graph).Mermaid),
		graphRunCommand(), graphDeployCommand(), graphListCommand(), graphSubmitCommand(), graphRemoveCommand(),
	)
}

func fileCommand(use, short string, describe func(*spec.Graph) string) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Args: cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			g, err := spec.Load(args[0])
			if err == nil {
				_, err = fmt.Print(describe(g))
			}
			return err
		},
	}
}

// deployedGraphs asks the workers of this host, and returns each graph's status by worker.
func deployedGraphs(ctx context.Context) (graphs map[string]map[string]client.GraphStatus, running []string, _ error) {
	dir, err := rundir.Open("")
	if err != nil {
		return nil, nil, err
	}
	defer dir.Close()
	graphs = make(map[string]map[string]client.GraphStatus)
	for _, w := range survey.All(ctx, dir, survey.Patience) {
		if w.Status == nil {
			continue
		}
		running = append(running, w.Name)
		if w.Pool != nil {
			for name, why := range w.Pool.Pending {
				w.Graphs = append(w.Graphs, client.GraphStatus{Name: name, Workers: []string{w.Name}, Missing: why})
			}
		}
		for _, g := range w.Graphs {
			if graphs[g.Name] == nil {
				graphs[g.Name] = make(map[string]client.GraphStatus)
			}
			graphs[g.Name][w.Name] = g
		}
	}
	return graphs, running, nil
}

func (c *connection) addGraphFlags(cmd *cobra.Command) {
	cmd.Flags().Var((*workerFlag)(&c.worker), "worker", "the `NAME` of the worker to connect to (default: the graph's first that is running)")
	c.addTimeout(cmd)
}

// findWorker picks a worker that has the graph, or else one of the candidates that is running.
func (c *connection) findWorker(ctx context.Context, graph string, candidates ...string) error {
	for start := time.Now(); c.worker == ""; time.Sleep(20 * time.Millisecond) {
		graphs, running, err := deployedGraphs(ctx)
		if err != nil {
			return err
		}
		if holders := slices.Sorted(maps.Keys(graphs[graph])); len(holders) > 0 {
			candidates, running = graphs[graph][holders[0]].Workers, holders
		}
		if i := slices.IndexFunc(candidates, func(name string) bool { return slices.Contains(running, name) }); i >= 0 {
			c.worker = candidates[i]
		} else if len(candidates) == 0 {
			return fmt.Errorf("no graph %q is deployed on the workers of this host", graph)
		} else if time.Since(start) > startGrace {
			return fmt.Errorf("none of the workers of graph %q is running: %s", graph, strings.Join(candidates, ", "))
		}
	}
	return nil
}

// awaitGraph waits until nothing of a graph is missing, or until enough says so.
func awaitGraph(ctx context.Context, conn *client.Client, name string, enough func(missing []string) bool) (missing []string, _ error) {
	for vanished := 0; ; time.Sleep(20 * time.Millisecond) {
		status, err := conn.Status(ctx)
		if err != nil && len(missing) > 0 {
			return nil, fmt.Errorf("%w: %s", err, strings.Join(missing, "; "))
		} else if err != nil {
			return nil, err
		}
		i := slices.IndexFunc(status.Graphs, func(g client.GraphStatus) bool { return g.Name == name })
		if i >= 0 {
			missing = status.Graphs[i].Missing
		} else if status.Pool != nil && status.Pool.Pending[name] != nil {
			missing = status.Pool.Pending[name]
		} else if vanished++; status.Pool == nil || vanished > 10 { // in a pool it is on its way for a moment
			return nil, errors.New("the graph was removed")
		} else {
			continue
		}
		if len(missing) == 0 || enough(missing) {
			return missing, nil
		}
	}
}

func graphRemoveCommand() *cobra.Command {
	var c connection
	cmd := &cobra.Command{
		Use:   "remove GRAPH",
		Short: "Remove a graph from its workers, and fail its requests",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := c.findWorker(cmd.Context(), args[0]); err != nil {
				return err
			}
			return c.with(cmd, func(ctx context.Context, conn *client.Client) error {
				if err := conn.Undeploy(ctx, args[0]); err != nil {
					return err
				}
				for start := time.Now(); time.Since(start) < startGrace; time.Sleep(10 * time.Millisecond) {
					if graphs, _, _ := deployedGraphs(ctx); graphs[args[0]] == nil {
						break
					}
				}
				fmt.Println(printable("removed " + args[0]))
				return nil
			})
		},
	}
	c.addGraphFlags(cmd)
	return cmd
}

func graphListCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the deployed graphs, what they lack, and what their requests wait for",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			graphs, _, err := deployedGraphs(cmd.Context())
			if err != nil {
				return err
			} else if asJSON {
				return printJSON(graphs)
			} else if len(graphs) == 0 {
				fmt.Println("no graph is deployed")
			}
			for _, name := range slices.Sorted(maps.Keys(graphs)) {
				printGraph(graphs[name])
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON: each graph's status, by name and by worker")
	return cmd
}

func printGraph(byWorker map[string]client.GraphStatus) {
	workers := slices.Sorted(maps.Keys(byWorker))
	first, active, queued := byWorker[workers[0]], 0, 0
	lines := slices.Clone(first.Missing)
	for _, worker := range workers {
		g := byWorker[worker]
		active, queued = active+g.Active, queued+g.Queued
		for _, line := range waits(g) {
			lines = append(lines, "on "+worker+", "+line)
		}
	}
	head := fmt.Sprintf("%s: %s, on %s; %d active and %d queued requests", first.Name, readiness(first.Ready), strings.Join(first.Workers, ", "), active, queued)
	printList(head, lines)
}

func readiness(ready bool) string {
	if ready {
		return "ready"
	}
	return "waiting"
}

func waits(g client.GraphStatus) (lines []string) {
	for _, r := range g.Requests {
		for _, why := range r.Waiting {
			lines = append(lines, fmt.Sprintf("request %s (%s): %s", r.ID, termtext.Age(r.AgeSeconds), why))
		}
	}
	return lines
}

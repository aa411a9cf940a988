package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/submit"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// graphWorker ends the help of a graph command's --worker.
const graphWorker = "to connect to (default: the graph's first that is running)"

func graphCommand() *cobra.Command {
	return group("graph", "Check, draw, plan, deploy and run graphs of model stages",
		fileCommand("check FILE", "Report a graph file's mistakes, with their lines", func(g *spec.Graph) string {
			workers := termtext.Count(len(g.Workers)+g.Vacancies(), "worker", "workers")
			if g.Vacancies() > 0 {
				workers = fmt.Sprintf("up to %s, %d of them chosen by labels", workers, g.Vacancies())
			}
			return fmt.Sprintf("graph %s is valid: %s in %s, on %s\n",
				g.Name, termtext.Count(len(g.Names), "node", "nodes"),
				termtext.Count(len(g.Walks), "walk", "walks"), workers)
		}),
		fileCommand("draw FILE", "Print a graph as a Mermaid flowchart", (*spec.Graph).Mermaid),
		graphPlanCommand(),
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

func graphRemoveCommand() *cobra.Command {
	var c connection
	cmd := &cobra.Command{
		Use:   "remove GRAPH",
		Short: "Remove a graph from its workers, and fail its requests",
		Args:  cobra.ExactArgs(1),
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, args []string) (err error) {
			if c.worker == "" {
				c.worker, err = submit.FindWorker(cmd.Context(), dir, args[0])
			}
			if err != nil {
				return err
			}
			return c.with(cmd, func(ctx context.Context, conn *client.Client) error {
				if err := conn.Undeploy(ctx, args[0]); err != nil {
					return err
				}
				for start := time.Now(); time.Since(start) < survey.StartGrace; time.Sleep(10 * time.Millisecond) {
					if graphs, _ := submit.Deployed(ctx, dir); graphs[args[0]] == nil {
						break
					}
				}
				fmt.Println(printable("removed " + args[0]))
				return nil
			})
		}),
	}
	c.addOptionalFlags(cmd, graphWorker)
	addPoolVariant(cmd, &c, removeFromPool)
	cmd.MarkFlagsMutuallyExclusive("worker", "state", "pool")
	return cmd
}

func graphListCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the deployed graphs, what they lack, and what their requests wait for",
		Args:  cobra.NoArgs,
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, _ []string) error {
			graphs, _ := submit.Deployed(cmd.Context(), dir)
			if asJSON {
				return printJSON(graphs)
			} else if len(graphs) == 0 {
				fmt.Println("no graph is deployed")
			}
			for _, name := range slices.Sorted(maps.Keys(graphs)) {
				printGraph(graphs[name])
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON: each graph's status, by name and by worker")
	list := func(ctx context.Context, pool *api.Client, _ []string) error {
		return listPoolGraphs(ctx, pool, asJSON)
	}
	addPoolVariant(cmd, &connection{timeout: poolTimeout}, list)
	return cmd
}

func printGraph(byWorker map[string]client.GraphStatus) {
	workers := slices.Sorted(maps.Keys(byWorker))
	first := byWorker[workers[0]]
	var active, queued int
	lines := slices.Clone(first.Missing)
	for _, worker := range workers {
		g := byWorker[worker]
		active += g.Active
		queued += g.Queued
		for _, line := range waits(g) {
			lines = append(lines, "on "+worker+", "+line)
		}
	}
	head := fmt.Sprintf("%s: %s, on %s; %d active and %d queued requests",
		first.Name, readiness(first.Ready), strings.Join(first.Workers, ", "), active, queued)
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
		if used := describeUsage(r.Usage); used != "" {
			lines = append(lines, fmt.Sprintf("request %s: %s", r.ID, used))
		}
	}
	return lines
}

func graphDeployCommand() *cobra.Command {
	var c connection
	var wait, replace bool
	cmd := &cobra.Command{
		Use:   "deploy FILE",
		Short: "Give a graph to workers that are running; its commands are not run",
		Args:  cobra.ExactArgs(1),
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, args []string) error {
			g, err := spec.Load(args[0])
			if err == nil && c.worker == "" {
				c.worker, err = submit.FindDeployer(cmd.Context(), dir, g)
			}
			if err != nil {
				return err
			}
			return c.with(cmd, func(ctx context.Context, conn *client.Client) error {
				deploy := conn.Deploy
				if replace {
					deploy = conn.Replace
				}
				if err := deploy(ctx, g.Source); err != nil {
					return err
				}
				settled := time.Now().Add(survey.StartGrace / 2) // its workers have linked by then
				missing, err := submit.AwaitGraph(ctx, conn, g.Name, func(status *client.GraphStatus) bool {
					return !wait && (!status.Linking || time.Now().After(settled))
				})
				if err == nil && len(missing) == 0 {
					fmt.Printf("deployed %s, which is ready\n", g.Name)
				} else if err == nil {
					printList("deployed "+g.Name+", which waits:", missing)
				}
				return err
			})
		}),
	}
	c.addOptionalFlags(cmd, graphWorker)
	cmd.Flags().BoolVar(&wait, "wait", false, "return only when every worker and runner is there")
	cmd.Flags().BoolVar(&replace, "replace", false,
		"replace the graph of that name, which serves until this one is ready")
	addPoolVariant(cmd, &c, func(ctx context.Context, pool *api.Client, args []string) error {
		return deployToPool(ctx, pool, args[0], c.worker, replace, wait)
	})
	return cmd
}

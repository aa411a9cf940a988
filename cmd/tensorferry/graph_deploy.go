package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
)

func graphDeployCommand() *cobra.Command {
	var c connection
	var wait, replace bool
	cmd := &cobra.Command{
		Use:   "deploy FILE",
		Short: "Give a graph to workers that are running; its commands are not run",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			g, err := spec.Load(args[0])
			if err != nil {
				return err
			} else if err := c.findDeployer(cmd.Context(), g); err != nil {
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
				settled := time.Now().Add(startGrace / 2) // by when its workers have heard from each other
				missing, err := awaitGraph(ctx, conn, g.Name, func(missing []string) bool {
					return !wait && (time.Now().After(settled) || !slices.ContainsFunc(missing, passing))
				})
				if err == nil && len(missing) == 0 {
					fmt.Printf("deployed %s, which is ready\n", g.Name)
				} else if err == nil {
					printList("deployed "+g.Name+", which waits:", missing)
				}
				return err
			})
		},
	}
	c.addGraphFlags(cmd)
	cmd.Flags().BoolVar(&wait, "wait", false, "return only when every worker and runner is there")
	cmd.Flags().BoolVar(&replace, "replace", false, "replace the graph of that name, which serves until this one is ready")
	return cmd
}

// passing reports whether a graph may lack something only because it is new.
func passing(missing string) bool {
	return slices.ContainsFunc([]string{"not running", "no link", "on its way"}, func(words string) bool { return strings.Contains(missing, words) })
}

// findDeployer is findWorker for a file. Any worker will do for one that gives labels.
func (c *connection) findDeployer(ctx context.Context, g *spec.Graph) error {
	var names []string
	for _, w := range g.Workers {
		names = append(names, w.Name)
	}
	for start := time.Now(); c.worker == "" && g.Vacancies() > 0; time.Sleep(20 * time.Millisecond) {
		_, running, err := deployedGraphs(ctx)
		if err != nil {
			return err
		} else if names = append(names, running...); len(running) > 0 {
			break
		} else if time.Since(start) > startGrace {
			return errors.New("no worker is running on this host")
		}
	}
	return c.findWorker(ctx, g.Name, names...)
}

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// control is the flags of a request to one worker, or to all.
type control struct {
	worker      string
	all, asJSON bool
	timeout     time.Duration
	relayed     bool // the request can go through a worker to another
	via         string
}

func (c *control) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.Var((*workerFlag)(&c.worker), "worker", "the `NAME` of the worker; not needed if there is only one")
	flags.BoolVar(&c.all, "all", false, "every worker of this host, or through a coordinator, of the pool")
	flags.BoolVar(&c.asJSON, "json", false, "print JSON: the report, or with --all, the reports by worker")
	cmd.MarkFlagsMutuallyExclusive("worker", "all")
}

func (c *control) addDrainTimeout(cmd *cobra.Command) {
	cmd.Flags().Var((*durationFlag)(&c.timeout), "timeout",
		"how long a drain may take (default: the worker's drain-timeout)")
}

func (c *control) targets(ctx context.Context, dir *rundir.Dir) (names []string, _ error) {
	if c.worker != "" {
		return []string{c.worker}, nil
	}
	for _, w := range survey.All(ctx, dir) {
		if w.State != survey.StateDead {
			names = append(names, w.Name)
		}
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("no worker is running in %s", dir.Path())
	}
	return c.choose(names)
}

func (c *control) poolTargets(ctx context.Context, pool *api.Client) (names []string, _ error) {
	if c.worker != "" {
		return []string{c.worker}, nil
	}
	workers, err := pool.Workers(ctx)
	for _, w := range workers {
		if w.Connected() {
			names = append(names, w.Name)
		}
	}
	if len(names) == 0 {
		return nil, cmp.Or(err, errors.New("no worker is connected to the pool"))
	}
	return c.choose(names)
}

// choose returns the running workers, unless it is unclear which are meant.
func (c *control) choose(names []string) ([]string, error) {
	if len(names) > 1 && !c.all {
		return nil, usagef("give --all, or --worker and one of %s", strings.Join(names, ", "))
	}
	return names, nil
}

// reach returns the worker of this host that takes a request for the named one.
// The request itself has no deadline here, so this finds out first whether it listens.
func (c *control) reach(ctx context.Context, dir *rundir.Dir, name string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*survey.Timeout)
	defer cancel()
	if _, here := dir.Holder(name); c.relayed && c.via == "" && !here {
		if via := survey.InPool(ctx, dir, name); via != "" {
			return via, nil
		}
	}
	via := cmp.Or(c.via, name)
	_, err := survey.One(ctx, dir, via)
	return via, err
}

// request asks the chosen workers at once. tell words a report, or says why it is a failure.
func request[R any](
	ctx context.Context, dir *rundir.Dir, c *control,
	ask func(via, name string) (*R, error), tell func(*R) (string, error),
) error {
	names, err := c.targets(ctx, dir)
	if err != nil {
		return err
	}
	return askAll(c, names, func(name string) (*R, error) {
		via, err := c.reach(ctx, dir, name)
		if err != nil {
			return nil, err
		}
		return ask(via, name)
	}, tell)
}

// addPoolRequest gives a command the variant of request that goes through a coordinator.
func addPoolRequest[R any](
	cmd *cobra.Command, c *control,
	ask func(ctx context.Context, pool *api.Client, name string) (*R, error), tell func(*R) (string, error),
) {
	addPoolVariant(cmd, new(connection), func(ctx context.Context, pool *api.Client, _ []string) error {
		names, err := c.poolTargets(ctx, pool)
		if err != nil {
			return err
		}
		return askAll(c, names, func(name string) (*R, error) { return ask(ctx, pool, name) }, tell)
	})
}

func askAll[R any](
	c *control, names []string, ask func(string) (*R, error), tell func(*R) (string, error),
) (err error) {
	reports, failures := make([]*R, len(names)), make([]error, len(names))
	var asking sync.WaitGroup
	for i, name := range names {
		asking.Go(func() { reports[i], failures[i] = ask(name) })
	}
	asking.Wait()
	byName := make(map[string]*R)
	for i, name := range names {
		if reports[i] == nil {
			continue
		}
		byName[name] = reports[i]
		if text, err := tell(reports[i]); err != nil {
			failures[i] = fmt.Errorf("worker %q: %w", name, err)
		} else if !c.asJSON {
			fmt.Println(printable(name + ": " + text))
		}
	}
	if c.asJSON && c.all {
		err = printJSON(byName)
	} else if c.asJSON && reports[0] != nil {
		err = printJSON(reports[0])
	}
	return errors.Join(append(failures, err)...)
}

func drainCommand() *cobra.Command {
	var c control
	cmd := &cobra.Command{
		Use:   "drain [--worker NAME | --all]",
		Short: "Have a worker refuse new passes, deliver those it has, and exit",
		Args:  cobra.NoArgs,
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, _ []string) error {
			return request(cmd.Context(), dir, &c, func(_, name string) (*wire.DrainReport, error) {
				return admin.Drain(cmd.Context(), dir, name, c.timeout)
			}, tellDrain)
		}),
	}
	c.addFlags(cmd)
	c.addDrainTimeout(cmd)
	addPoolRequest(cmd, &c, func(ctx context.Context, pool *api.Client, name string) (*wire.DrainReport, error) {
		return pool.Drain(ctx, name, c.timeout)
	}, tellDrain)
	return cmd
}

func tellDrain(r *wire.DrainReport) (string, error) {
	text := "drained in " + termtext.Age(r.Seconds)
	if r.KeyCount > 0 {
		text += "; " + termtext.Count(r.KeyCount, "key", "keys") + " went with it"
	}
	return text, r.Err()
}

func reloadCommand() *cobra.Command {
	c := control{relayed: true}
	var drain bool
	cmd := &cobra.Command{
		Use:   "reload [--worker NAME [--via NAME] | --all]",
		Short: "Have a worker read its configuration again",
		Long: `Have a worker read its configuration again, and print its report.

A worker elsewhere in the pool is reached through one of this host, or with --pool
or --state through a coordinator.`,
		Args: cobra.NoArgs,
		PreRunE: func(*cobra.Command, []string) error {
			if c.timeout != 0 && !drain {
				return usagef("--timeout needs --drain")
			} else if c.via != "" && c.worker == "" {
				return usagef("--via needs --worker")
			}
			return nil
		},
		RunE: inRunDir(func(cmd *cobra.Command, dir *rundir.Dir, _ []string) error {
			return request(cmd.Context(), dir, &c, func(via, name string) (*wire.ReloadReport, error) {
				return admin.Reload(cmd.Context(), dir, via, name, drain, c.timeout)
			}, tellReload)
		}),
	}
	c.addFlags(cmd)
	c.addDrainTimeout(cmd)
	cmd.Flags().Var((*workerFlag)(&c.via), "via",
		"the `NAME` of the worker of this host to go through (default: one that is in a pool)")
	cmd.Flags().BoolVar(&drain, "drain", false, "hold new passes back, and let those in flight end first")
	addPoolRequest(cmd, &c, func(ctx context.Context, pool *api.Client, name string) (*wire.ReloadReport, error) {
		return pool.Reload(ctx, name, drain, c.timeout)
	}, tellReload)
	cmd.MarkFlagsMutuallyExclusive("via", "state", "pool")
	return cmd
}

func tellReload(r *wire.ReloadReport) (string, error) {
	if !r.OK {
		return "", fmt.Errorf("kept the old configuration: %w", errorOfLines(r.Errors))
	}
	text := "changed " + cmp.Or(strings.Join(r.Changed, ", "), "nothing")
	if len(r.Restart) > 0 {
		text += "; a restart is needed for " + strings.Join(r.Restart, ", ")
	}
	return text, nil
}

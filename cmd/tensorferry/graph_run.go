package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/cuda/gpu"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/proc/launch"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// nagEvery is how often a wait for runners says what it waits for.
const nagEvery = 10 * time.Second

type graphRun struct {
	requests
	*settings
	graph  *spec.Graph
	folder string
}

func graphRunCommand() *cobra.Command {
	var c connection
	var r graphRun
	cmd := &cobra.Command{
		Use:     "run FILE --input FILE -o FILE",
		Short:   "Start a graph's workers and runners, run a request, and clean up",
		Example: "  tensorferry graph run graph.yaml --input in.safetensors -o out.safetensors",
		Args:    cobra.ExactArgs(1),
	}
	r.addFlags(cmd)
	cmd.Flags().Var((*durationFlag)(&c.timeout), "timeout", "how long all of it may take (default: for ever)")
	flags := config.RegisterOnly(cmd.Flags(), "device", "arena", "segment")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		defer r.close()
		if r.graph, err = spec.Load(args[0]); err != nil {
			return err
		} else if r.graph, err = r.graph.Standalone(); err != nil {
			return err
		} else if r.folder, err = filepath.Abs(filepath.Dir(args[0])); err != nil {
			return err
		} else if r.settings, err = loadSettings(flags, nil); err != nil {
			return err
		}
		err = r.check()
		if err == nil {
			err = r.open(cmd.Context(), &c)
		}
		if err != nil {
			return c.explain(cmd, err)
		}
		ctx, cancel := c.bounded(cmd)
		defer cancel()
		ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP)
		defer stop()
		return c.explain(cmd, r.withWorkers(ctx))
	}
	return cmd
}

// withWorkers uses a runtime directory of its own, so that it meets no other worker.
func (r *graphRun) withWorkers(ctx context.Context) error {
	path, err := os.MkdirTemp("", "tensorferry-run")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(path) }()
	dir, err := rundir.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	args := r.flags.Args()
	if r.Device != "auto" {
		args = append(args, "--device="+r.Device)
	}
	gpus, err := gpu.List()
	if err != nil && r.Device == "auto" {
		r.log.Warn("no GPU, so running in CPU mode", "cause", err)
	}
	fleet, err := launch.Start(dir, launch.ForGraph(r.graph, r.folder, len(gpus), args), []string{"--log-level=warn", "--http=", "--listen=", "--join=", "--join-file="}, r.log)
	if err != nil {
		return err
	}
	select {
	case <-fleet.Ready():
		err = r.withRunners(ctx, dir)
	case <-fleet.Done():
	case <-ctx.Done():
		err = ctx.Err()
	}
	fleet.Stop(syscall.SIGINT)
	return errors.Join(err, fleet.Wait())
}

func (r *graphRun) withRunners(ctx context.Context, dir *rundir.Dir) error {
	conn, err := client.Dialer{Dir: dir.Path(), Name: "tensorferry graph run"}.Dial(ctx, r.graph.Workers[0].Name)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.Deploy(ctx, r.graph.Source); err != nil {
		return err
	}
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	runners, err := launch.StartRunners(r.graph, r.folder, dir, fail)
	if nagged := time.Now(); err == nil {
		_, err = awaitGraph(running, conn, r.graph.Name, func(missing []string) bool {
			if time.Since(nagged) > nagEvery {
				nagged = time.Now()
				r.log.Info("waiting for runners", "missing", strings.Join(missing, "; "))
			}
			return false
		})
	}
	if err == nil {
		err = r.run(running, conn, r.graph.Name)
	}
	if errors.Is(err, context.Canceled) && ctx.Err() == nil {
		err = context.Cause(running)
	}
	var patience time.Duration
	if err == nil && conn.Undeploy(ctx, r.graph.Name) == nil {
		patience = 5 * time.Second // a runner returns when its graph is removed
	}
	runners.Stop(patience)
	return err
}

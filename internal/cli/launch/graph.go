package launch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/cuda/gpu"
	"github.com/tensorferry/tensorferry/internal/cli/submit"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// reportEvery is how often a wait for runners says what it waits for.
const reportEvery = 10 * time.Second

// GraphRun runs a graph on workers and runners of its own.
type GraphRun struct {
	Device string
	Flags  *config.Flags
	Log    *slog.Logger
	Graph  *spec.Graph
	Folder string // in which the graph's commands run
}

// LoadGraph reads a graph file, and places all of it on this host.
func LoadGraph(path string) (*GraphRun, error) {
	g, err := spec.Load(path)
	if err != nil {
		return nil, err
	}
	g, err = g.Standalone()
	if err != nil {
		return nil, err
	}
	folder, err := filepath.Abs(filepath.Dir(path))
	return &GraphRun{Graph: g, Folder: folder}, err
}

// Run calls use once the graph is ready, and then stops all that it has started.
// It has a runtime directory of its own, so that it meets no other worker.
func (r *GraphRun) Run(ctx context.Context, use func(context.Context, *client.Client) error) error {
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
	args := []string{"--log-level=warn", "--http=", "--listen=", "--join=", "--join-file="}
	f, err := startFleet(dir, r.plan(), args, r.Log)
	if err != nil {
		return err
	}
	select {
	case <-f.ready:
		err = r.withRunners(ctx, dir, use)
	case <-f.done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	f.stop(syscall.SIGINT)
	return errors.Join(err, f.wait())
}

// plan gives the workers the GPUs in turn, unless the file or the settings say otherwise.
func (r *GraphRun) plan() (workers []worker) {
	args := r.Flags.Args()
	gpus, err := gpu.List()
	if r.Device != "auto" {
		args = append(args, "--device="+r.Device)
	} else if err != nil {
		r.Log.Warn("no GPU, so running in CPU mode", "cause", err)
	}
	for i, w := range r.Graph.Workers {
		device := "--device=cpu"
		if len(gpus) > 0 {
			device = fmt.Sprint("--device=cuda:", i%len(gpus))
		}
		flags := append([]string{device}, w.Flags...)
		if filepath.IsAbs(w.Spill) {
			flags = append(flags, "--spill="+w.Spill)
		} else if w.Spill != "" {
			flags = append(flags, "--spill="+filepath.Join(r.Folder, w.Spill))
		}
		workers = append(workers, worker{name: w.Name, args: append(flags, args...)})
	}
	return workers
}

func (r *GraphRun) withRunners(
	ctx context.Context, dir *rundir.Dir, use func(context.Context, *client.Client) error,
) error {
	conn, err := client.Dialer{Dir: dir.Path(), Name: "tensorferry graph run"}.Dial(ctx, r.Graph.Workers[0].Name)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.Deploy(ctx, r.Graph.Source); err != nil {
		return err
	}
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	runners, err := startRunners(r.Graph, r.Folder, dir, fail)
	if err == nil {
		reported := time.Now()
		_, err = submit.AwaitGraph(running, conn, r.Graph.Name, func(g *client.GraphStatus) bool {
			if time.Since(reported) > reportEvery {
				reported = time.Now()
				r.Log.Info("waiting for runners", "missing", strings.Join(g.Missing, "; "))
			}
			return false
		})
	}
	if err == nil {
		err = use(running, conn)
	}
	if errors.Is(err, context.Canceled) && ctx.Err() == nil {
		err = context.Cause(running)
	}
	var grace time.Duration
	if err == nil && conn.Undeploy(ctx, r.Graph.Name) == nil {
		grace = 5 * time.Second // a runner returns when its graph is removed
	}
	stopRunners(runners, grace)
	return err
}

// startRunners runs each stage's command in folder, once for each of its workers,
// for the nodes that no earlier stage has a runner for there.
// It calls failed when one ends. Stop the runners even if it returns an error.
func startRunners(g *spec.Graph, folder string, dir *rundir.Dir, failed func(error)) ([]*proc.Process, error) {
	var runners []*proc.Process
	served := make(map[spec.WorkerID][]string)
	for _, stage := range g.Stages {
		nodes := g.NodesOf(stage)
		if len(stage.Command) == 0 {
			return runners, fmt.Errorf("the placement of %s has no command", strings.Join(nodes, ", "))
		}
		path, err := proc.Find(stage.Command[0], folder)
		if err != nil {
			return runners, err
		}
		for _, id := range slices.Concat(stage.Replicas...) {
			worker := g.Workers[id].Name
			own := slices.DeleteFunc(slices.Clone(nodes), func(n string) bool { return slices.Contains(served[id], n) })
			if len(own) == 0 {
				continue
			}
			served[id] = append(served[id], own...)
			p, err := proc.Start(proc.Spec{
				Path: path, Args: stage.Command[1:], Dir: folder, Stdout: os.Stderr, Stderr: os.Stderr, Tree: true,
				Env: append(proc.Environ(dir.Path()), "TENSORFERRY_GRAPH="+g.Name,
					"TENSORFERRY_WORKER="+worker, "TENSORFERRY_NODES="+strings.Join(own, ",")),
			})
			if err != nil {
				return runners, err
			}
			runners = append(runners, p)
			go func() {
				failed(fmt.Errorf("the runner of %s on worker %q ended: %v", strings.Join(own, ", "), worker, p.Wait()))
			}()
		}
	}
	return runners, nil
}

// stopRunners gives the runners some time to end by themselves, and then ends them.
func stopRunners(runners []*proc.Process, grace time.Duration) {
	for _, p := range runners {
		defer time.AfterFunc(grace, func() { p.Signal(syscall.SIGTERM) }).Stop()
		defer time.AfterFunc(grace+2*time.Second, func() { p.Signal(syscall.SIGKILL) }).Stop()
	}
	for _, p := range runners {
		p.Wait()
	}
}

package launch

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/internal/graph/spec"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// ForGraph plans a graph's workers. Unless the file or args say otherwise, they take the GPUs in turn.
func ForGraph(g *spec.Graph, folder string, gpus int, args []string) (workers []Worker) {
	for i, w := range g.Workers {
		device := "--device=cpu"
		if gpus > 0 {
			device = fmt.Sprint("--device=cuda:", i%gpus)
		}
		flags := append([]string{device}, w.Flags...)
		if filepath.IsAbs(w.Spill) {
			flags = append(flags, "--spill="+w.Spill)
		} else if w.Spill != "" {
			flags = append(flags, "--spill="+filepath.Join(folder, w.Spill))
		}
		workers = append(workers, Worker{Name: w.Name, Args: append(flags, args...)})
	}
	return workers
}

// Runners is the processes of a graph file's commands.
type Runners []*proc.Process

// StartRunners runs each stage's command in folder, once for each of its workers,
// for the nodes that no earlier stage has a runner for there.
// It calls failed when one ends. Stop the runners even if it returns an error.
func StartRunners(g *spec.Graph, folder string, dir *rundir.Dir, failed func(error)) (runners Runners, _ error) {
	served := make(map[[2]string]bool) // worker and node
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
			nodes := slices.DeleteFunc(slices.Clone(nodes), func(node string) bool { return served[[2]string{worker, node}] })
			if len(nodes) == 0 {
				continue
			}
			for _, node := range nodes {
				served[[2]string{worker, node}] = true
			}
			p, err := proc.Start(proc.Spec{
				Path: path, Args: stage.Command[1:], Dir: folder, Stdout: os.Stderr, Stderr: os.Stderr, Tree: true,
				Env: append(Environ(dir),
					"TENSORFERRY_GRAPH="+g.Name, "TENSORFERRY_WORKER="+worker, "TENSORFERRY_NODES="+strings.Join(nodes, ",")),
			})
			if err != nil {
				return runners, err
			}
			runners = append(runners, p)
			go func() {
				failed(fmt.Errorf("the runner of %s on worker %q ended: %v", strings.Join(nodes, ", "), worker, p.Wait()))
			}()
		}
	}
	return runners, nil
}

// Stop gives the runners some time to end by themselves, and then ends them.
func (runners Runners) Stop(patience time.Duration) {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		for _, p := range runners {
			select {
			case <-p.Done():
			case <-ctx.Done():
				p.Signal(signal)
			}
		}
		cancel()
		patience = 2 * time.Second
	}
	for _, p := range runners {
		p.Wait()
	}
}

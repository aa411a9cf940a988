package worker

import (
	"cmp"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/jobs/runners"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Runner is a command that the worker starts when it has work for it. Its fields
// are those of `runners` in docs/guides/jobs.md.
type Runner = runners.Spec

// demand carries core.Config.Wake to those who start runners.
type demand struct{ processes, graphs chan struct{} }

func (d demand) wake() {
	wait.Wake(d.processes)
	wait.Wake(d.graphs)
}

func (w *Worker) prepareRunners(config Config) error {
	device := "cpu"
	if w.device.Info().Kind != "cpu" {
		device = "cuda:" + cmp.Or(strings.TrimPrefix(strings.TrimPrefix(config.Device, "auto"), "cuda:"), "0")
	}
	w.runners = runners.New(runners.Config{
		Worker: w.name, Env: append(proc.Environ(w.dir.Path()), "TENSORFERRY_DEVICE="+device),
		Jobs: w.jobs, PlacedNodes: w.graphs.PlacedNodes, Downloads: w.weights.Downloads,
		Profile: func() label.Profile { return *w.profile.Load() }, Log: w.log, Events: w.events,
		Wake: w.demand.processes,
	})
	return w.runners.Configure(config.Runners)
}

func (w *Worker) runnerStatus() []wire.RunnerStatus {
	return append(w.jobs.Unsupervised(), w.runners.Status()...)
}

// serveGraphJobs connects only once there is such a job.
func (w *Worker) serveGraphJobs(config Config) {
	jobs := runners.GraphJobs{Dir: w.dir.Path(), Worker: w.name, Arena: config.Arena, Spill: config.Spill}
	for {
		select {
		case <-w.closing.Done():
			return
		case <-w.demand.graphs:
		}
		for w.closing.Err() == nil && w.jobs.JobsOf(wire.GraphJobs) > 0 {
			err := jobs.Serve(w.closing)
			if w.closing.Err() == nil {
				w.log.Warn("cannot run jobs for graphs", "cause", err)
				time.Sleep(100 * time.Millisecond)
			}
		}
	}
}

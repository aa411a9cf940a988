package worker

import (
	"context"
	"time"

	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/pool/agent"
)

// newAgent returns what carries out the commands of the pool's API.
func (w *Worker) newAgent(config Config) *agent.Agent {
	return agent.New(agent.Config{
		Name: w.name, Life: router.Prefix(w.name, w.generation), Dir: w.dir.Path(),
		Arena: config.Arena, Spill: config.Spill, Check: router.CheckOrder, End: w.end,
		Admit: func() error { return w.admit(w.name) },
		Drain: func(timeout time.Duration) DrainReport { return w.drain(context.Background(), timeout) },
		Reload: func(drain bool, timeout time.Duration) ReloadReport {
			return w.reload(context.Background(), drain, timeout)
		},
	})
}

package worker

import (
	"context"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// ReloadReport is what `tensorferry reload --json` prints.
type ReloadReport = wire.ReloadReport

// Reload calls Config.Reload, after any other reload has ended. With drain, the
// new configuration takes effect only once the passes of the worker's clients
// have ended, and their new sends wait meanwhile. If that takes longer than ctx
// or Config.DrainTimeout allows, the old configuration stays.
func (w *Worker) Reload(ctx context.Context, drain bool) ReloadReport {
	return w.reload(ctx, drain, 0)
}

func (w *Worker) reload(ctx context.Context, drain bool, timeout time.Duration) ReloadReport {
	w.reloading.Lock()
	defer w.reloading.Unlock()
	if w.load == nil {
		why := fmt.Sprintf("worker %q is embedded in a program that does not reload it", w.name)
		return ReloadReport{Version: 1, Errors: []string{why}}
	}
	return w.load(func(config Config) error {
		config, err := config.withDefaults()
		if err != nil {
			return err
		}
		if !w.enter() {
			return w.errClosed()
		}
		defer w.running.Done()
		if drain {
			w.core.Pause()
			defer w.core.Resume()
			var own int
			drained := func() bool {
				own, _ = w.core.Unfinished()
				return own == 0
			}
			if !w.await(ctx, timeout, drained) {
				return fmt.Errorf("the drain before the reload timed out with %d passes unfinished", own)
			}
		}
		if err := w.runners.Configure(config.Runners); err != nil {
			return err
		}
		w.core.SetChannelLimit(config.ChannelLimit)
		w.weights.SetBudget(config.Cache)
		w.caches.SetBudget(config.Cache)
		w.profile.Store(new(profileOf(w.device, config)))
		w.jobs.SetLimits(*w.profile.Load(), config.MaxJobs)
		w.drainTimeout.Store(int64(config.DrainTimeout))
		return nil
	})
}

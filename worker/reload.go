package worker

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// ReloadReport is what `tensorferry reload --json` prints.
type ReloadReport = wire.ReloadReport

// reloads is what changes a running worker's settings.
type reloads struct {
	sync.Mutex // they take turns
	load       func(apply func(Config) error) ReloadReport
	share      func(settings map[string]string, apply func(Config) error) ([]string, error)
	maxJobs    int // in force
}

// Reload calls Config.Reload, after any other reload has ended. With drain, the
// new configuration takes effect only once the passes of the worker's clients
// have ended, and their new sends wait meanwhile. If that takes longer than ctx
// or Config.DrainTimeout allows, the old configuration stays.
func (w *Worker) Reload(ctx context.Context, drain bool) ReloadReport {
	return w.reload(ctx, drain, 0)
}

func (w *Worker) reload(ctx context.Context, drain bool, timeout time.Duration) ReloadReport {
	w.reloads.Lock()
	defer w.reloads.Unlock()
	if w.reloads.load == nil {
		why := fmt.Sprintf("worker %q is embedded in a program that does not reload it", w.name)
		return ReloadReport{Version: 1, Errors: []string{why}}
	}
	report := w.reloads.load(func(config Config) error { return w.reloads.apply(ctx, w, config, drain, timeout) })
	if report.OK && w.pool != nil {
		w.pool.ReapplySettings()
	}
	return report
}

// ApplySettings puts a pool's shared settings in force, in turn with the reloads.
func (m *membership) ApplySettings(settings map[string]string) (overridden []string, _ error) {
	w := m.w
	w.reloads.Lock()
	defer w.reloads.Unlock()
	if w.reloads.share == nil && len(settings) > 0 {
		return nil, fmt.Errorf("worker %q is embedded in a program that takes no shared settings", w.name)
	} else if w.reloads.share == nil {
		return nil, nil
	}
	return w.reloads.share(settings, func(c Config) error { return w.reloads.apply(w.closing, w, c, false, 0) })
}

// apply takes over the settings that can change while the worker runs, or fails and changes nothing.
func (r *reloads) apply(ctx context.Context, w *Worker, config Config, drain bool, timeout time.Duration) error {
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
	if config.MaxJobs != r.maxJobs {
		r.maxJobs = config.MaxJobs
		limit := strconv.Itoa(config.MaxJobs)
		detail := events.Say("the limit on jobs at once is now "+limit, "max_jobs", limit)
		w.events.Note(wire.KindNodeRequestCapacityChanged, detail)
	}
	w.drainTimeout.Store(int64(config.DrainTimeout))
	return nil
}

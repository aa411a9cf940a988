// Package bench measures tensorferry against the fastest plain copy of the same
// bytes, and runs the demo. docs/performance.md gives the method.
//
// It serves the commands `tensorferry bench` and `tensorferry demo`, and starts
// that program again for its workers and consumers.
package bench

import (
	"context"
	"fmt"
	"time"
)

// Options selects what to measure. The zero value measures everything.
type Options struct {
	// Program is the path of the tensorferry binary: by default, this process's.
	Program string
	// Device is as for a worker.
	Device string
	// Workloads lists names: decode, rows, kv, large and token.
	Workloads []string
	// Quick takes fewer and shorter rounds.
	Quick bool
	// Progress, if not nil, is told what is being done.
	Progress func(doing string)
}

// Report is what `tensorferry bench --json` prints.
type Report struct {
	Machine Machine  `json:"machine"`
	Results []Result `json:"results"`
}

// Result is one workload on one path. Rates are medians over the rounds.
type Result struct {
	Workload    string  `json:"workload"`
	Path        string  `json:"path"`
	GBps        float64 `json:"gbps"` // 10^9 bytes a second
	PassesPerS  float64 `json:"passes_per_s"`
	P50us       float64 `json:"p50_us"`
	P99us       float64 `json:"p99_us"`
	CeilingGBps float64 `json:"ceiling_gbps"`
	Ceiling     string  `json:"ceiling"` // the method that was fastest
	Ratio       float64 `json:"ratio"`
}

// Run measures the workloads, and checks the bytes that each path moves.
func Run(ctx context.Context, options Options) (*Report, error) {
	workloads, err := chooseWorkloads(options.Workloads, rotation)
	if err != nil {
		return nil, err
	}
	if options.Progress == nil {
		options.Progress = func(string) {}
	}
	options.Progress("starting workers")
	report, start := new(Report), time.Now()
	err = withRig(ctx, options, arenaFor(workloads), func(ctx context.Context, r *rig) error {
		report.Machine = describeMachine(r.device.Info())
		b, err := newBench(ctx, r, options)
		if err != nil {
			return err
		}
		for i, w := range workloads {
			if options.Quick {
				b.patience = (quickTime - time.Since(start)) / time.Duration((len(workloads)-i)*len(b.paths))
			}
			results, err := b.measure(ctx, w)
			if err != nil {
				return fmt.Errorf("workload %s: %w", w.name, err)
			}
			report.Results = append(report.Results, results...)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	if report.Machine.Fake {
		for i, result := range report.Results {
			report.Results[i] = Result{Workload: result.Workload, Path: result.Path}
		}
	}
	return report, nil
}

// quickTime is what a quick run aims to end within, on however slow a machine.
const quickTime = 20 * time.Second

type bench struct {
	*rig
	progress func(string)
	rounds   int
	round    time.Duration // the least that one lasts
	patience time.Duration // after this long, a path gets no more rounds
	pool     *pool
	ceiling  *ceiling
	paths    []path
}

func newBench(ctx context.Context, r *rig, options Options) (b *bench, err error) {
	b = &bench{rig: r, progress: options.Progress, rounds: 21, round: 60 * time.Millisecond, patience: time.Minute}
	if options.Quick {
		b.rounds, b.round = 9, 20*time.Millisecond
	}
	if describeMachine(r.device.Info()).Fake {
		b.rounds, b.round = 1, 0
	}
	if b.pool, err = newPool(r, rotation); err != nil {
		return nil, err
	}
	if b.ceiling, err = newCeiling(r, b.pool); err != nil {
		return nil, err
	}
	stage, err := newStagePath(ctx, r, b.pool)
	if err != nil {
		return nil, err
	}
	e2e, err := newChannelPath(r, b.pool, "e2e", r.a)
	if err != nil {
		return nil, err
	}
	peer, err := newChannelPath(r, b.pool, "peer", "b")
	b.paths = []path{stage, e2e, peer}
	return b, err
}

// measure takes turns between the ceiling's methods and one path, so that what
// disturbs the machine disturbs both.
func (b *bench) measure(ctx context.Context, w workload) (results []Result, err error) {
	methods := b.ceiling.methods(w)
	for _, p := range b.paths {
		b.progress(w.name + " " + p.name())
		if err := p.begin(ctx, w); err != nil {
			return nil, err
		}
		ours, ceilings := series{}, make([]series, len(methods))
		for round, start := 0, time.Now(); round <= b.rounds && (round < 3 || time.Since(start) < b.patience); round++ {
			for i, m := range methods {
				if err := ceilings[i].run(ctx, b.round/2, m.rotate); err != nil {
					return nil, err
				}
			}
			if err := ours.run(ctx, b.round, p.rotate); err != nil {
				return nil, err
			}
			if round == 0 { // it filled the arena and made the mappings
				ours, ceilings = series{}, make([]series, len(methods))
				if _, err := p.latencies(ctx); err != nil {
					return nil, err
				}
			}
		}
		latencies, err := p.latencies(ctx)
		if err == nil {
			err = p.end(ctx)
		}
		if err != nil {
			return nil, err
		}
		results = append(results, summarise(w, p.name(), ours, latencies, methods, ceilings))
	}
	return results, nil
}

func summarise(w workload, path string, ours series, latencies []float64, methods []method, ceilings []series) Result {
	gigabytes := float64(w.bytes()) / 1e9
	r := Result{Workload: w.name, Path: path, PassesPerS: quantile(ours, 0.5), P50us: quantile(latencies, 0.5), P99us: quantile(latencies, 0.99)}
	r.GBps = r.PassesPerS * gigabytes
	for i, m := range methods {
		if rate := quantile(ceilings[i], 0.5) * gigabytes; rate > r.CeilingGBps {
			r.CeilingGBps, r.Ceiling = rate, m.name
		}
	}
	r.Ratio = r.GBps / r.CeilingGBps
	return r
}

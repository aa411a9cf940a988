// Package bench measures tensorferry against the fastest plain copy of the same
// bytes, and runs the demo. docs/performance.md gives the method.
//
// It serves the commands `tensorferry bench` and `tensorferry demo`, and starts
// the running program again for its workers and consumers. So it is of no use
// to another program, and exports only what those commands need.
package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Options selects what to measure. The zero value measures everything.
type Options struct {
	// Device and CopyPath are as for a worker.
	Device, CopyPath string
	// Workloads lists what to send, in place of the standard workloads: their
	// names, "COUNTxSIZE", "COUNTxDTYPE[SHAPE]", either of those after "rows:",
	// or paths of safetensors files.
	Workloads []string
	// Sweep adds workloads whose tensors grow from 256 bytes to 64 MiB.
	Sweep bool
	// Control measures the control path too, as an empty Workloads does in CPU
	// mode. On a GPU it is an error.
	Control bool
	// Remote sends every workload between two hosts too, on loopback. Without it
	// only "large" is, and only in CPU mode.
	Remote bool
	// Transports lists what carries bytes between the two hosts: "tls", the default, and "ucx".
	Transports []string
	// Pool is how many workers to start at once, to time their joining.
	Pool int
	// Quick takes fewer rounds.
	Quick bool
	// Progress, if not nil, is told what is being done.
	Progress func(doing string)
}

// quickTime is what a quick run aims to end within, on however slow a machine.
const quickTime = 20 * time.Second

// Run measures the workloads, and checks the bytes that each path moves.
func Run(ctx context.Context, options Options) (*Report, error) {
	if options.Pool < 0 || options.Pool > maxPool {
		return nil, wire.Errorf(wire.Invalid, "the pool must have at most %d workers, not %d", maxPool, options.Pool)
	}
	transports, err := chooseTransports(options.Transports)
	if err != nil {
		return nil, err
	}
	if len(options.Transports) > 0 && !options.Remote {
		return nil, wire.Errorf(wire.Invalid, "a transport is for the paths between hosts: add --remote")
	}
	options.Transports = transports
	if options.Sweep {
		options.Workloads = slices.Concat(options.Workloads, sweepNames())
	}
	everything := len(options.Workloads) == 0
	if everything {
		options.Workloads = standardNames
	}
	b := &bench{start: time.Now(), report: &Report{Checks: []Check{}}}
	err = withRig(ctx, options, rotation, func(ctx context.Context, r *rig) error {
		b.rig = r
		if options.Control && r.onGPU() {
			return wire.Errorf(wire.Invalid,
				"the control path is measured only in CPU mode: add --device cpu, or leave out --control")
		}
		b.options.Control = options.Control || everything && !r.onGPU()
		if everything && !options.Quick && !r.onGPU() {
			b.options.Pool = cmp.Or(options.Pool, standardPool)
		}
		b.report.Machine = describeMachine(r.device.Info())
		return b.run(ctx)
	})
	if err != nil {
		return nil, err
	}
	if b.report.Machine.Fake {
		b.report.withoutTimes()
	}
	return b.report, nil
}

type bench struct {
	*rig
	start        time.Time
	step, steps  int
	report       *Report
	e2e, viaPeer *channelPath
}

// next begins a step, and returns its schedule.
func (b *bench) next(doing string) schedule {
	b.step++
	b.progress(fmt.Sprintf("%d/%d %s", b.step, b.steps, doing))
	p := schedule{rounds: 41, round: 10 * time.Millisecond, limit: 6 * time.Second}
	if b.options.Quick {
		p.rounds, p.limit = 11, (quickTime-time.Since(b.start))/time.Duration(b.steps-b.step+1)
	}
	if b.report.Machine.Fake {
		p.rounds, p.round = 1, 0
	}
	return p
}

func (b *bench) run(ctx context.Context) error {
	ceiling, err := newCeiling(b.rig)
	if err != nil {
		return err
	}
	reader, err := b.dial(ctx, b.dir, b.embedded.Name())
	if err != nil {
		return err
	}
	b.e2e, err = newChannelPath(b.rig, "e2e", b.a)
	if err != nil {
		return err
	}
	b.viaPeer, err = newChannelPath(b.rig, "peer", "b")
	if err != nil {
		return err
	}
	paths := []path{&stagePath{rig: b.rig, reader: reader}, b.e2e, b.viaPeer}
	if b.onGPU() {
		paths = append(paths, &stagePath{rig: b.rig, reader: reader, overlap: true})
	}
	var controls []control
	if b.options.Control {
		controls = b.controls()
	}
	localOnly := func(w *workload) bool { return !b.options.Remote && (w.name != "large" || b.onGPU()) }
	remote := slices.DeleteFunc(slices.Clone(b.workloads), localOnly)
	b.steps = len(b.workloads)*len(paths) + len(remote)*remotePaths*len(b.options.Transports) + len(controls)
	if err := b.measureAll(ctx, b.workloads, ceiling.methods, paths...); err != nil {
		return err
	}
	if err := b.measureRemote(ctx, remote, ceiling); err != nil {
		return err
	}
	b.report.checkResults()
	for _, c := range controls {
		checks, err := c.measure(ctx, b.next(c.name))
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		b.report.Checks = append(b.report.Checks, checks...)
	}
	if b.options.Pool > 0 {
		b.progress(fmt.Sprint("a pool of ", b.options.Pool))
		b.report.Pool, err = b.converge(ctx, b.options.Pool)
	}
	return err
}

// measureAll compares each workload, on each path, with the methods that copy it.
func (b *bench) measureAll(ctx context.Context, all []*workload, ways func(*workload) []method, paths ...path) error {
	for _, w := range all {
		if err := b.sources.load(w); err != nil {
			return err
		}
		methods := ways(w)
		for _, p := range paths {
			if err := b.measure(ctx, w, p, methods); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *bench) measure(ctx context.Context, w *workload, p path, methods []method) error {
	r := Result{Workload: w.name, Path: p.name(), Tensors: len(w.tensors), Bytes: w.bytes}
	trials := []trial{p.rotate}
	var compared []method
	for _, m := range methods {
		if m.ceiling || r.Path == "stage" {
			trials = append(trials, m.rotate)
			compared = append(compared, m)
		}
	}
	rates, latencies, err := runPath(ctx, b.next(w.name+" "+p.name()), w, p, trials...)
	if err != nil {
		return fmt.Errorf("workload %s, path %s: %w", w.name, p.name(), err)
	}
	gigabytes := float64(w.bytes) / 1e9
	r.PassesPerS, r.Spread = rates[0].median(), rates[0].spread()
	r.GBps = r.PassesPerS * gigabytes
	r.P50us, r.P99us = quantile(latencies, 0.5), quantile(latencies, 0.99)
	if r.Path == "stage" {
		r.Baselines = make(map[string]float64)
	}
	for i, m := range compared {
		rate := rates[i+1].median() * gigabytes
		if m.ceiling && rate > r.CeilingGBps {
			r.CeilingGBps, r.CeilingSpread, r.Ceiling = rate, rates[i+1].spread(), m.name
		}
		if m.baseline && r.Baselines != nil {
			r.Baselines[m.name] = rate
		}
	}
	r.Ratio = r.GBps / r.CeilingGBps
	b.report.Results = append(b.report.Results, r)
	return nil
}

// runPath alternates trials while a path carries a workload, and verifies the path.
func runPath(ctx context.Context, s schedule, w *workload, p path, trials ...trial) ([]series, []float64, error) {
	if err := p.begin(ctx, w); err != nil {
		return nil, nil, err
	}
	rates, err := s.alternate(ctx, p, trials...)
	if err != nil {
		return nil, nil, err
	}
	latencies, err := p.latencies(ctx)
	if err != nil {
		return nil, nil, err
	}
	return rates, latencies, p.end(ctx)
}

package gpu

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

const pathCount = len(cuda.Stats{}.Passes)

// allPaths is in order of preference, for want of measurements.
var allPaths = []cuda.Path{cuda.PathBatch, cuda.PathLoop, cuda.PathKernel, cuda.PathPacked}

var enginePaths = allPaths[:2]

func isKernel(p cuda.Path) bool { return p == cuda.PathKernel || p == cuda.PathPacked }

// A tuning says which paths passes take. It is replaced, never changed.
type tuning struct {
	toHost, toDevice *cuda.Planner
	forced           bool
}

func inOrder(paths []cuda.Path, forced bool) *tuning {
	planner := cuda.NewPlanner(paths, nil)
	return &tuning{planner, planner, forced}
}

// Tune chooses how passes are copied. Call it once, before the first pass. An
// untuned device uses the batch call where it can, and else the loop.
//
//   - "auto", or the empty string, measures the batch call against the loop.
//   - "all" lets the two kernel paths compete as well.
//   - "batch", "loop", "kernel" and "packed" force that path, and are an error
//     if it does not work here.
//
// Each path must first move the right bytes both ways, or it is switched off
// with a warning. Measuring is meant to take under 100 ms, and compiling the
// kernels comes on top. None of it shows in Stats.
//
// Whatever is chosen, strided tensors take a kernel path, and the copy engine
// takes a pass that has imported memory or host memory that is not pinned.
func (d *Device) Tune(path string) error {
	return failed(d.tune(path), "set the GPU's copy path to %q", path)
}

func (d *Device) tune(name string) error {
	switch name {
	case "", "auto":
		return d.calibrate(enginePaths)
	case "all":
		return d.calibrate(allPaths)
	}
	i := slices.IndexFunc(allPaths, func(p cuda.Path) bool { return p.String() == name })
	if i < 0 {
		return errors.New("the choices are auto, all, batch, loop, kernel and packed")
	}
	paths := []cuda.Path{allPaths[i]}
	if !d.prove(paths[0]) {
		return *d.off[paths[0]].Load()
	}
	if isKernel(paths[0]) {
		paths = append(paths, enginePaths...)
	}
	d.tuning.Store(inOrder(paths, true))
	return nil
}

// Once calibration has taken this long, each trial is timed only once.
const calibrationTime = 60 * time.Millisecond

func (d *Device) calibrate(candidates []cuda.Path) error {
	paths := slices.DeleteFunc(slices.Clone(candidates), func(p cuda.Path) bool { return !d.prove(p) })
	// The times of the fake driver, which tests run on, mean nothing.
	t := inOrder(paths, false)
	if len(paths) > 1 && !strings.HasPrefix(d.ctx.Name, "Fake") {
		var err error
		t, err = d.timePaths(paths)
		if err != nil {
			return err
		}
	}
	// Nothing stands in for the loop, and nothing works on a lost GPU.
	for _, p := range candidates {
		if why := d.off[p].Load(); why != nil && (p == cuda.PathLoop || errors.Is(*why, cuda.ErrDeviceLost)) {
			return *why
		}
	}
	d.tuning.Store(t)
	return nil
}

// timePaths times the paths each way.
func (d *Device) timePaths(paths []cuda.Path) (*tuning, error) {
	r, err := d.newTrialMemory(cuda.MaxTrialBytes)
	if err != nil {
		return nil, err
	}
	start := time.Now()
	planner := func(dir native.Direction) *cuda.Planner {
		return cuda.NewPlanner(paths, func(path cuda.Path, count, size int) time.Duration {
			best, copies := time.Duration(math.MaxInt64), r.scattered(count, size)
			for try := 0; try < 3 && !d.isOff(path) && (try == 0 || time.Since(start) < calibrationTime); try++ {
				began := time.Now()
				if err := r.run(path, dir, copies); err != nil {
					d.switchOff(path, err)
				}
				best = min(best, time.Since(began))
			}
			return best
		})
	}
	t := &tuning{toHost: planner(native.ToHost), toDevice: planner(native.ToDevice)}
	return t, r.close()
}

// describePaths returns the names of the paths in use, and why others are not.
func (d *Device) describePaths() (names string, warnings []string) {
	t, usable := d.tuning.Load(), func(p cuda.Path) bool { return !d.isOff(p) }
	var used []string
	for _, p := range allPaths {
		if t.toHost.Prefers(p, usable) || t.toDevice.Prefers(p, usable) {
			used = append(used, p.String())
		}
		switch why := d.off[p].Load(); {
		case why == nil:
		case p == cuda.PathBatch:
			warnings = append(warnings,
				fmt.Sprintf("Copies are submitted one by one, which is slower for small tensors: %v.", *why))
		default:
			warnings = append(warnings, fmt.Sprintf("The %v path is switched off: %v.", p, *why))
		}
	}
	return strings.Join(used, "+"), warnings
}

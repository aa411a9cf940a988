package cuda

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// Merge joins each copy with the next where both their host and their device
// ranges touch and neither has a pattern, and drops empty ones. It works in place.
func Merge(copies []Copy) []Copy {
	n := 0
	for i := range copies {
		c := &copies[i]
		if len(c.Host) == 0 {
			continue
		}
		if n > 0 {
			last := &copies[n-1]
			touch := last.Device+Ptr(len(last.Host)) == c.Device
			if touch && last.Pattern == nil && c.Pattern == nil && Adjacent(last.Host, c.Host) {
				last.Host = last.Host[:len(last.Host)+len(c.Host)]
				continue
			}
		}
		if n != i {
			copies[n] = *c
		}
		n++
	}
	return copies[:n]
}

// Adjacent reports whether b is not empty, starts where a ends and lies within
// a's capacity, so that a can be extended over it.
func Adjacent(a, b []byte) bool {
	return len(b) > 0 && cap(a)-len(a) >= len(b) && &a[:len(a)+1][len(a)] == &b[0]
}

// Path is a way for a GPU to make the copies of a pass.
type Path uint8

// The paths. The first three use only the copy engine.
const (
	PathMerged Path = iota // the pass has merged into one copy
	PathBatch              // the driver's batch call
	PathLoop               // a driver call for each copy
	PathKernel             // a kernel, straight to or from pinned host memory
	PathPacked             // a kernel within the device, and one copy
)

var pathNames = [...]string{"merged", "batch", "loop", "kernel", "packed"}

func (p Path) String() string {
	if int(p) < len(pathNames) {
		return pathNames[p]
	}
	return fmt.Sprintf("Path(%d)", uint8(p))
}

// A trial is a pass that stands for all with fewer than countBelow copies of a
// mean size under sizeBelow, unless an earlier trial does. Zero is no limit.
type trial struct {
	count, size           int
	countBelow, sizeBelow int64
}

// MaxTrialBytes is the size of the largest pass that NewPlanner measures.
const MaxTrialBytes = 4 << 20

var trials = [...]trial{
	{4, 8 << 10, 16, 32 << 10},
	{4, 128 << 10, 16, 512 << 10},
	{128, 512, 0, 2 << 10},
	{128, 8 << 10, 0, 32 << 10},
	{32, 128 << 10, 0, 512 << 10},
	{4, 1 << 20, 0, 0},
}

// Planner picks the path of a pass by the number and the size of its copies.
// It never changes.
type Planner struct {
	ranks [len(trials)][]Path // the fastest first
}

// NewPlanner ranks paths by how long measure says that count scattered copies of
// size bytes take. To overtake the first path, another must be a tenth faster.
// With a nil measure, paths keep their order.
func NewPlanner(paths []Path, measure func(path Path, count, size int) time.Duration) *Planner {
	p := new(Planner)
	for i, t := range trials {
		p.ranks[i] = slices.Clone(paths)
		if measure == nil || len(paths) < 2 {
			continue
		}
		times := make(map[Path]time.Duration)
		for _, path := range paths {
			times[path] = measure(path, t.count, t.size)
		}
		times[paths[0]] -= times[paths[0]] / 10
		slices.SortStableFunc(p.ranks[i], func(a, b Path) int { return cmp.Compare(times[a], times[b]) })
	}
	return p
}

// Pick returns the fastest usable path for a pass that has count copies after
// merging. One copy is PathMerged, and the last resort is PathLoop.
func (p *Planner) Pick(count int, bytes int64, usable func(Path) bool) Path {
	if count <= 1 {
		return PathMerged
	}
	below := func(n, limit int64) bool { return limit == 0 || n < limit }
	i := slices.IndexFunc(trials[:], func(t trial) bool {
		return below(int64(count), t.countBelow) && below(bytes/int64(count), t.sizeBelow)
	})
	for _, path := range p.ranks[i] {
		if usable(path) {
			return path
		}
	}
	return PathLoop
}

// Prefers reports whether path is the first usable one for some passes.
func (p *Planner) Prefers(path Path, usable func(Path) bool) bool {
	return slices.ContainsFunc(trials[:], func(t trial) bool {
		return p.Pick(t.count, int64(t.count*t.size), usable) == path
	})
}

package state

import (
	"fmt"
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// haveNeeds reports whether a graph's stages state memory or layers.
func haveNeeds(stages []Stage) bool {
	return slices.ContainsFunc(stages, func(s Stage) bool { return s.Memory != nil || s.Layers.Total > 0 })
}

// isOlder reports whether a worker is there with a release that cannot compile a graph that has needs.
func isOlder(w *Worker) bool { return w.Connected() && w.Protocol <= wire.FirstVersion }

func describeOlder(w *Worker) string {
	return fmt.Sprintf("worker %q runs %v, which has no graphs with memory or layers; upgrade it to %v",
		w.Name, wire.Build{Software: w.Software, Version: wire.FirstVersion}, wire.ThisBuild)
}

// tooOld has a line for each of the first few of some workers that cannot compile the graph with those stages.
func tooOld(stages []Stage, names []string, workers map[string]*Worker) (lacks []string) {
	const most = 4
	if !haveNeeds(stages) {
		return nil
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if isOlder(workers[name]) && len(lacks) < most {
			lacks = append(lacks, describeOlder(workers[name]))
		}
	}
	return lacks
}

// able returns the workers that can compile the graph with some stages.
func able(stages []Stage, workers map[string]*Worker) map[string]*Worker {
	if !haveNeeds(stages) {
		return workers
	}
	return without(workers, func(_ string, w *Worker) bool { return isOlder(w) })
}

package state

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/pool/placer"
	"github.com/tensorferry/tensorferry/internal/units"
)

// assignment is what came of placing a graph's stages. Either all are placed, or none.
type assignment struct {
	stages    []Stage
	lacks     []string // the workers that are missing
	shortfall string   // the memory that is missing, if no worker is

	problem  *problem // nil if workers are missing
	solution placer.Solution
}

func (a *assignment) fits() bool { return a.lacks == nil && a.shortfall == "" }

// assign places a graph's stages. named has the workers in its file, and before has the stages of its
// earlier instances, latest first.
func (s *State) assign(graph string, named []string, draft, before []Stage) *assignment {
	a := new(assignment)
	for _, stage := range draft {
		a.stages = append(a.stages, stage.unplaced())
	}
	a.lacks = slices.Concat(
		tooOld(a.stages, named, s.Workers), unmatched(graph, a.stages, s.Workers), s.unmeasured(a.stages, before))
	if a.lacks != nil {
		return a
	}
	a.problem = s.problem(graph, a.stages, before)
	a.solution = placer.Solve(&a.problem.Problem)
	if placed := a.placed(); a.solution.Short > 0 {
		a.shortfall = a.describeShortfall(placed)
	} else {
		a.stages = placed
	}
	return a
}

// unmeasured has a line for each worker that the file gives memory or layers, and whose memory the pool does
// not know. One that has that stage already keeps it.
func (s *State) unmeasured(stages, before []Stage) (lacks []string) {
	for _, stage := range stages {
		for _, name := range stage.Workers {
			had := func(old Stage) bool {
				return stage.follows(&old) && !old.Pending && slices.Contains(old.Workers, name)
			}
			if stage.Pending && !s.Workers[name].Connected() && !slices.ContainsFunc(before, had) {
				lacks = append(lacks, absence(name))
			}
		}
	}
	slices.Sort(lacks)
	return slices.Compact(lacks)
}

func absence(worker string) string { return fmt.Sprintf("worker %q is not in the pool", worker) }

// placed returns the stages with the solution's workers and layers.
func (a *assignment) placed() []Stage {
	stages := slices.Clone(a.stages)
	for i := range stages {
		s := &stages[i]
		s.Workers, s.Pending = nil, false
		for _, worker := range a.solution.Workers[i] {
			s.Workers = append(s.Workers, a.problem.names[worker])
		}
		if s.Part > 0 {
			s.Layers.Start = stages[i-1].Layers.Stop
		}
		s.Layers.Stop = s.Layers.Start + a.solution.Layers[i]
	}
	return stages
}

// describeShortfall says where the choice that comes closest lacks memory.
func (a *assignment) describeShortfall(placed []Stage) string {
	const most = 4
	var parts []string
	for memory, used := range a.solution.Used {
		if used > a.problem.Free[memory] {
			parts = append(parts, a.describeMemory(memory, placed))
		}
	}
	if len(parts) > most {
		parts = append(parts[:most], fmt.Sprintf("and %d more are short", len(parts)-most))
	}
	return fmt.Sprintf("it is %s short of memory: %s", units.Size(a.solution.Short), strings.Join(parts, "; "))
}

func (a *assignment) describeMemory(memory int, placed []Stage) string {
	var nodes, workers []string
	for i, stage := range placed {
		for _, worker := range a.solution.Workers[i] {
			if a.problem.Workers[worker].Memory == memory && stage.Memory != nil {
				nodes = append(nodes, stage.Nodes...)
				workers = append(workers, a.problem.names[worker])
			}
		}
	}
	slices.Sort(nodes)
	slices.Sort(workers)
	text := fmt.Sprintf("node %s needs %s on worker %s, where %s is free",
		quoted(slices.Compact(nodes)), units.Size(a.solution.Used[memory]),
		quoted(slices.Compact(workers)), units.Size(a.problem.Free[memory]))
	if promised := a.problem.promised[memory]; promised > 0 {
		text += fmt.Sprintf(" beside the %s that is promised", units.Size(promised))
	}
	return text
}

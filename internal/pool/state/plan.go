package state

import (
	"fmt"
	"slices"

	"github.com/tensorferry/tensorferry/internal/pool/placer"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Plan is what deploying a graph would do now.
type Plan struct {
	Graph    string   `json:"graph"`
	Replaces bool     `json:"replaces"` // a graph of that name is deployed
	Waits    []string `json:"waits"`    // what the pool lacks for it; none if it fits
	Places   []Place  `json:"places"`   // none if labels or memory are lacking
}

// Place is a worker that a plan gives some nodes.
type Place struct {
	Nodes   []string    `json:"nodes"`
	Replica int         `json:"replica"`
	Rank    int         `json:"rank"`
	Layers  wire.Layers `json:"layers,omitzero"`
	Worker  string      `json:"worker"`

	MemoryBytes int64    `json:"memory_bytes"` // that the nodes need there; zero if they state none
	FreeBytes   int64    `json:"free_bytes"`   // that would be left there, with the whole graph placed
	Reasons     []string `json:"reasons"`
}

// Plan places a graph as Deploy does, and changes nothing.
func (s *State) Plan(g *spec.Graph) *Plan {
	old := s.Instances[g.Name]
	a := s.assign(g.Name, namedIn(g), stagesOf(g), old.earlierStages())
	plan := &Plan{Graph: g.Name, Replaces: old != nil, Waits: append([]string{}, a.lacks...), Places: []Place{}}
	if a.shortfall != "" {
		plan.Waits = append(plan.Waits, a.shortfall)
	}
	for _, w := range g.Workers {
		if !s.Workers[w.Name].Connected() && !slices.Contains(plan.Waits, absence(w.Name)) {
			plan.Waits = append(plan.Waits, absence(w.Name))
		}
	}
	if !a.fits() {
		return plan
	}
	rivals := placer.Rivals(&a.problem.Problem, a.solution)
	for i, stage := range a.stages {
		for place, worker := range a.solution.Workers[i] {
			memory := a.problem.Workers[worker].Memory
			plan.Places = append(plan.Places, Place{
				Nodes: stage.Nodes, Replica: place / stage.Ranks, Rank: place % stage.Ranks, Layers: stage.Layers,
				Worker: stage.Workers[place], MemoryBytes: stage.bytes(),
				FreeBytes: a.problem.Free[memory] - a.solution.Used[memory],
				Reasons:   a.reasons(&stage, rivals[i][place]),
			})
		}
	}
	return plan
}

// worseBy says why a place did not go to some other workers.
var worseBy = [...]string{
	placer.Short:    "too little memory is free on %s",
	placer.Moved:    "the deployed graph has it here, and not on %s",
	placer.Unsized:  "more entries are placed on %s",
	placer.Crossing: "more of its neighbours are on this host than on that of %s",
	placer.Slow:     "the links to its neighbours are faster from here than from %s",
	placer.Loaded:   "more entries are placed on %s",
	placer.Tied:     "it would be no better on %s",
}

func (a *assignment) reasons(stage *Stage, rivals map[placer.Criterion][]int) (reasons []string) {
	if stage.Selector == nil {
		return []string{"the file names this worker"}
	} else if len(rivals) == 0 {
		return []string{"no other matching worker is left"}
	}
	for criterion, format := range worseBy {
		var names []string
		for _, worker := range rivals[placer.Criterion(criterion)] {
			names = append(names, a.problem.names[worker])
		}
		if names != nil {
			reasons = append(reasons, fmt.Sprintf(format, quoted(names)))
		}
	}
	return reasons
}

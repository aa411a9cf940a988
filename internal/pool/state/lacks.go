package state

import (
	"fmt"
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Lacks says why an instance does not serve, as far as its workers have reported.
func (s *State) Lacks(i *Instance) []string {
	lacks := i.Waits(s.Workers)
	if !i.Deployed {
		return lacks
	}
	for _, worker := range i.Workers {
		nodes := slices.DeleteFunc(slices.Clone(s.Runners[worker]), func(r Runner) bool {
			return r.Graph != i.Name || r.Name != ""
		})
		if !s.Workers[worker].Connected() {
			lacks = append(lacks, fmt.Sprintf("worker %q is not in the pool", worker))
		} else if len(nodes) == 0 {
			lacks = append(lacks, fmt.Sprintf("worker %q has yet to report on its nodes", worker))
		}
		for _, node := range nodes {
			if node.Status != wire.RunnerRunning {
				lacks = append(lacks, fmt.Sprintf("node %q has no runner on worker %q", node.Node, worker))
			}
		}
	}
	if lacks == nil && len(i.Prior) > 0 {
		lacks = []string{"its replacement is on its way"}
	}
	return lacks
}

package state

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Stage is an entry of a graph's placement.
type Stage struct {
	Nodes    []string        `json:"nodes"`
	Selector *label.Selector `json:"selector,omitempty"` // nil if the file names its workers
	Size     int             `json:"size"`
	Workers  []string        `json:"workers,omitempty"` // by replica and rank; none until it is placed
}

func stagesOf(g *spec.Graph) (stages []Stage) {
	for _, s := range g.Stages {
		stage := Stage{Nodes: g.NodesOf(s), Selector: s.Labels, Size: s.Size}
		for _, id := range slices.Concat(s.Replicas...) {
			stage.Workers = append(stage.Workers, g.Workers[id].Name)
		}
		stages = append(stages, stage)
	}
	return stages
}

// chosen lists the workers that were placed by labels, as in wire.Placement.
func chosen(stages []Stage) (workers []string) {
	for _, s := range stages {
		if s.Selector != nil {
			workers = append(workers, s.Workers...)
		}
	}
	return workers
}

// SamePost reports whether two posts are equal.
func SamePost(a, b label.Post) bool {
	return a.Graph == b.Graph && slices.Equal(a.Nodes, b.Nodes) &&
		slices.Equal(a.Labels, b.Labels) && slices.Equal(a.Mandatory, b.Mandatory)
}

// PlaceAlone fills a graph's vacancies with the one worker that is known without a pool.
func PlaceAlone(g *spec.Graph, worker string, posts []label.Post) ([]string, error) {
	stages, lacks := assign(g.Name, stagesOf(g), nil, map[string]*Worker{worker: {State: Available, Posts: posts}}, nil)
	if lacks != nil {
		return nil, wire.Errorf(wire.Invalid,
			"worker %q is in no pool, so labels can choose only itself, and it has [%v]: %s",
			worker, posts[0].Profile, strings.Join(lacks, "; "))
	}
	return chosen(stages), nil
}

// candidates lists, by name, the available workers that have a matching post for each of the stage's nodes.
func (s *Stage) candidates(graph string, workers map[string]*Worker) (names []string) {
	for name, w := range workers {
		postless := func(node string) bool {
			return !slices.ContainsFunc(w.Posts, label.PlacedNode{Graph: graph, Node: node, Labels: s.Selector}.Suits)
		}
		if w.State == Available && !slices.ContainsFunc(s.Nodes, postless) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func (s *Stage) lack(matching int) string {
	nodes := `"` + strings.Join(s.Nodes, `", "`) + `"`
	if matching == 0 {
		return fmt.Sprintf("no available worker matches %v, for node %s", s.Selector, nodes)
	}
	return fmt.Sprintf("node %s needs %d workers with %v, and finds only %d", nodes, s.Size, s.Selector, matching)
}

// assign gives workers to all the stages that have a selector, or else to none, and says why.
// Nodes stay where they were before if they can. The other places go to the least loaded
// workers, and the stage with the fewest to choose from chooses first.
func assign(graph string, stages, before []Stage, workers map[string]*Worker, load map[string]int) ([]Stage, []string) {
	var lacks []string
	stages = slices.Clone(stages)
	candidates := make(map[int][]string)
	for i := range stages {
		if s := &stages[i]; s.Selector != nil {
			s.Workers = nil
			candidates[i] = s.candidates(graph, workers)
			if len(candidates[i]) < s.Size {
				lacks = append(lacks, s.lack(len(candidates[i])))
			}
		}
	}
	if lacks != nil {
		return stages, lacks
	}
	fewestFirst := func(a, b int) int { return cmp.Or(len(candidates[a])-len(candidates[b]), a-b) }
	order := slices.SortedFunc(maps.Keys(candidates), fewestFirst)
	for _, i := range order {
		stages[i].keep(before, candidates[i])
	}
	busy := make(map[string]int)
	maps.Copy(busy, load)
	addLoad(busy, stages)
	for _, i := range order {
		s := &stages[i]
		free := slices.DeleteFunc(candidates[i], func(name string) bool { return slices.Contains(s.Workers, name) })
		slices.SortStableFunc(free, func(a, b string) int { return busy[a] - busy[b] })
		for place, name := range s.Workers {
			if name == "" {
				s.Workers[place], free = free[0], free[1:]
				busy[s.Workers[place]]++
			}
		}
	}
	return stages, nil
}

// keep gives the stage the candidates that had one of its nodes, each at its old rank if
// the stage still has that. Places that are left over are empty.
func (s *Stage) keep(before []Stage, candidates []string) {
	s.Workers = make([]string, s.Size)
	for _, old := range before {
		if !slices.ContainsFunc(old.Nodes, func(node string) bool { return slices.Contains(s.Nodes, node) }) {
			continue
		}
		for place, name := range old.Workers {
			if place >= s.Size || s.Workers[place] != "" {
				place = slices.Index(s.Workers, "")
			}
			if place >= 0 && slices.Contains(candidates, name) && !slices.Contains(s.Workers, name) {
				s.Workers[place] = name
			}
		}
	}
}

func addLoad(load map[string]int, stages []Stage) {
	for _, s := range stages {
		for _, name := range s.Workers {
			load[name]++
		}
	}
}

package state

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Stage is an entry of a graph's placement, or one of the stages that share an entry's layers.
type Stage struct {
	Nodes    []string        `json:"nodes"`
	Selector *label.Selector `json:"selector,omitempty"` // nil if the file names its workers
	Size     int             `json:"size"`
	Workers  []string        `json:"workers,omitempty"` // by replica and rank; none until it is placed

	Ranks int   `json:"ranks,omitempty"` // of a replica; zero is one
	Feeds []int `json:"feeds,omitempty"` // the stages that it gives tensors to
	// Memory has the bytes that each node needs on a worker, or if it has layers, for each of those.
	Memory []int64 `json:"memory,omitempty"`
	// Layers has only its Total until the stage is placed.
	Layers wire.Layers `json:"layers,omitzero"`
	Part   int         `json:"part,omitempty"` // its position among the stages of its entry
	// Pending says that the workers which the file names have yet to be given its memory or its layers.
	Pending bool `json:"pending,omitempty"`
}

func stagesOf(g *spec.Graph) (stages []Stage) {
	feeds := g.Feeds()
	for i, s := range g.Stages {
		stage := Stage{
			Nodes: g.NodesOf(s), Selector: s.Labels, Size: s.Size,
			Ranks: s.Group, Feeds: feeds[i], Layers: wire.Layers{Total: s.Layers.Total}, Part: s.Part,
		}
		layers := int64(max(s.Layers.Total, 1))
		for _, name := range s.Names {
			stage.Memory = append(stage.Memory, (g.Needs[name].Memory+layers-1)/layers)
		}
		if slices.Max(stage.Memory) == 0 {
			stage.Memory = nil
		}
		for _, id := range slices.Concat(s.Replicas...) {
			stage.Workers = append(stage.Workers, g.Workers[id].Name)
		}
		stages = append(stages, stage.unplaced())
	}
	return stages
}

// namedIn lists the workers that a graph's file names.
func namedIn(g *spec.Graph) (names []string) {
	for _, w := range g.Workers {
		names = append(names, w.Name)
	}
	return names
}

// unplaced returns the stage without what placing gives it.
func (s *Stage) unplaced() Stage {
	next := *s
	next.Layers = wire.Layers{Total: s.Layers.Total}
	if s.Selector != nil {
		next.Workers = nil
	} else {
		next.Pending = s.Memory != nil || s.Layers.Total > 0
	}
	return next
}

func (s *Stage) layerCount() int { return s.Layers.Stop - s.Layers.Start }

// bytesOf returns what one of the nodes needs on each worker, once the stage is placed.
func (s *Stage) bytesOf(node int) int64 {
	if s.Memory == nil {
		return 0
	}
	return s.Memory[node] * int64(max(s.layerCount(), 1))
}

// bytes returns what all the nodes need on each worker, once the stage is placed.
func (s *Stage) bytes() (bytes int64) {
	for node := range s.Nodes {
		bytes += s.bytesOf(node)
	}
	return bytes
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
	alone := map[string]*Worker{worker: {State: Available, Posts: posts, Protocol: wire.Version}}
	if lacks := unmatched(g.Name, stagesOf(g), alone); lacks != nil {
		return nil, wire.Errorf(wire.Invalid,
			"worker %q is in no pool, so labels can choose only itself, and it has [%v]: %s",
			worker, posts[0].Profile, strings.Join(lacks, "; "))
	}
	return slices.Repeat([]string{worker}, g.Vacancies()), nil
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

// unmatched has a line for each entry whose labels too few workers match,
// and then for the workers that would match if they were upgraded.
func unmatched(graph string, stages []Stage, workers map[string]*Worker) (lacks []string) {
	var labelled []string
	usable := able(stages, workers)
	for i, s := range stages {
		if s.Selector == nil || i+1 < len(stages) && stages[i+1].Part > 0 {
			continue // an entry's last stage speaks for it
		}
		needed := s.Size * (s.Part + 1)
		matching := len(s.candidates(graph, usable))
		if matching < needed && len(usable) < len(workers) {
			labelled = append(labelled, s.candidates(graph, workers)...)
		}
		if matching == 0 {
			lacks = append(lacks, fmt.Sprintf("no available worker matches %v, for node %s",
				s.Selector, quoted(s.Nodes)))
		} else if matching < needed {
			lacks = append(lacks, fmt.Sprintf("node %s needs %d workers with %v, and finds only %d",
				quoted(s.Nodes), needed, s.Selector, matching))
		}
	}
	return append(lacks, tooOld(stages, labelled, workers)...)
}

// quoted lists some names, and counts the rest of a long list.
func quoted(names []string) string {
	const most = 4
	text := `"` + strings.Join(names[:min(len(names), most)], `", "`) + `"`
	if len(names) > most {
		text += fmt.Sprintf(" and %d more", len(names)-most)
	}
	return text
}

// follows reports whether the stage takes the place of one in an earlier instance.
func (s *Stage) follows(old *Stage) bool {
	isOwn := func(node string) bool { return slices.Contains(s.Nodes, node) }
	return s.Part == old.Part && slices.ContainsFunc(old.Nodes, isOwn)
}

// keep returns the candidates that had one of the stage's nodes, each at its old rank if
// the stage still has that. Places that are left over are empty.
func (s *Stage) keep(before []Stage, candidates []string) []string {
	kept := make([]string, s.Size)
	for _, old := range before {
		if !s.follows(&old) {
			continue
		}
		for place, name := range old.Workers {
			if place >= s.Size || kept[place] != "" {
				place = slices.Index(kept, "")
			}
			if place >= 0 && slices.Contains(candidates, name) && !slices.Contains(kept, name) {
				kept[place] = name
			}
		}
	}
	return kept
}

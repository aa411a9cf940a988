package spec

import (
	"cmp"
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// readLabels reads an entry of the placement that names no workers.
func (c *compiler) readLabels(s *Stage, f map[string]*yaml.Node) {
	set := func(node *yaml.Node) (labels []string) {
		for _, item := range items(node) {
			labels = append(labels, c.text(item, "a label"))
		}
		return labels
	}
	s.Size, s.Labels = s.Group*c.numberOr(f["replicas"], "replicas", 1, maxWorkers, 1), &label.Selector{Exclude: set(f["exclude"])}
	listed := items(f["labels"])
	switch lists := slices.DeleteFunc(slices.Clone(listed), func(n *yaml.Node) bool { return n.Kind != yaml.SequenceNode }); len(lists) {
	case len(listed):
		for _, list := range lists {
			s.Labels.Sets = append(s.Labels.Sets, set(list))
		}
	case 0:
		s.Labels.Sets = [][]string{set(f["labels"])}
	default:
		c.errorf(f["labels"], "labels must be one set, as in [a, b], or alternative sets, as in [[a, b], [c]]")
	}
	if err := s.Labels.Check(); err != nil {
		c.errorf(cmp.Or(f["labels"], f["exclude"]), "%v", err)
	}
}

// wish describes the workers of a stage that gives labels.
func (s *Stage) wish() string {
	if s.Size == 1 {
		return "a worker with " + s.Labels.String()
	}
	return fmt.Sprintf("%d workers with %v", s.Size, s.Labels)
}

// Vacancies counts the workers that the entries with labels ask for. One worker may fill one in each entry.
func (g *Graph) Vacancies() (count int) {
	for _, s := range g.Stages {
		if s.Labels != nil {
			count += s.Size
		}
	}
	return count
}

// NodesOf returns the names of a stage's nodes.
func (g *Graph) NodesOf(s *Stage) (nodes []string) {
	for _, name := range s.Names {
		nodes = append(nodes, g.Names[name])
	}
	return nodes
}

// Place fills the vacancies of a graph that has just been compiled, and adds the takers.
// After an error the graph is of no use.
func (g *Graph) Place(p wire.Placement) error {
	if len(p.Workers) != g.Vacancies() {
		return wire.Errorf(wire.Invalid, "graph %q asks for %d workers by labels, and is given %d", g.Name, g.Vacancies(), len(p.Workers))
	}
	var ids []WorkerID
	for i, name := range slices.Concat(p.Workers, p.Takers) {
		id, known := g.Worker(name)
		if err := wire.CheckWorkerName(name); err != nil {
			return err
		} else if !known {
			id, g.Workers = WorkerID(len(g.Workers)), append(g.Workers, Worker{Name: name, Taker: i >= len(p.Workers)})
		}
		ids = append(ids, id)
	}
	for _, s := range g.Stages {
		if s.Labels == nil {
			continue
		} else if len(slices.Compact(slices.Sorted(slices.Values(ids[:s.Size])))) < s.Size {
			return wire.Errorf(wire.Invalid, "a worker is placed twice in one entry of graph %q", g.Name)
		}
		s.Replicas, ids = slices.Collect(slices.Chunk(ids[:s.Size], s.Group)), ids[s.Size:]
	}
	g.Placement = p
	return nil
}

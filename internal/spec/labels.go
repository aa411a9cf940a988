package spec

import (
	"cmp"
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

// readLabels reads an entry of the placement that names no workers.
func (c *compiler) readLabels(s *Stage, f map[string]*yaml.Node) {
	set := func(node *yaml.Node) (labels []string) {
		for _, item := range items(node) {
			labels = append(labels, c.text(item, "a label"))
		}
		return labels
	}
	s.Size = s.Group * c.numberOr(f["replicas"], "replicas", 1, maxWorkers, 1)
	s.Labels = &label.Selector{Exclude: set(f["exclude"])}
	listed := items(f["labels"])
	lists := slices.DeleteFunc(slices.Clone(listed), func(n *yaml.Node) bool { return n.Kind != yaml.SequenceNode })
	switch len(lists) {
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

// describeWorkers describes the workers that a stage with labels asks for.
func (s *Stage) describeWorkers() string {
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

// Place fills the vacancies of a graph that has just been compiled, adds the takers, and shares the layers.
// After an error the graph is of no use.
func (g *Graph) Place(p wire.Placement) error {
	if len(p.Workers) != g.Vacancies() {
		return wire.Errorf(wire.Invalid, "graph %q asks for %d workers by labels, and is given %d",
			g.Name, g.Vacancies(), len(p.Workers))
	}
	var ids []WorkerID
	for i, name := range slices.Concat(p.Workers, p.Takers) {
		if err := wire.CheckWorkerName(name); err != nil {
			return err
		}
		id, known := g.Worker(name)
		if !known {
			id = WorkerID(len(g.Workers))
			g.Workers = append(g.Workers, Worker{Name: name, Taker: i >= len(p.Workers)})
		}
		ids = append(ids, id)
	}
	for _, stages := range g.entries() {
		size := len(stages) * stages[0].Size
		if stages[0].Labels == nil {
			continue
		} else if len(slices.Compact(slices.Sorted(slices.Values(ids[:size])))) < size {
			return wire.Errorf(wire.Invalid, "a worker is placed twice in one entry of graph %q", g.Name)
		}
		for _, s := range stages {
			s.Replicas = slices.Collect(slices.Chunk(ids[:s.Size], s.Group))
			ids = ids[s.Size:]
		}
	}
	g.Placement = p
	if len(p.Layers) > 0 {
		return g.giveLayers(p.Layers)
	}
	return nil
}

// Standalone returns the graph with a worker of its own, by name, for each vacancy.
func (g *Graph) Standalone() (*Graph, error) {
	if g.Vacancies() == 0 {
		return g, nil
	}
	file, err := yamlfile.Parse(g.Name, g.Source)
	if err != nil {
		return nil, err
	}
	word := func(text string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: text} }
	edited := func(mapping *yaml.Node, key string, value *yaml.Node, drop ...string) *yaml.Node {
		next := &yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{word(key), value}}
		for k, v := range yamlfile.Pairs(mapping) {
			if k.Value != key && !slices.Contains(drop, k.Value) {
				next.Content = append(next.Content, k, v)
			}
		}
		return next
	}
	placement := &yaml.Node{Kind: yaml.SequenceNode, Content: slices.Clone(items(valueOf(file.Root, "placement")))}
	number := 0
	for i, stages := range g.entries() {
		if stages[0].Labels == nil {
			continue
		}
		workers := &yaml.Node{Kind: yaml.SequenceNode}
		for ; len(workers.Content) < len(stages)*stages[0].Size; number++ {
			name := fmt.Sprint("auto", number)
			if _, taken := g.Worker(name); !taken {
				workers.Content = append(workers.Content, word(name))
			}
		}
		placement.Content[i] = edited(placement.Content[i], "workers", workers, "labels", "exclude", "replicas")
	}
	source, err := yaml.Marshal(edited(file.Root, "placement", placement))
	if err != nil {
		return nil, err
	}
	return Compile(g.Name, source)
}

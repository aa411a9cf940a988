package spec

import (
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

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
	placement, number := &yaml.Node{Kind: yaml.SequenceNode}, 0
	for key, value := range yamlfile.Pairs(file.Root) {
		if key.Value == "placement" {
			placement.Content = slices.Clone(items(value))
		}
	}
	for i, s := range g.Stages {
		if s.Labels == nil {
			continue
		}
		workers := &yaml.Node{Kind: yaml.SequenceNode}
		for ; len(workers.Content) < s.Size; number++ {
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

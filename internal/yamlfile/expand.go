package yamlfile

import "go.yaml.in/yaml/v3"

// maxExpanded bounds a tree with its aliases written out: its text in bytes,
// plus nodeCost for each node.
const (
	maxExpanded = 16 << 20
	nodeCost    = 16
)

// expansion replaces aliases and merge keys in place, visiting each node once.
type expansion struct {
	*File
	sizes map[*yaml.Node]int // zero while a node's children are being visited
}

func (e *expansion) expand(node *yaml.Node) (size int, _ error) {
	if size, seen := e.sizes[node]; seen {
		if size == 0 {
			return 0, e.Errorf(node, "the anchor %q contains itself", node.Anchor)
		}
		return size, nil
	}
	e.sizes[node] = 0
	size = nodeCost + len(node.Value)
	for i, child := range node.Content {
		if child.Kind == yaml.AliasNode {
			node.Content[i] = child.Alias
		}
		more, err := e.expand(node.Content[i])
		if err != nil {
			return 0, err
		}
		if size += more; size > maxExpanded {
			return 0, e.Errorf(child, "the file is too large once its aliases are written out")
		}
	}
	e.sizes[node] = size
	if node.Kind == yaml.MappingNode {
		return size, e.merge(node)
	}
	return size, nil
}

// merge checks a mapping's keys, and adds those that << brings and it lacks.
func (e *expansion) merge(mapping *yaml.Node) error {
	var content, sources []*yaml.Node
	lines := map[string]int{}
	for key, value := range Pairs(mapping) {
		if key.Kind != yaml.ScalarNode {
			return e.Errorf(key, "a key must be plain text")
		}
		if line, seen := lines[key.Value]; seen {
			return e.Errorf(key, "the key %q is already on line %d", key.Value, line)
		}
		lines[key.Value] = key.Line
		switch {
		case key.ShortTag() != "!!merge":
			content = append(content, key, value)
		case value.Kind == yaml.SequenceNode:
			sources = value.Content
		default:
			sources = []*yaml.Node{value}
		}
	}
	for _, source := range sources {
		if source.Kind != yaml.MappingNode {
			return e.Errorf(source, "<< can merge only mappings")
		}
		for key, value := range Pairs(source) {
			if _, seen := lines[key.Value]; !seen {
				lines[key.Value] = key.Line
				content = append(content, key, value)
			}
		}
	}
	mapping.Content = content
	return nil
}

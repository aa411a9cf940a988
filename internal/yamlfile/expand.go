package yamlfile

import (
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/unicode/norm"
)

// maxExpanded bounds a tree with its aliases written out: its text in bytes,
// plus nodeCost for each node.
const (
	maxExpanded = 16 << 20
	nodeCost    = 16
)

// expansion replaces aliases and merge keys in place, visiting each node once.
type expansion struct {
	*File
	sizes     map[*yaml.Node]int    // zero while a node's children are being visited
	spellings map[string]*yaml.Node // the first scalar with each text, by its composed form
}

func (e *expansion) expand(node *yaml.Node) (size int, _ error) {
	if size, seen := e.sizes[node]; seen {
		if size == 0 {
			return 0, e.Errorf(node, "the anchor %q contains itself", node.Anchor)
		}
		return size, nil
	}
	if err := e.checkSpelling(node); err != nil {
		return 0, err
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
		size += more
		if size > maxExpanded {
			return 0, e.Errorf(child, "the file is too large once its aliases are written out; the limit is 16 MiB")
		}
	}
	e.sizes[node] = size
	if node.Kind == yaml.MappingNode {
		return size, e.merge(node)
	}
	return size, nil
}

// checkSpelling refuses two texts that look alike and differ, which would name two things.
func (e *expansion) checkSpelling(node *yaml.Node) error {
	composed := norm.NFC.String(node.Value)
	if first := e.spellings[composed]; first == nil {
		e.spellings[composed] = node
	} else if first.Value != node.Value {
		return e.Errorf(node, "%+.80q looks like %+.80q on line %d, but its accents are encoded differently; "+
			"copy one over the other", node.Value, first.Value, first.Line)
	}
	return nil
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

package spec

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

const maxMistakes = 20

// The methods here take values out of the file, and collect what is wrong with them.
// After a mistake they return a harmless value, so that reading can go on.

func (c *compiler) errorf(at *yaml.Node, format string, args ...any) {
	if len(c.mistakes) < maxMistakes {
		message := fmt.Sprintf(format, args...)
		c.mistakes = append(c.mistakes, &yamlfile.Error{File: c.file.Name, Line: at.Line, Message: message})
	}
}

func (c *compiler) err() error {
	slices.SortStableFunc(c.mistakes, func(a, b *yamlfile.Error) int { return cmp.Compare(a.Line, b.Line) })
	var all []error
	for _, mistake := range c.mistakes {
		all = append(all, mistake)
	}
	return errors.Join(all...)
}

// unknown reports a name that is none of the known ones.
func (c *compiler) unknown(at *yaml.Node, what, name string, known []string) {
	if len(c.mistakes) >= maxMistakes {
		return
	} else if nearest, near := yamlfile.Nearest(name, known); near {
		c.errorf(at, "%s %.80q; did you mean %q?", what, name, nearest)
	} else {
		c.errorf(at, "%s %.80q", what, name)
	}
}

func absent(node *yaml.Node) bool { return node == nil || yamlfile.IsNull(node) }

type pair struct{ key, value *yaml.Node }

func (c *compiler) pairs(node *yaml.Node, what string) (pairs []pair) {
	if absent(node) {
		return nil
	} else if node.Kind != yaml.MappingNode {
		c.errorf(node, "%s must be a mapping, of lines such as \"key: value\"", what)
		return nil
	}
	for key, value := range yamlfile.Pairs(node) {
		pairs = append(pairs, pair{key, value})
	}
	return pairs
}

// valueOf returns the value of a key, or nil if the node is not a mapping that has it.
func valueOf(node *yaml.Node, key string) *yaml.Node {
	for k, value := range yamlfile.Pairs(node) {
		if k.Value == key && node.Kind == yaml.MappingNode {
			return value
		}
	}
	return nil
}

// fields reads a mapping that may have only the given keys.
func (c *compiler) fields(node *yaml.Node, what string, keys ...string) map[string]*yaml.Node {
	fields := make(map[string]*yaml.Node)
	for _, p := range c.pairs(node, what) {
		fields[p.key.Value] = p.value
		if !slices.Contains(keys, p.key.Value) {
			nearest, _ := yamlfile.Nearest(p.key.Value, keys)
			c.errorf(p.key, "%s has no key %.80q; did you mean %q?", what, p.key.Value, nearest)
		}
	}
	return fields
}

// items reads a list. A single value stands for a list of one.
func items(node *yaml.Node) []*yaml.Node {
	if absent(node) {
		return nil
	} else if node.Kind == yaml.SequenceNode {
		return node.Content
	}
	return []*yaml.Node{node}
}

func (c *compiler) text(node *yaml.Node, what string) string {
	if node.Kind != yaml.ScalarNode {
		c.errorf(node, "%s must be a plain value", what)
	}
	return node.Value
}

// name reads the name of a node, a signal, a loop, a walk or a partition.
func (c *compiler) name(node *yaml.Node, what string) string {
	name := c.text(node, what)
	if node.Kind == yaml.ScalarNode && !isName(name) {
		c.errorf(node, "%s %.80q must be 1 to 64 bytes of letters, digits, '_' and '-'", what, name)
	}
	return name
}

func isName(name string) bool {
	illegal := func(c rune) bool { return !unicode.In(c, unicode.L, unicode.Nd, unicode.M) && c != '_' && c != '-' }
	return name != "" && len(name) <= 64 && !strings.ContainsFunc(name, illegal)
}

func (c *compiler) number(node *yaml.Node, what string, least, most int) int {
	n, err := strconv.Atoi(node.Value)
	if err != nil || n < least || n > most {
		c.errorf(node, "%s must be a whole number from %d to %d", what, least, most)
		return least
	}
	return n
}

// numberOr is number for a key that may be left out.
func (c *compiler) numberOr(node *yaml.Node, what string, least, most, otherwise int) int {
	if node == nil {
		return otherwise
	}
	return c.number(node, what, least, most)
}

func (c *compiler) flag(node *yaml.Node, what string) (flag bool) {
	if node != nil && node.Decode(&flag) != nil {
		c.errorf(node, "%s must be true or false", what)
	}
	return flag
}

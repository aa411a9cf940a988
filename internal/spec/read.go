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

// reader takes values out of the file, and collects what is wrong with them.
// After a mistake it returns a harmless value, so that reading can go on.
type reader struct {
	file     *yamlfile.File
	mistakes []*yamlfile.Error
}

func (r *reader) errorf(at *yaml.Node, format string, args ...any) {
	if len(r.mistakes) < maxMistakes {
		message := fmt.Sprintf(format, args...)
		r.mistakes = append(r.mistakes, &yamlfile.Error{File: r.file.Name, Line: at.Line, Message: message})
	}
}

func (r *reader) err() error {
	slices.SortStableFunc(r.mistakes, func(a, b *yamlfile.Error) int { return cmp.Compare(a.Line, b.Line) })
	var all []error
	for _, mistake := range r.mistakes {
		all = append(all, mistake)
	}
	return errors.Join(all...)
}

// unknown reports a name that is none of the known ones.
func (r *reader) unknown(at *yaml.Node, what, name string, known []string) {
	if len(r.mistakes) >= maxMistakes {
		return
	} else if nearest, near := yamlfile.Nearest(name, known); near {
		r.errorf(at, "%s %.80q; did you mean %q?", what, name, nearest)
	} else {
		r.errorf(at, "%s %.80q", what, name)
	}
}

func absent(node *yaml.Node) bool { return node == nil || yamlfile.IsNull(node) }

type pair struct{ key, value *yaml.Node }

func (r *reader) pairs(node *yaml.Node, what string) (pairs []pair) {
	if absent(node) {
		return nil
	} else if node.Kind != yaml.MappingNode {
		r.errorf(node, "%s must be a mapping, of lines such as \"key: value\"", what)
		return nil
	}
	for key, value := range yamlfile.Pairs(node) {
		pairs = append(pairs, pair{key, value})
	}
	return pairs
}

// fields reads a mapping that may have only the given keys.
func (r *reader) fields(node *yaml.Node, what string, keys ...string) map[string]*yaml.Node {
	fields := make(map[string]*yaml.Node)
	for _, p := range r.pairs(node, what) {
		fields[p.key.Value] = p.value
		if !slices.Contains(keys, p.key.Value) {
			nearest, _ := yamlfile.Nearest(p.key.Value, keys)
			r.errorf(p.key, "%s has no key %.80q; did you mean %q?", what, p.key.Value, nearest)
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

func (r *reader) text(node *yaml.Node, what string) string {
	if node.Kind != yaml.ScalarNode {
		r.errorf(node, "%s must be a plain value", what)
	}
	return node.Value
}

// name reads the name of a node, a signal, a loop, a walk or a partition.
func (r *reader) name(node *yaml.Node, what string) string {
	name := r.text(node, what)
	if node.Kind == yaml.ScalarNode && !isName(name) {
		r.errorf(node, "%s %.80q must be 1 to 64 bytes of letters, digits, '_' and '-'", what, name)
	}
	return name
}

func isName(name string) bool {
	illegal := func(c rune) bool { return !unicode.In(c, unicode.L, unicode.Nd, unicode.M) && c != '_' && c != '-' }
	return name != "" && len(name) <= 64 && !strings.ContainsFunc(name, illegal)
}

func (r *reader) number(node *yaml.Node, what string, least, most int) int {
	n, err := strconv.Atoi(node.Value)
	if err != nil || n < least || n > most {
		r.errorf(node, "%s must be a whole number from %d to %d", what, least, most)
		return least
	}
	return n
}

// numberOr is number for a key that may be left out.
func (r *reader) numberOr(node *yaml.Node, what string, least, most, otherwise int) int {
	if node == nil {
		return otherwise
	}
	return r.number(node, what, least, most)
}

func (r *reader) flag(node *yaml.Node, what string) (flag bool) {
	if node != nil && node.Decode(&flag) != nil {
		r.errorf(node, "%s must be true or false", what)
	}
	return flag
}

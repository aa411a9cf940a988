// Package label decides whether a worker or a runner may take a piece of work.
// It goes both ways: the work must find the labels that it asks for, and must
// itself name those that are mandatory.
package label

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Profile is the labels of a worker, or of a runner and its worker.
type Profile struct {
	Labels []string `json:"labels"`
	// Mandatory labels are labels too. They keep out work that does not ask for them.
	Mandatory []string `json:"mandatory,omitempty"`
}

// With returns the profile of a runner on a worker whose own is p.
func (p Profile) With(runner Profile) Profile {
	return Profile{Labels: union(p.Labels, runner.Labels), Mandatory: union(p.Mandatory, runner.Mandatory)}
}

func union(a, b []string) []string {
	all := append(append([]string{}, a...), b...)
	slices.Sort(all)
	return slices.Compact(all)
}

func (p Profile) has(label string) bool {
	return slices.Contains(p.Labels, label) || slices.Contains(p.Mandatory, label)
}

// Check refuses a profile with a malformed label, or too many.
func (p Profile) Check() error { return Check(slices.Concat(p.Labels, p.Mandatory)) }

// String lists the labels, and marks the mandatory ones with "!".
func (p Profile) String() string {
	all := union(p.Labels, p.Mandatory)
	for i := range all {
		if slices.Contains(p.Mandatory, all[i]) {
			all[i] += "!"
		}
	}
	return strings.Join(all, ",")
}

// Selector is what work asks for.
type Selector struct {
	// Sets are alternatives. None is the same as one that is empty.
	Sets    [][]string `json:"labels,omitempty"`
	Exclude []string   `json:"exclude,omitempty"`
}

// Matches reports whether p has no excluded label, and one of the sets both lies
// within p's labels and names all its mandatory ones.
func (s Selector) Matches(p Profile) bool {
	if slices.ContainsFunc(s.Exclude, p.has) {
		return false
	} else if len(s.Sets) == 0 {
		return len(p.Mandatory) == 0
	}
	return slices.ContainsFunc(s.Sets, func(set []string) bool {
		return all(set, p.has) && all(p.Mandatory, func(label string) bool { return slices.Contains(set, label) })
	})
}

func all(labels []string, ok func(string) bool) bool {
	return !slices.ContainsFunc(labels, func(label string) bool { return !ok(label) })
}

// Check refuses a selector with a malformed label, or too many.
func (s Selector) Check() error {
	if len(s.Sets) > wire.MaxLabels {
		return wire.Errorf(wire.TooLarge, "%d sets of labels are above the limit of %d", len(s.Sets), wire.MaxLabels)
	}
	return Check(slices.Concat(append([][]string{s.Exclude}, s.Sets...)...))
}

func (s Selector) String() string {
	var sets []string
	for _, set := range s.Sets {
		sets = append(sets, "["+strings.Join(set, ",")+"]")
	}
	text := "labels " + strings.Join(sets, " or ")
	if len(sets) == 0 {
		text = "no labels"
	}
	if len(s.Exclude) > 0 {
		text += fmt.Sprintf(", without [%s]", strings.Join(s.Exclude, ","))
	}
	return text
}

// Check refuses a label that is not one line of text without commas, or too many.
func Check(labels []string) error {
	if len(labels) > wire.MaxLabels {
		return wire.Errorf(wire.TooLarge, "%d labels are above the limit of %d", len(labels), wire.MaxLabels)
	}
	for _, label := range labels {
		if err := wire.CheckName("label", label); err != nil {
			return err
		} else if strings.Contains(label, ",") {
			return wire.Errorf(wire.Invalid, "label %q holds a comma, which separates labels", label)
		}
	}
	return nil
}

// OfGPU returns the labels that a GPU gives its worker: "gpu", its whole name,
// and its model alone, as in "gpu=nvidia-h100-80gb-hbm3" and "gpu=h100".
func OfGPU(name string) []string {
	isSeparator := func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) }
	words := strings.FieldsFunc(strings.ToLower(name), isSeparator)
	labels := []string{"gpu", "gpu=" + strings.Join(words, "-")}
	hasDigit := func(word string) bool { return strings.ContainsFunc(word, unicode.IsDigit) }
	if i := slices.IndexFunc(words, hasDigit); i >= 0 {
		labels = append(labels, "gpu="+words[i])
	}
	return union(labels, nil)
}

// Post is a place for a graph's nodes: a worker, or one of its configured runners.
type Post struct {
	Profile
	Graph string   `json:"graph,omitempty"` // the only one that it serves, if not empty
	Nodes []string `json:"nodes,omitempty"` // the only ones that it serves, if not empty
}

// PlacedNode is a node that a graph places on a worker.
type PlacedNode struct {
	Graph, Node string
	Running     bool
	Busy        bool      // a request of its graph is under way there
	LastEnd     string    // how its last runner ended, if one has
	Labels      *Selector // nil if the file names the worker
}

// Suits reports whether the node may be given to a post.
func (n PlacedNode) Suits(p Post) bool {
	serves := (p.Graph == "" || p.Graph == n.Graph) && (len(p.Nodes) == 0 || slices.Contains(p.Nodes, n.Node))
	return serves && (n.Labels == nil || n.Labels.Matches(p.Profile))
}

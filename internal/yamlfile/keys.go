package yamlfile

import (
	"iter"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Pairs yields a mapping's keys and values, in the file's order.
func Pairs(mapping *yaml.Node) iter.Seq2[*yaml.Node, *yaml.Node] {
	return func(yield func(key, value *yaml.Node) bool) {
		for i := 0; i+1 < len(mapping.Content); i += 2 {
			if !yield(mapping.Content[i], mapping.Content[i+1]) {
				return
			}
		}
	}
}

// UnknownKey returns the error for a key that is none of the known ones.
func (f *File) UnknownKey(key *yaml.Node, known []string) error {
	nearest, _ := Nearest(key.Value, known)
	return f.Errorf(key, "unknown key %.80q; did you mean %q?", key.Value, nearest)
}

// Nearest returns the known word that is most like word, letter case aside, and
// whether it is near enough for word to be a slip.
func Nearest(word string, known []string) (nearest string, near bool) {
	typed := []rune(strings.ToLower(word))
	typed = typed[:min(len(typed), 80)]
	least := 0
	for _, candidate := range known {
		meant := []rune(strings.ToLower(candidate))
		cost := edits(typed, meant)
		a, b := string(typed), string(meant)
		if min(len(a), len(b)) > 2 && (strings.Contains(a, b) || strings.Contains(b, a)) {
			cost = min(cost, 3) // a word too many or too few, as in arena-size
		}
		if nearest == "" || cost < least {
			nearest, least = candidate, cost
		}
	}
	return nearest, nearest != "" && least <= min(2, len(typed)/3)
}

// edits counts the insertions, deletions, replacements and swaps of neighbours
// that turn a into b.
func edits(a, b []rune) int {
	cost := make([][]int, len(a)+1)
	for i := range cost {
		cost[i] = make([]int, len(b)+1)
		for j := range cost[i] {
			switch {
			case i == 0 || j == 0:
				cost[i][j] = i + j
			case a[i-1] == b[j-1]:
				cost[i][j] = cost[i-1][j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				cost[i][j] = 1 + min(cost[i-2][j-2], cost[i-1][j], cost[i][j-1])
			default:
				cost[i][j] = 1 + min(cost[i-1][j-1], cost[i-1][j], cost[i][j-1])
			}
		}
	}
	return cost[len(a)][len(b)]
}

package yamlfile

import (
	"fmt"
	"iter"
	"strings"

	"github.com/hbollon/go-edlib"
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
	typed := fmt.Sprintf("%.80s", strings.ToLower(word))
	least := 0
	for _, candidate := range known {
		meant := strings.ToLower(candidate)
		cost := edlib.OSADamerauLevenshteinDistance(typed, meant) // a swap of neighbours is one edit
		if min(len(typed), len(meant)) > 2 && (strings.Contains(typed, meant) || strings.Contains(meant, typed)) {
			cost = min(cost, 3) // a word too many or too few, as in arena-size
		}
		if nearest == "" || cost < least {
			nearest, least = candidate, cost
		}
	}
	return nearest, nearest != "" && least <= min(2, len([]rune(typed))/3)
}

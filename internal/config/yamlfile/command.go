package yamlfile

import (
	"errors"

	"go.yaml.in/yaml/v3"
)

// Command reads a list of words, or a line for the shell. An empty value gives no words.
func Command(node *yaml.Node) (words []string, _ error) {
	if node.Kind == yaml.ScalarNode && !IsNull(node) && node.Value != "" {
		return []string{"sh", "-c", node.Value}, nil
	} else if node.Kind == yaml.MappingNode {
		return nil, errors.New("expected a list of words, or a line for sh")
	}
	for _, word := range node.Content {
		if words = append(words, word.Value); word.Kind != yaml.ScalarNode {
			return nil, errors.New("a word must be a plain value")
		}
	}
	return words, nil
}

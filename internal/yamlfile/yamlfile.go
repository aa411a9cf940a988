// Package yamlfile reads the YAML files that people write, and words what is
// wrong with them as FILE:LINE: message.
package yamlfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"go.yaml.in/yaml/v3"
)

const maxBytes = 1 << 20

// File is one YAML document. Its tree is finite, has no aliases or merge keys
// left, and in each mapping the keys are scalars that differ. Nodes may be
// shared, so it must not be changed.
type File struct {
	Name string
	// Root is an empty mapping if the file says nothing.
	Root *yaml.Node
}

// Error is a mistake in a file. Line is zero if it has no one place.
type Error struct {
	File    string
	Line    int
	Message string
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return e.File + ": " + e.Message
	}
	return fmt.Sprintf("%s:%d: %s", e.File, e.Line, e.Message)
}

// Errorf returns an *Error at a node's line.
func (f *File) Errorf(at *yaml.Node, format string, args ...any) error {
	return &Error{f.Name, at.Line, fmt.Sprintf(format, args...)}
}

// Read reads enough of a file for Parse to take it or refuse it.
func Read(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return io.ReadAll(io.LimitReader(file, maxBytes+1))
}

// Parse parses UTF-8, or UTF-16 with a byte order mark, with any line ending.
// Its errors are of type *Error.
func Parse(name string, data []byte) (*File, error) {
	if len(data) > maxBytes {
		return nil, &Error{name, 0, "the file is larger than 1 MiB"}
	}
	empty := &yaml.Node{Kind: yaml.MappingNode, Tag: "!!map", Line: 1}
	f := &File{Name: name, Root: empty}
	text := blankLine.ReplaceAllString(Text(data), "$1")
	if err := checkCharacters(name, text); err != nil {
		return nil, err
	}
	decoder := yaml.NewDecoder(strings.NewReader(text))
	for {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, syntaxError(name, text, err)
		}
		if root := document.Content[0]; IsNull(root) {
			continue // as after a closing ---
		} else if f.Root != empty {
			return nil, f.Errorf(&document, "a second document starts here, and the file may hold only one")
		}
		f.Root = document.Content[0]
	}
	e := expansion{File: f, sizes: map[*yaml.Node]int{}, spellings: map[string]*yaml.Node{}}
	if _, err := e.expand(f.Root); err != nil {
		return nil, err
	}
	return f, nil
}

// IsNull says whether a node is a value left out, or written as null or ~.
func IsNull(node *yaml.Node) bool {
	return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null"
}

// Command reads a list of words, or a line for the shell. An empty value gives no words.
func Command(node *yaml.Node) (words []string, _ error) {
	if node.Kind == yaml.ScalarNode && !IsNull(node) && node.Value != "" {
		return []string{"sh", "-c", node.Value}, nil
	} else if node.Kind == yaml.MappingNode {
		return nil, errors.New("expected a list of words, or a line for sh")
	}
	for _, word := range node.Content {
		words = append(words, word.Value)
		if word.Kind != yaml.ScalarNode {
			return nil, errors.New("a word must be a plain value")
		}
	}
	return words, nil
}

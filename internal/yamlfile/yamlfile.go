// Package yamlfile reads the YAML files that people write, and words what is
// wrong with them as FILE:LINE: message.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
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

// Read reads and parses the file at path.
func Read(path string) (*File, error) {
	data, err := ReadBytes(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, data)
}

// ReadBytes reads enough of a file for Parse to take it or refuse it.
func ReadBytes(path string) ([]byte, error) {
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
	f := &File{Name: name}
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, syntaxError(name, err)
		}
		if root := document.Content[0]; IsNull(root) {
			continue // as after a closing ---
		} else if f.Root != nil {
			return nil, f.Errorf(&document, "a second document starts here, and the file may hold only one")
		}
		f.Root = document.Content[0]
	}
	if f.Root == nil {
		f.Root = &yaml.Node{Kind: yaml.MappingNode, Tag: "!!map", Line: 1}
	}
	if _, err := (&expansion{File: f, sizes: map[*yaml.Node]int{}}).expand(f.Root); err != nil {
		return nil, err
	}
	return f, nil
}

// IsNull says whether a node is a value left out, or written as null or ~.
func IsNull(node *yaml.Node) bool {
	return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null"
}

var (
	syntaxPattern = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)`)
	// The library's parser counts lines from zero, and its scanner from one.
	parserPattern   = regexp.MustCompile(`^did not find expected (key|node content|'-' indicator|',' or|<document start>)`)
	encodingPattern = regexp.MustCompile(`UTF-|Unicode|surrogate|control characters`)
)

func syntaxError(name string, err error) error {
	match := syntaxPattern.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(match[1])
	message := match[2]
	switch {
	case parserPattern.MatchString(message):
		line++
		message += " in what starts here; check its indentation, quotes and brackets"
	case strings.Contains(message, "cannot start any token"):
		message += "; indent with spaces, not tabs, and quote a value that starts with @, % or `"
	case line == 0 && encodingPattern.MatchString(message):
		return &Error{name, 0, message + "; save the file as UTF-8 text"}
	case strings.HasPrefix(message, "unknown anchor"):
		return &Error{name, 0, message + "; quote a value that starts with *"}
	}
	return &Error{name, max(line, 1), message} // it leaves out the number of the first line
}

package internal_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// emittedKinds returns the names of the wire.Kind variables that the worker's code
// hands to a call, assigns, returns or lists. A comparison or a case does not count.
func emittedKinds(t *testing.T) map[string]bool {
	emitted := make(map[string]bool)
	inspect := func(node ast.Node) bool {
		var values []ast.Expr
		switch node := node.(type) {
		case *ast.CallExpr:
			values = node.Args
		case *ast.AssignStmt:
			values = node.Rhs
		case *ast.ReturnStmt:
			values = node.Results
		case *ast.CompositeLit:
			values = node.Elts
		case *ast.KeyValueExpr:
			values = []ast.Expr{node.Value}
		}
		for _, value := range values {
			if selector, ok := value.(*ast.SelectorExpr); ok {
				emitted[selector.Sel.Name] = true
			}
		}
		return true
	}
	for _, root := range []string{".", "../worker"} {
		require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
			if path == "testutil" || path == "cli" {
				return fs.SkipDir
			} else if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
			if err == nil {
				ast.Inspect(file, inspect)
			}
			return err
		}))
	}
	return emitted
}

func TestEveryKindOfEventHasAnEmitter(t *testing.T) {
	table, err := os.ReadFile("wire/event_kinds.go")
	require.NoError(t, err)
	variables := make(map[string]string)
	for _, row := range regexp.MustCompile(`(Kind\w+) += \w+\("([\w.]+)"`).FindAllStringSubmatch(string(table), -1) {
		variables[row[2]] = row[1]
	}
	emitted := emittedKinds(t)
	for kind := range wire.NumEventKinds {
		if !kind.Info().Application {
			assert.True(t, emitted[variables[kind.String()]], "nothing emits %s", kind)
		}
	}
}

func TestTheManualListsEveryKindOfEvent(t *testing.T) {
	page, err := os.ReadFile("../docs/reference/events.md")
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(page), "## Kinds")
	section, _, _ = strings.Cut(section, "\n## ")
	var listed, known []string
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` (.*)").FindAllStringSubmatch(section, -1) {
		for _, word := range regexp.MustCompile("`(\\w+)`").FindAllStringSubmatch(row[2], -1) {
			listed = append(listed, row[1]+"."+word[1])
		}
	}
	for kind := range wire.NumEventKinds {
		known = append(known, kind.String())
	}
	require.ElementsMatch(t, known, listed)
}

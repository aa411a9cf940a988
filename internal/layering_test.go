package internal_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const module = "github.com/tensorferry/tensorferry/"

// layers lists the module's folders from the top. A package belongs to the
// longest folder that contains it, and imports only its own layer and lower ones.
var layers = [][]string{
	{"cmd", "examples"},
	{"bench", "internal/cli/doctor"},
	{"internal/pool/coordinator"},
	{"worker"},
	{"internal"},
	{"client"},
	{"bookkeeping"},
	{"arena"},
	{"cuda/gpu", "cuda/cpu"},
	{"cuda"},
	{"native"},
	{"internal/wire", "internal/sender", "internal/transport/sock", "internal/transport/rundir", "internal/transport/lobby"},
	{"tensor"},
	{"shm"},
	{".", "internal/fifo", "internal/filemap", "internal/units", "internal/yamlfile"}, // they import nothing of ours
}

// layer returns a package's position in layers, or -1.
func layer(pkg string) int {
	found, longest := -1, 0
	for i, folders := range layers {
		for _, folder := range folders {
			if len(folder) > longest && strings.HasPrefix(pkg+"/", folder+"/") {
				found, longest = i, len(folder)
			}
		}
	}
	return found
}

func TestImportsPointDown(t *testing.T) {
	checked := 0
	require.NoError(t, filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if name := entry.Name(); entry.IsDir() && path != ".." && (name[0] == '.' || slices.Contains([]string{"testdata", "dist"}, name)) {
			return filepath.SkipDir
		}
		if !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		path = strings.TrimPrefix(path, "../")
		own := layer(filepath.Dir(path))
		if own < 0 {
			t.Errorf("%s is in no layer", path)
		}
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			if pkg, ours := strings.CutPrefix(imported, module); ours {
				if checked++; layer(pkg) < own {
					t.Errorf("%s imports %s, which is above it", path, pkg)
				}
			}
		}
		return nil
	}))
	require.NotZero(t, checked)
}

package internal_test

import (
	"fmt"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

const module = "github.com/tensorferry/tensorferry/"

// layer is some folders. Each stands for its package and all packages below it.
type layer struct {
	name    string
	folders []string
	// independent says that one of its folders does not import another.
	independent bool
}

// layers lists the module from the top. A package imports only its own layer and lower ones.
var layers = []layer{
	{"tests", []string{"internal/e2e", "internal/testutil"}, false},
	{"programs", []string{"cmd", "examples"}, true},
	{"commands", []string{"bench", "internal/cli"}, false},
	{"wiring", []string{"worker"}, false},
	{"features", []string{
		"internal/remote", "internal/weights", "internal/reload", "internal/jobs", "internal/graph", "internal/pool",
		"internal/queues", "internal/cache", "internal/otlp",
	}, true},
	{"core and client", []string{"internal/core", "client"}, true},
	{"services", []string{"internal/config", "internal/httpd"}, true},
	{"transport", []string{"internal/transport", "internal/sender"}, false},
	{"vocabulary", []string{"internal/wire", "internal/events", "internal/label", "internal/members", "internal/spec"}, false},
	{"memory", []string{"arena", "bookkeeping"}, true},
	{"devices", []string{"cuda"}, false},
	{"foundations", []string{"native", "tensor", "shm"}, false},
	{"support", []string{
		".", "internal/buildinfo", "internal/fifo", "internal/filemap", "internal/proc", "internal/spin", "internal/units",
		"internal/yamlfile",
	}, true},
	{"waiting", []string{"internal/wait"}, false},
}

// place is a folder of a layer.
type place struct {
	level  int
	folder string
}

func placesOf(layers []layer, pkg string) (places []place) {
	for level, l := range layers {
		for _, folder := range l.folders {
			if pkg == folder || strings.HasPrefix(pkg, folder+"/") {
				places = append(places, place{level, folder})
			}
		}
	}
	return places
}

// checkLayers takes what each package imports, and returns a line for each broken rule.
func checkLayers(layers []layer, imports map[string][]string) (broken []string) {
	for _, pkg := range slices.Sorted(maps.Keys(imports)) {
		own := placesOf(layers, pkg)
		if len(own) != 1 {
			broken = append(broken, fmt.Sprintf("%s is in %d layers", pkg, len(own)))
			continue
		}
		from := own[0]
		for _, imported := range imports[pkg] {
			for _, to := range placesOf(layers, imported) {
				name := layers[to.level].name
				if to.level < from.level {
					broken = append(broken, fmt.Sprintf("%s imports %s, which is above it, in %s", pkg, imported, name))
				} else if to.level == from.level && to.folder != from.folder && layers[to.level].independent {
					broken = append(broken, fmt.Sprintf("%s imports %s, but %s do not import each other", pkg, imported, name))
				}
			}
		}
	}
	return broken
}

// readImports returns the module's packages that each package imports outside its tests, under any build tags.
func readImports(t *testing.T, tree fs.FS) map[string][]string {
	imports := make(map[string][]string)
	require.NoError(t, fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if base := entry.Name(); entry.IsDir() && name != "." && (base[0] == '.' || base == "testdata" || base == "dist") {
			return fs.SkipDir
		}
		if !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return nil
		}
		source, err := fs.ReadFile(tree, name)
		require.NoError(t, err)
		file, err := parser.ParseFile(token.NewFileSet(), name, source, parser.ImportsOnly)
		require.NoError(t, err)
		known := imports[path.Dir(name)]
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			if pkg, ours := strings.CutPrefix(imported+"/", module); ours && !slices.Contains(known, path.Clean(pkg)) {
				known = append(known, path.Clean(pkg))
			}
		}
		imports[path.Dir(name)] = known
		return nil
	}))
	return imports
}

func TestImportsPointDown(t *testing.T) {
	imports := readImports(t, os.DirFS(".."))
	require.Contains(t, imports["worker"], "internal/core")
	for _, line := range checkLayers(layers, imports) {
		t.Error(line)
	}
	for _, l := range layers {
		for _, folder := range l.folders {
			require.DirExists(t, "../"+folder)
		}
	}
}

func TestPlantedImportsBreakTheLayers(t *testing.T) {
	for _, planted := range []struct{ pkg, imported, want string }{
		{"internal/graph/runtime", "internal/core", ""},
		{"internal/jobs", "internal/jobs/router", ""},
		{"internal/wire", "internal/transport/sock", "internal/wire imports internal/transport/sock, which is above it, in transport"},
		{"internal/core/channel", "internal/weights", "internal/core/channel imports internal/weights, which is above it, in features"},
		{"internal/jobs/router", "internal/graph", "internal/jobs/router imports internal/graph, but features do not import each other"},
		{"internal/stray", "tensor", "internal/stray is in 0 layers"},
	} {
		source := fmt.Sprintf("package planted\n\nimport _ %q\n", module+planted.imported)
		tree := fstest.MapFS{planted.pkg + "/planted.go": {Data: []byte(source)}}
		require.Equal(t, planted.want, strings.Join(checkLayers(layers, readImports(t, tree)), "\n"))
	}
	twice := append(slices.Clone(layers), layer{folders: []string{"cuda/gpu"}})
	require.Equal(t, []string{"cuda/gpu is in 2 layers"}, checkLayers(twice, map[string][]string{"cuda/gpu": nil}))
}

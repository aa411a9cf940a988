package internal_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// maxMethods is the most that a reader should have to know of one type.
const maxMethods = 60

// countMethods counts the methods of each type that a package declares, promoted and unexported ones included.
func countMethods(pkg *types.Package) map[string]int {
	counts := make(map[string]int)
	for _, name := range pkg.Scope().Names() {
		if object, ok := pkg.Scope().Lookup(name).(*types.TypeName); ok {
			t := object.Type()
			counts[name] = max(types.NewMethodSet(t).Len(), types.NewMethodSet(types.NewPointer(t)).Len())
		}
	}
	return counts
}

// checkedPackages reads the declarations of the module's packages from source,
// since compiled packages leave out their private types.
func checkedPackages(t *testing.T) (packages []*types.Package) {
	listed := listPackages(t)
	config := types.Config{Importer: importerOf(listed), IgnoreFuncBodies: true, FakeImportC: true}
	positions := token.NewFileSet()
	for path, p := range listed {
		if !isOurs(path) {
			continue
		}
		var files []*ast.File
		for _, name := range slices.Concat(p.GoFiles, p.CgoFiles) {
			file, err := parser.ParseFile(positions, filepath.Join(p.Dir, name), nil, 0)
			require.NoError(t, err)
			files = append(files, file)
		}
		pkg, err := config.Check(path, positions, files, nil)
		require.NoError(t, err)
		packages = append(packages, pkg)
	}
	return packages
}

func TestNoTypeHasTooManyMethods(t *testing.T) {
	packages := checkedPackages(t)
	require.NotEmpty(t, packages)
	for _, pkg := range packages {
		for name, count := range countMethods(pkg) {
			if count > maxMethods {
				t.Errorf("%s.%s has %d methods, and may have %d", pkg.Path(), name, count, maxMethods)
			}
		}
	}
}

func TestPromotedMethodsAreCounted(t *testing.T) {
	const source = `package p
type inner struct{}
func (inner) a()  {}
func (*inner) B() {}
type outer struct{ inner; error }
func (*outer) c() {}`
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "p.go", source, 0)
	require.NoError(t, err)
	pkg, err := new(types.Config).Check("p", files, []*ast.File{file}, nil)
	require.NoError(t, err)
	require.Equal(t, map[string]int{"inner": 2, "outer": 4}, countMethods(pkg))
}

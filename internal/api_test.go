package internal_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"iter"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/record"
)

func TestGoAPIIsRecorded(t *testing.T) {
	record.File{Path: "../api/go.txt"}.Check(t, describeAPI(publicPackages(t)))
}

func isOurs(path string) bool { return strings.HasPrefix(path+"/", module) }

// isPublic leaves out the soak, which is only the command's.
func isPublic(path string) bool {
	return !slices.Contains(strings.Split(path, "/"), "internal") && path != module+"bench/soak"
}

// listedPackage is what `go list` says of a package.
type listedPackage struct {
	ImportPath, Name, Export, Dir string
	GoFiles, CgoFiles             []string
}

// listPackages compiles the module's packages and all that they import, and returns them by import path.
func listPackages(t *testing.T) map[string]listedPackage {
	cmd := exec.Command("go", "list", "-buildvcs=false", "-export", "-deps", "-json=ImportPath,Name,Export,Dir,GoFiles,CgoFiles", "./...")
	cmd.Dir, cmd.Stderr = "..", os.Stderr
	output, err := cmd.Output()
	require.NoError(t, err)
	packages := make(map[string]listedPackage)
	for decoder := json.NewDecoder(bytes.NewReader(output)); decoder.More(); {
		var listed listedPackage
		require.NoError(t, decoder.Decode(&listed))
		packages[listed.ImportPath] = listed
		// Looking at the sources makes `go test` drop its cached result when they change.
		for _, name := range slices.Concat(listed.GoFiles, listed.CgoFiles, []string{"."}) {
			_, _ = os.Stat(filepath.Join(listed.Dir, name))
		}
	}
	return packages
}

func importerOf(listed map[string]listedPackage) types.Importer {
	open := func(path string) (io.ReadCloser, error) { return os.Open(listed[path].Export) }
	return importer.ForCompiler(token.NewFileSet(), "gc", open)
}

// publicPackages returns what another module can import, as the compiler sees it.
func publicPackages(t *testing.T) (packages []*types.Package) {
	listed := listPackages(t)
	for _, path := range slices.Sorted(maps.Keys(listed)) {
		if p := listed[path]; isOurs(path) && p.Name != "main" && p.Export != "" && isPublic(path) {
			imported, err := importerOf(listed).Import(path)
			require.NoError(t, err)
			packages = append(packages, imported)
		}
	}
	return packages
}

// surface collects the lines of an API. They leave out what users cannot depend on:
// the names of parameters, and the hidden name of a type that has a public alias.
type surface struct {
	lines     []string
	aliases   map[string]string // by the name of a hidden type
	described map[string]bool
}

func describeAPI(packages []*types.Package) []string {
	s := surface{aliases: make(map[string]string), described: make(map[string]bool)}
	var exported []types.Object
	for _, p := range packages {
		for _, name := range p.Scope().Names() {
			if object := p.Scope().Lookup(name); object.Exported() {
				exported = append(exported, object)
			}
		}
	}
	for _, object := range exported {
		_, isType := object.(*types.TypeName)
		if named, ok := types.Unalias(object.Type()).(*types.Named); ok && isType && isHidden(named.Obj()) && s.aliases[nameOf(named.Obj())] == "" {
			s.aliases[nameOf(named.Obj())] = nameOf(object)
		}
	}
	for _, object := range exported {
		switch name, spelled := nameOf(object), s.spell(object.Type()); object := object.(type) {
		case *types.Const:
			s.add(name, "const %s = %s", spelled, object.Val().ExactString())
		case *types.Var:
			s.add(name, "var %s", spelled)
		case *types.Func:
			s.add(name, "%s", spelled)
		case *types.TypeName:
			if object.IsAlias() && spelled != name {
				s.add(name, "type = %s", spelled)
			}
		}
	}
	slices.SortFunc(s.lines, func(a, b string) int { // a type, and then its members
		return strings.Compare(strings.Replace(a, ":", " ", 1), strings.Replace(b, ":", " ", 1))
	})
	return s.lines
}

func isHidden(object types.Object) bool {
	return object.Pkg() != nil && isOurs(object.Pkg().Path()) && (!object.Exported() || !isPublic(object.Pkg().Path()))
}

func nameOf(object types.Object) string {
	if object.Pkg() == nil {
		return object.Name()
	}
	path := strings.TrimPrefix(object.Pkg().Path(), module)
	if path+"/" == module {
		path = object.Pkg().Name()
	}
	return path + "." + object.Name()
}

func (s *surface) add(name, format string, args ...any) {
	s.lines = append(s.lines, name+": "+fmt.Sprintf(format, args...))
}

// spell writes a type, and describes each type of ours that can be reached from it.
func (s *surface) spell(t types.Type) string {
	switch t := types.Unalias(t).(type) {
	case *types.Named:
		name := nameOf(t.Obj())
		if alias, ok := s.aliases[name]; ok {
			name = alias
		}
		if p := t.Obj().Pkg(); p != nil && isOurs(p.Path()) && !s.described[name] {
			s.described[name] = true
			s.describe(name, t.Origin())
		}
		return name + enclose("[", spellAll(t.TypeArgs().Types(), s.spell), "]")
	case *types.Pointer:
		return "*" + s.spell(t.Elem())
	case *types.Slice:
		return "[]" + s.spell(t.Elem())
	case *types.Array:
		return fmt.Sprintf("[%d]%s", t.Len(), s.spell(t.Elem()))
	case *types.Map:
		return fmt.Sprintf("map[%s]%s", s.spell(t.Key()), s.spell(t.Elem()))
	case *types.Chan:
		return map[types.ChanDir]string{types.SendRecv: "chan ", types.SendOnly: "chan<- ", types.RecvOnly: "<-chan "}[t.Dir()] + s.spell(t.Elem())
	case *types.Signature:
		return s.signature(t)
	case *types.Struct:
		return "struct{" + strings.Join(spellAll(t.Fields(), func(f *types.Var) string { return f.Name() + " " + s.spell(f.Type()) }), "; ") + "}"
	default:
		return types.TypeString(t, (*types.Package).Name)
	}
}

func (s *surface) signature(t *types.Signature) string {
	typeOf := func(v *types.Var) string { return s.spell(v.Type()) }
	params, results := spellAll(t.Params().Variables(), typeOf), spellAll(t.Results().Variables(), typeOf)
	if last := len(params) - 1; t.Variadic() {
		params[last] = "..." + strings.TrimPrefix(params[last], "[]")
	}
	text := "func" + s.typeParams(t.TypeParams()) + "(" + strings.Join(params, ", ") + ")"
	if len(results) == 1 {
		return text + " " + results[0]
	}
	return text + enclose(" (", results, ")")
}

func (s *surface) typeParams(list *types.TypeParamList) string {
	return enclose("[", spellAll(list.TypeParams(), func(p *types.TypeParam) string { return p.String() + " " + s.spell(p.Constraint()) }), "]")
}

// describe adds a named type, with its fields and methods.
func (s *surface) describe(name string, t *types.Named) {
	kind := "type" + s.typeParams(t.TypeParams())
	switch under := t.Underlying().(type) {
	case *types.Struct:
		s.add(name, "%s struct", kind)
		s.fields(name, under)
	case *types.Interface: // a new method breaks those who implement it, so the line has them all
		s.add(name, "%s interface{%s}", kind, strings.Join(spellAll(under.Methods(), (*types.Func).Name), ", "))
	default:
		s.add(name, "%s %s", kind, s.spell(under))
	}
	ofValue, all := types.NewMethodSet(t), types.NewMethodSet(types.NewPointer(t))
	if types.IsInterface(t) {
		all = ofValue
	}
	for method := range all.Methods() {
		if m := method.Obj(); m.Exported() && ofValue.Lookup(m.Pkg(), m.Name()) != nil {
			s.add(name+"."+m.Name(), "method %s", s.spell(m.Type()))
		} else if m.Exported() {
			s.add(name+"."+m.Name(), "pointer method %s", s.spell(m.Type()))
		}
	}
}

func (s *surface) fields(name string, t *types.Struct) {
	for i := range t.NumFields() {
		field, kind := t.Field(i), "field"
		if field.Embedded() {
			kind = "embedded"
		}
		inner := field.Type()
		if pointer, ok := inner.(*types.Pointer); ok {
			inner = pointer.Elem()
		}
		if field.Exported() {
			s.add(name+"."+field.Name(), "%s", strings.TrimSpace(kind+" "+s.spell(field.Type())+" "+t.Tag(i)))
		} else if promoted, ok := inner.Underlying().(*types.Struct); ok && field.Embedded() {
			s.fields(name, promoted)
		}
	}
}

func spellAll[T any](items iter.Seq[T], spell func(T) string) (spelled []string) {
	for item := range items {
		spelled = append(spelled, spell(item))
	}
	return spelled
}

func enclose(open string, items []string, end string) string {
	if len(items) == 0 {
		return ""
	}
	return open + strings.Join(items, ", ") + end
}

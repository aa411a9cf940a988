package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

// UsageError is a mistake on the command line.
type UsageError struct{ error }

// Usagef returns a UsageError.
func Usagef(format string, args ...any) error { return UsageError{fmt.Errorf(format, args...)} }

// otherVariables are not settings, and are read elsewhere. So is TENSORFERRY_TEST_*.
var otherVariables = []string{
	prefix + "CONFIG", prefix + "DIR", prefix + "SPIN", prefix + "PACK", prefix + "BIN", prefix + "TOKEN",
	prefix + "GRAPH", prefix + "WORKER", prefix + "NODES", prefix + "RUNNER", prefix + "COPY_OVERLAP",
}

// maxMistakes bounds what is said about a file that is not a configuration.
const maxMistakes = 10

// Load resolves the configuration from the file as it is now, an environment such
// as os.Environ() and the flags. The error has a line for each mistake, even in a
// value that a later source overrides. The name is the worker's to check.
func (f *Flags) Load(environ []string) (_ Config, warnings []string, _ error) {
	loaded, err := f.Resolve(environ)
	return loaded.Config, loaded.Warnings, err
}

// Resolved is a configuration, and what was learnt in loading it.
type Resolved struct {
	Config
	Given    []string // the keys that the file, a variable or a flag has set
	Warnings []string
}

// Resolve is Load, and also says which settings were given.
func (f *Flags) Resolve(environ []string) (Resolved, error) {
	c := f.Base
	l := loading{settings: map[string]value{}}
	err := l.load(f, &c, environ)
	return Resolved{c, l.given, l.warnings}, err
}

func (l *loading) load(f *Flags, c *Config, environ []string) error {
	for _, s := range c.settings() {
		l.settings[s.key] = s.value
	}
	variables := map[string]string{}
	for _, entry := range environ {
		if name, text, _ := strings.Cut(entry, "="); strings.HasPrefix(name, prefix) && strings.TrimSpace(text) != "" {
			variables[name] = text
		}
	}
	if path := cmp.Or(f.file, strings.TrimSpace(variables[prefix+"CONFIG"])); path != "" {
		l.note(l.fromFile(path))
	}
	l.fromVariables(variables)
	for key, text := range f.given {
		l.given = append(l.given, key)
		l.note(l.settings[key].set(text))
	}
	if len(l.mistakes) > 0 {
		return errors.Join(l.mistakes...)
	}
	if f.pooled && c.Listen == "" && c.Join+c.JoinFile != "" {
		return Usagef("a token needs --listen, the address at which the pool reaches this worker")
	}
	for _, unset := range new(Default()).settings() {
		needed, own := l.settings[unset.needs], l.settings[unset.key]
		if needed.target == nil || !needed.field().IsZero() {
			continue
		}
		if f.given[unset.key] != "" && own.show() != "false" {
			return Usagef("--%s needs --%s", unset.key, unset.needs)
		} else if own.show() != unset.value.show() {
			l.warnings = append(l.warnings, fmt.Sprintf("%s does nothing without %s", unset.key, unset.needs))
		}
	}
	return nil
}

type loading struct {
	settings map[string]value // by key
	given    []string
	mistakes []error
	warnings []string
}

func (l *loading) note(err error) {
	if err != nil && len(l.mistakes) < maxMistakes {
		l.mistakes = append(l.mistakes, err)
	}
}

func (l *loading) keys() []string { return slices.Sorted(maps.Keys(l.settings)) }

func (l *loading) fromFile(path string) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s: the configuration must be a regular file, which a reload can read again", path)
	}
	data, err := yamlfile.Read(path)
	if err != nil {
		return err
	}
	file, err := yamlfile.Parse(path, data)
	if err != nil {
		return err
	}
	if file.Root.Kind != yaml.MappingNode {
		return file.Errorf(file.Root, `expected lines such as "arena: 8GiB", with a space after the colon`)
	}
	for key, node := range yamlfile.Pairs(file.Root) {
		l.given = append(l.given, key.Value)
		if v, known := l.settings[key.Value]; !known {
			l.note(file.UnknownKey(key, l.keys()))
		} else if v.read != nil {
			l.note(v.read(file, node))
		} else if err := v.setNode(node); err != nil {
			l.note(file.Errorf(key, "%s: %v", key.Value, err))
		}
	}
	return nil
}

func (v value) setNode(node *yaml.Node) error {
	if node.Kind == yaml.SequenceNode && v.isList() {
		var items []string
		for _, item := range node.Content {
			items = append(items, item.Value)
			if item.Kind != yaml.ScalarNode {
				return errors.New("expected a list of plain values, as in [gpu=h100, llama]")
			}
		}
		return v.set(strings.Join(items, ","))
	} else if node.Kind != yaml.ScalarNode {
		return errors.New("expected a plain value, not a list or a mapping")
	} else if yamlfile.IsNull(node) {
		return v.set("")
	}
	return v.set(node.Value)
}

func (l *loading) fromVariables(variables map[string]string) {
	for _, key := range l.keys() {
		name, v := variable(key), l.settings[key]
		text, given := variables[name]
		if !given {
			continue
		}
		delete(variables, name)
		l.given = append(l.given, key)
		if err := v.set(text); err != nil {
			l.note(fmt.Errorf("%s: %w", name, err))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		if slices.Contains(otherVariables, name) || strings.HasPrefix(name, prefix+"TEST_") {
			continue
		}
		warning := "the variable " + name + " is unknown, and is ignored"
		if key, near := yamlfile.Nearest(strings.TrimPrefix(name, prefix), append(l.keys(), "config", "dir")); near {
			warning += "; did you mean " + variable(key) + "?"
		}
		l.warnings = append(l.warnings, warning)
	}
}

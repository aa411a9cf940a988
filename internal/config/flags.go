package config

import (
	"maps"
	"reflect"
	"slices"

	"github.com/spf13/pflag"
)

// Flags remembers which settings a command line gave.
type Flags struct {
	// Base has the settings that nothing else gives. It is Default() unless the caller changes it.
	Base Config

	file   string
	pooled bool              // the command heeds the settings of a pool
	given  map[string]string // by key
}

// Register adds --config to a command's flags, and a flag for every setting but
// those excepted. A malformed value is an error of the command line's parsing.
func Register(set *pflag.FlagSet, except ...string) *Flags {
	return register(set, func(key string) bool { return !slices.Contains(except, key) })
}

// RegisterOnly is Register for a command that heeds only some settings.
func RegisterOnly(set *pflag.FlagSet, keys ...string) *Flags {
	return register(set, func(key string) bool { return slices.Contains(keys, key) })
}

func register(set *pflag.FlagSet, wanted func(key string) bool) *Flags {
	f := &Flags{Base: Default(), given: map[string]string{}, pooled: wanted("listen")}
	set.StringVar(&f.file, "config", "", "a YAML `FILE` of settings, which "+prefix+"* variables and flags override")
	for _, s := range new(Default()).settings() {
		if !wanted(s.key) || s.value.read != nil {
			continue
		}
		added := set.VarPF(flag{f, s}, s.key, "", s.help)
		if s.value.field().Kind() == reflect.Bool {
			added.NoOptDefVal = "true"
		}
	}
	return f
}

// Args returns the arguments that give `tensorferry worker` the same settings,
// but for those excepted, if it inherits the environment and the working
// directory. It then reads the file itself, so that it can reload it.
func (f *Flags) Args(except ...string) (args []string) {
	if f.file != "" {
		args = append(args, "--config="+f.file)
	}
	for _, key := range slices.Sorted(maps.Keys(f.given)) {
		if !slices.Contains(except, key) {
			args = append(args, "--"+key+"="+f.given[key])
		}
	}
	return args
}

type flag struct {
	flags *Flags
	setting
}

func (f flag) Type() string   { return f.value.field().Kind().String() }
func (f flag) String() string { return f.value.show() }

func (f flag) Set(text string) error {
	if f.value.isList() {
		text = f.flags.given[f.key] + "," + text
	}
	f.flags.given[f.key] = text
	return f.value.set(text)
}

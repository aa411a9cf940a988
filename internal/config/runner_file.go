package config

import (
	"errors"
	"maps"
	"path/filepath"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

// commands is a setting that only the file can give.
func commands(target *[]Runner) value {
	return value{
		target: target,
		set:    func(string) error { return errors.New("runners can be listed only in the configuration file") },
		show:   func() string { return "" },
		read: func(file *yamlfile.File, list *yaml.Node) error {
			if list.Kind != yaml.SequenceNode && !yamlfile.IsNull(list) {
				return file.Errorf(list, `runners: expected a list, each entry of which starts with "- name:"`)
			}
			for _, entry := range list.Content {
				spec, err := readRunner(file, entry)
				if err != nil {
					return err
				} else if err := spec.Check(*target); err != nil {
					return file.Errorf(entry, "%v", err)
				}
				*target = append(*target, spec)
			}
			return nil
		},
	}
}

func readRunner(file *yamlfile.File, entry *yaml.Node) (spec Runner, err error) {
	if entry.Kind != yaml.MappingNode {
		return spec, file.Errorf(entry, `a runner must be a mapping, of lines such as "name: embed"`)
	}
	fields := map[string]value{
		"name": text(&spec.Name), "dir": text(&spec.Dir), "channel": text(&spec.Channel), "graph": text(&spec.Graph),
		"nodes":  labels(&spec.Nodes),
		"labels": labels(&spec.Labels), "mandatory-labels": labels(&spec.MandatoryLabels),
		"concurrency": count(&spec.Concurrency, 1), "min": count(&spec.Min, 0),
		"max": count(&spec.Max, 1), "idle": duration(&spec.Idle),
		"start-timeout": duration(&spec.StartTimeout),
	}
	for key, node := range yamlfile.Pairs(entry) {
		switch field, plain := fields[key.Value]; {
		case plain:
			err = field.setNode(node)
			if key.Value == "idle" {
				spec.Idle = max(spec.Idle, 1) // zero would mean the default
			}
		case key.Value == "command":
			spec.Command, err = yamlfile.Command(node)
		case key.Value == "env":
			spec.Env, err = readEnvironment(node)
		default:
			return spec, file.UnknownKey(key, append(slices.Sorted(maps.Keys(fields)), "command", "env"))
		}
		if err != nil {
			return spec, file.Errorf(key, "%s: %v", key.Value, err)
		}
	}
	if !filepath.IsAbs(spec.Dir) {
		spec.Dir, err = filepath.Abs(filepath.Join(filepath.Dir(file.Name), spec.Dir))
	}
	return spec, err
}

func readEnvironment(node *yaml.Node) (env []string, _ error) {
	malformed := errors.New(`expected lines such as "NAME: value"`)
	if node.Kind != yaml.MappingNode && !yamlfile.IsNull(node) {
		return nil, malformed
	}
	for name, text := range yamlfile.Pairs(node) {
		env = append(env, name.Value+"="+text.Value)
		if text.Kind != yaml.ScalarNode {
			return nil, malformed
		}
	}
	return env, nil
}

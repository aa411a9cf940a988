package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

// maxSharedValue has room for the most labels, with their commas.
const maxSharedValue = wire.MaxLabels * (wire.MaxName + 1)

// SharedKeys lists the settings that a pool may share: those that a reload applies, except
// the runners. A worker starts only the commands that its own file lists.
func SharedKeys() (keys []string) {
	for _, s := range new(Config).settings() {
		if s.live && s.value.read == nil {
			keys = append(keys, s.key)
		}
	}
	return keys
}

// ChangeShared returns a pool's shared settings after some changes, in which an empty value removes its key.
// It refuses a result that a worker with no settings of its own could not apply.
func ChangeShared(shared, changes map[string]string) (map[string]string, error) {
	next := make(map[string]string)
	maps.Copy(next, shared)
	for _, key := range slices.Sorted(maps.Keys(changes)) {
		if err := checkSharedKey(key); err != nil && shared[key] == "" {
			return nil, err
		} else if len(changes[key]) > maxSharedValue {
			return nil, fmt.Errorf("%s: the value is longer than the limit of %d bytes", key, maxSharedValue)
		}
		next[key] = strings.TrimSpace(changes[key])
	}
	maps.DeleteFunc(next, func(_, text string) bool { return text == "" })
	_, _, err := Default().WithShared(next, nil)
	return next, err
}

// WithShared returns c with a pool's shared settings, except for the keys that the worker's own
// configuration gives. It also returns the shared keys that were left out for that reason.
func (c Config) WithShared(shared map[string]string, given []string) (_ Config, overridden []string, _ error) {
	values := make(map[string]value)
	for _, s := range c.settings() {
		values[s.key] = s.value
	}
	for _, key := range slices.Sorted(maps.Keys(shared)) {
		if err := checkSharedKey(key); err != nil {
			return c, nil, err
		}
		if slices.Contains(given, key) {
			overridden = append(overridden, key)
		} else if err := values[key].set(shared[key]); err != nil {
			return c, nil, fmt.Errorf("%s: %w", key, err)
		}
	}
	return c, overridden, label.Check(slices.Concat(c.Labels, c.MandatoryLabels))
}

func checkSharedKey(key string) error {
	keys := SharedKeys()
	isKey := func(s setting) bool { return s.key == key }
	switch {
	case slices.Contains(keys, key):
		return nil
	case key == "runners":
		return errors.New("runners cannot be shared: a worker starts only the commands that its own file lists")
	case slices.ContainsFunc(new(Config).settings(), isKey):
		return fmt.Errorf("%s cannot be shared, because it needs a restart; these can: %s",
			key, strings.Join(keys, ", "))
	}
	if nearest, near := yamlfile.Nearest(key, keys); near {
		return fmt.Errorf("the setting %.80q is unknown; did you mean %s?", key, nearest)
	}
	return fmt.Errorf("the setting %.80q is unknown; these can be shared: %s", key, strings.Join(keys, ", "))
}

package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

func clusterConfigCommand() *cobra.Command {
	set := poolCommand("set KEY=VALUE...", "Change the settings that all workers share", 1,
		func(ctx context.Context, pool *api.Client, args []string) error {
			changes, err := parseSettings(args)
			if err != nil {
				return usage(err)
			}
			settings, err := pool.ChangeSettings(ctx, changes)
			if err != nil {
				return err
			}
			return printLine(fmt.Sprint("the shared settings are at version ", settings.Version))
		})
	set.Args = cobra.MinimumNArgs(1)
	set.Long = `Change the settings that all workers share. The changes make one new version, and
KEY= removes a key. A worker's own file, variables and flags override a shared setting.

The keys are ` + strings.Join(config.SharedKeys(), ", ") + "."
	set.Example = "  tensorferry cluster config set max-jobs=64 log-level=warn --state /var/lib/tf"
	show := statusView("show", "Show the shared settings, and the workers that differ",
		func(s *api.Status) any { return s.Settings }, tabulateSettings)
	return group("config", "Set and show the settings that a pool's workers share", set, show)
}

func parseSettings(args []string) (map[string]string, error) {
	changes := make(map[string]string)
	for _, arg := range args {
		key, value, found := strings.Cut(arg, "=")
		if !found {
			return nil, fmt.Errorf("%.80q is not KEY=VALUE, or KEY= to remove a key", arg)
		}
		if _, repeated := changes[key]; repeated {
			return nil, fmt.Errorf("%.80q is given twice; separate several labels with commas", key)
		}
		changes[key] = value
	}
	return changes, nil
}

func tabulateSettings(t table, s *api.Status) {
	t.row("version %d", s.Settings.Version)
	t.head(len(s.Settings.Values), "\nKEY\tVALUE\tOVERRIDDEN BY")
	for _, key := range slices.Sorted(maps.Keys(s.Settings.Values)) {
		var workers []string
		for _, w := range s.Workers {
			if slices.Contains(w.Settings.Overridden, key) {
				workers = append(workers, w.Name)
			}
		}
		t.row("%s\t%s\t%s", key, s.Settings.Values[key], strings.Join(workers, ", "))
	}
	listWorkersBehind(t, s)
}

// listWorkersBehind gives a line to each worker that does not have the latest shared settings in force.
func listWorkersBehind(t table, s *api.Status) {
	for _, w := range s.Workers {
		switch w.Settings.State {
		case state.SettingsLagging:
			t.row("%s lags: it has version %d of the shared settings, not %d",
				w.Name, w.Settings.Version, s.Settings.Version)
		case state.SettingsRefused:
			t.row("%s refused version %d of the shared settings, and keeps version %d: %s",
				w.Name, w.Settings.Refused, w.Settings.Version, w.Settings.Reason)
		}
	}
}

package main

import (
	"context"
	"slices"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// liveWorkers asks none of them, so it is quick even if one is stopped.
func liveWorkers() []string {
	dir, err := rundir.Open("")
	if err != nil {
		return nil
	}
	defer dir.Close()
	return slices.DeleteFunc(dir.Workers(), func(name string) bool {
		_, held := dir.Holder(name)
		return !held
	})
}

// namesIn returns some names from the status of a worker, or of all if it is "".
func namesIn(cmd *cobra.Command, worker string, pick func(*wire.Status) []string) (names []string) {
	dir, err := rundir.Open("")
	if err != nil {
		return nil
	}
	defer dir.Close()
	if worker != "" {
		ctx, cancel := context.WithTimeout(cmd.Context(), survey.Patience)
		defer cancel()
		if status, err := admin.Status(ctx, dir, worker); err == nil {
			names = pick(status)
		}
	} else {
		for _, w := range survey.All(cmd.Context(), dir, survey.Patience) {
			if w.Status != nil {
				names = append(names, pick(w.Status)...)
			}
		}
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), needsQuoting)
}

// needsQuoting reports a name that is not safe to offer. Other programs choose
// names, and cobra's scripts pass them through the shell's expansions.
func needsQuoting(name string) bool {
	return strings.ContainsFunc(name, func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("-_./:+@,", r)
	})
}

func channelNames(s *wire.Status) (names []string) {
	for _, channel := range s.Channels {
		names = append(names, channel.Name)
	}
	return names
}

func keyNames(s *wire.Status) (names []string) {
	for _, key := range s.Keys {
		names = append(names, key.Name)
	}
	return names
}

func graphNames(s *wire.Status) (names []string) {
	for _, graph := range s.Graphs {
		names = append(names, graph.Name)
	}
	return names
}

// chosenWorker returns the --worker that has been typed so far, or "".
func chosenWorker(cmd *cobra.Command) string {
	if flag := cmd.Flag("worker"); flag != nil {
		return flag.Value.String()
	}
	return ""
}

func completeWorkers(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	return matching(liveWorkers(), typed), cobra.ShellCompDirectiveNoFileComp
}

func completeOwnChannels(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	return matching(namesIn(cmd, chosenWorker(cmd), channelNames), typed), cobra.ShellCompDirectiveNoFileComp
}

func completeGraphs(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	return matching(namesIn(cmd, chosenWorker(cmd), graphNames), typed), cobra.ShellCompDirectiveNoFileComp
}

// completeAddresses offers the workers, and after the slash, what that one has.
func completeAddresses(pick func(*wire.Status) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) (addresses []string, _ cobra.ShellCompDirective) {
		worker, _, chosen := strings.Cut(typed, "/")
		if !chosen {
			for _, name := range liveWorkers() {
				addresses = append(addresses, name+"/")
			}
			return matching(addresses, typed), cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveNoSpace
		}
		if wire.CheckWorkerName(worker) == nil {
			for _, name := range namesIn(cmd, worker, pick) {
				addresses = append(addresses, worker+"/"+name)
			}
		}
		return matching(addresses, typed), cobra.ShellCompDirectiveNoFileComp
	}
}

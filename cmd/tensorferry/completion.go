package main

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tensorferry/tensorferry/cuda/gpu"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// addCompletion adds the command that prints the shells' scripts, and tells cobra
// what each flag and operand takes. It goes by their placeholders in the help, so
// a new `FILE` or `DEVICE` needs nothing here.
func addCompletion(root *cobra.Command) {
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	completeBelow(root)

	root.InitDefaultCompletionCmd()
	cmd, _, _ := root.Find([]string{"completion"})
	cmd.Short = "Print a script that completes commands, workers and devices in a shell"
	cmd.RunE = showHelp // or any word would be a shell
}

func completeBelow(parent *cobra.Command) {
	for _, cmd := range parent.Commands() {
		completeBelow(cmd)
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			placeholder, _ := pflag.UnquoteUsage(flag)
			complete, named := flagCompleters[flag.Name]
			if !named {
				complete = placeholderCompleters[placeholder]
			}
			if complete != nil {
				_ = cmd.RegisterFlagCompletionFunc(flag.Name, complete)
			}
		})
		cmd.ValidArgsFunction = operandCompleter(cmd)
	}
}

// flagCompleters go by a flag's name, and come before placeholderCompleters.
var flagCompleters = map[string]cobra.CompletionFunc{
	"worker":     offer(liveWorkers),
	"via":        offer(liveWorkers),
	"config":     files("yaml", "yml"),
	"input":      files("safetensors", "npy"),
	"copy-path":  words("auto", "all", "batch", "loop", "kernel", "packed"),
	"log-level":  words("debug", "info", "warn", "error"),
	"log-format": words("text", "json"),
}

var placeholderCompleters = map[string]cobra.CompletionFunc{
	"FILE":             cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault),
	"WORKLOAD":         cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault),
	"DIR":              cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs),
	"DEVICE":           offer(deviceNames),
	"CHANNEL":          completeOnWorker(channelNames),
	"CACHE":            completeOnWorker(cacheNames),
	"GRAPH":            completeOnWorker(graphNames),
	"[WORKER/]CHANNEL": completeAddresses(channelNames),
	"[WORKER/]KEY":     completeAddresses(keyNames),
}

func operandCompleter(cmd *cobra.Command) cobra.CompletionFunc {
	_, operands, _ := strings.Cut(cmd.Use, " ")
	if strings.HasPrefix(operands, "[-- COMMAND") {
		return func(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			if len(args) == 0 {
				return nil, cobra.ShellCompDirectiveNoFileComp
			}
			return nil, cobra.ShellCompDirectiveDefault
		}
	}
	placeholder, _, _ := strings.Cut(operands, " ")
	complete := placeholderCompleters[placeholder]
	switch {
	case complete == nil:
		return nil
	case placeholder == "FILE" && cmd.Parent().Name() == "graph":
		complete = fileOperand("yaml", "yml")
	case placeholder == "FILE":
		complete = fileOperand("safetensors", "npy")
	}
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return complete(cmd, args, typed)
	}
}

func files(extensions ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(extensions, cobra.ShellCompDirectiveFilterFileExt)
}

// fileOperand is files, but lists them itself for an empty word. There cobra adds the
// required flags to the answer, which a shell would take for extensions and evaluate.
func fileOperand(extensions ...string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) (names []string, _ cobra.ShellCompDirective) {
		if typed != "" {
			return files(extensions...)(cmd, args, typed)
		}
		for _, extension := range extensions {
			found, _ := filepath.Glob("*." + extension)
			names = append(names, found...)
		}
		return slices.DeleteFunc(names, needsQuoting), cobra.ShellCompDirectiveDefault
	}
}

// offer completes a word from a list, which may depend on the command line so far.
func offer(list func(*cobra.Command) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		return matching(list(cmd), typed), cobra.ShellCompDirectiveNoFileComp
	}
}

func words(choices ...string) cobra.CompletionFunc {
	return offer(func(*cobra.Command) []string { return slices.Clone(choices) })
}

func matching(choices []string, typed string) []string {
	return slices.DeleteFunc(choices, func(choice string) bool { return !strings.HasPrefix(choice, typed) })
}

func deviceNames(*cobra.Command) []string {
	devices := []string{"auto", "cpu"}
	gpus, _ := gpu.List()
	for _, info := range gpus {
		devices = append(devices, cobra.CompletionWithDesc(fmt.Sprint("cuda:", info.Ordinal), info.Name))
	}
	return devices
}

// liveWorkers asks none of them, so it is quick even if one is stopped.
func liveWorkers(*cobra.Command) []string {
	dir, err := rundir.Open("")
	if err != nil {
		return nil
	}
	defer dir.Close()
	return slices.DeleteFunc(dir.Workers(), func(name string) bool { return !dir.Running(name) })
}

// namesIn returns some names from the status of a worker, or of all if it is "".
func namesIn(cmd *cobra.Command, worker string, pick func(*wire.Status) []string) (names []string) {
	dir, err := rundir.Open("")
	if err != nil {
		return nil
	}
	defer dir.Close()
	if worker != "" {
		ctx, cancel := context.WithTimeout(cmd.Context(), survey.Timeout)
		defer cancel()
		if status, err := admin.Status(ctx, dir, worker); err == nil {
			names = pick(status)
		}
	} else {
		for _, w := range survey.All(cmd.Context(), dir) {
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

func cacheNames(s *wire.Status) (names []string) {
	for _, cache := range s.Cache.Caches {
		names = append(names, cache.Name)
	}
	return names
}

func graphNames(s *wire.Status) (names []string) {
	for _, graph := range s.Graphs {
		names = append(names, graph.Name)
	}
	return names
}

// completeOnWorker offers what the --worker typed so far has, or without one, what all have.
func completeOnWorker(pick func(*wire.Status) []string) cobra.CompletionFunc {
	return offer(func(cmd *cobra.Command) []string {
		if flag := cmd.Flag("worker"); flag != nil {
			return namesIn(cmd, flag.Value.String(), pick)
		}
		return namesIn(cmd, "", pick)
	})
}

// completeAddresses offers the workers, and after the slash, what that one has.
func completeAddresses(pick func(*wire.Status) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) (addresses []string, _ cobra.ShellCompDirective) {
		worker, _, chosen := strings.Cut(typed, "/")
		if !chosen {
			for _, name := range liveWorkers(cmd) {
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

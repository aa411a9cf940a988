package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tensorferry/tensorferry/cuda/gpu"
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
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() } // or any word would be a shell
}

func completeBelow(parent *cobra.Command) {
	for _, cmd := range parent.Commands() {
		completeBelow(cmd)
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if complete := flagCompleter(flag); complete != nil {
				_ = cmd.RegisterFlagCompletionFunc(flag.Name, complete)
			}
		})
		if complete := operandCompleter(cmd); complete != nil {
			cmd.ValidArgsFunction = complete
		}
	}
}

func flagCompleter(flag *pflag.Flag) cobra.CompletionFunc {
	switch flag.Name {
	case "worker", "via":
		return completeWorkers
	case "config":
		return files("yaml", "yml")
	case "input":
		return files("safetensors", "npy")
	case "copy-path":
		return words("auto", "all", "batch", "loop", "kernel", "packed")
	case "log-level":
		return words("debug", "info", "warn", "error")
	case "log-format":
		return words("text", "json")
	}
	placeholder, _ := pflag.UnquoteUsage(flag)
	return placeholderCompleter(placeholder)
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
	complete := placeholderCompleter(placeholder)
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

func placeholderCompleter(placeholder string) cobra.CompletionFunc {
	switch placeholder {
	case "FILE", "WORKLOAD":
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	case "DIR":
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
	case "DEVICE":
		return completeDevices
	case "CHANNEL":
		return completeOwnChannels
	case "GRAPH":
		return completeGraphs
	case "WORKER/CHANNEL":
		return completeAddresses(channelNames)
	case "WORKER/KEY":
		return completeAddresses(keyNames)
	}
	return nil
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

func words(choices ...string) cobra.CompletionFunc {
	return func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		return matching(choices, typed), cobra.ShellCompDirectiveNoFileComp
	}
}

func matching(choices []string, typed string) []string {
	return slices.DeleteFunc(slices.Clone(choices), func(choice string) bool { return !strings.HasPrefix(choice, typed) })
}

func completeDevices(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	devices := []string{"auto", "cpu"}
	gpus, _ := gpu.List()
	for _, info := range gpus {
		devices = append(devices, cobra.CompletionWithDesc(fmt.Sprint("cuda:", info.Ordinal), info.Name))
	}
	return matching(devices, typed), cobra.ShellCompDirectiveNoFileComp
}

package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tensorferry/tensorferry/internal/testutil/record"
)

func TestCommandLineIsRecorded(t *testing.T) {
	record.File{Path: "../../api/commands.txt"}.Check(t, describeCommand(rootCommand()))
}

// describeCommand gives a command one line, with all that a caller must pass, and
// each flag another. So a new flag is an addition, unless it is required.
func describeCommand(cmd *cobra.Command) []string {
	path := cmd.CommandPath()
	var needs, lines []string
	for _, word := range strings.Fields(cmd.Use)[1:] {
		if strings.HasPrefix(strings.TrimLeft(word, "[("), "-") {
			break
		}
		needs = append(needs, word)
	}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden {
			return
		}
		if flag.Annotations[cobra.BashCompOneRequiredFlag] != nil {
			needs = append(needs, "--"+flag.Name)
		}
		takes, _ := pflag.UnquoteUsage(flag)
		if flag.NoOptDefVal != "" {
			takes = "switch"
		} else if _, repeats := flag.Value.(pflag.SliceValue); repeats {
			takes += "..."
		}
		lines = append(lines, fmt.Sprintf("%s --%s: %s, default %q", path, flag.Name, takes, flag.DefValue))
		if flag.Shorthand != "" {
			lines = append(lines, fmt.Sprintf("%s -%s: --%s", path, flag.Shorthand, flag.Name))
		}
	})
	for _, child := range cmd.Commands() {
		if !child.Hidden {
			lines = append(lines, describeCommand(child)...)
		}
	}
	if len(needs) > 0 {
		path += ": " + strings.Join(needs, " ")
	}
	return append([]string{path}, lines...)
}

package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// addTraceparentFlag adds --traceparent for what a command sends, such as "the pass".
func addTraceparentFlag(cmd *cobra.Command, traceparent *string, what string) {
	usage := "the W3C `TRACEPARENT` of the trace that " + what + " belongs to"
	cmd.Flags().Func("traceparent", usage, func(text string) (err error) {
		*traceparent, err = wire.ParseTraceparent(text)
		return err
	})
}

// printTraceparent prints that of a pass, if it has one. It keeps out of a standard output that takes the file.
func printTraceparent(pass *client.Pass, fileOnStdout bool) {
	out := os.Stdout
	if fileOnStdout {
		out = os.Stderr
	}
	if traceparent := pass.Traceparent(); traceparent != "" {
		_, _ = fmt.Fprintln(out, "traceparent", printable(traceparent))
	}
}

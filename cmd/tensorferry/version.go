package main

import (
	"cmp"
	"fmt"
	"runtime"

	zmq "github.com/pebbe/zmq4"
	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry"
	"github.com/tensorferry/tensorferry/internal/buildinfo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func versionCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print the version and commit, and the versions of the protocol, Go and libzmq",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return printVersion(asJSON) },
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// addVersionFlag makes --version the same as the command.
func addVersionFlag(root *cobra.Command) {
	var wanted, asJSON bool
	root.Flags().BoolVar(&wanted, "version", false, "print the version")
	root.Flags().BoolVar(&asJSON, "json", false, "with --version: print JSON")
	root.RunE = func(cmd *cobra.Command, _ []string) error {
		if wanted {
			return printVersion(asJSON)
		} else if asJSON {
			return usagef("--json needs --version, or a command")
		}
		return cmd.Help()
	}
}

func printVersion(asJSON bool) error {
	major, minor, patch := zmq.Version()
	v := struct {
		Version  string `json:"version"`
		Commit   string `json:"commit"`
		Protocol int    `json:"protocol"`
		Go       string `json:"go"`
		Libzmq   string `json:"libzmq"`
	}{tensorferry.Version(), buildinfo.Commit(), wire.Version, runtime.Version(),
		fmt.Sprintf("%d.%d.%d", major, minor, patch)}
	if asJSON {
		return printJSON(v)
	}
	_, err := fmt.Printf("tensorferry %s\ncommit      %s\nprotocol    %d\ngo          %s\nlibzmq      %s\n",
		v.Version, cmp.Or(v.Commit, "unknown"), v.Protocol, v.Go, v.Libzmq)
	return err
}

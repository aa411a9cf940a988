package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/launch"
	"github.com/tensorferry/tensorferry/internal/config"
)

const maxCPUWorkers = 256

func upCommand() *cobra.Command {
	u := launch.Up{OnReady: func(workers []string) { fmt.Println("ready:", strings.Join(workers, " ")) }}
	cmd := &cobra.Command{
		Use:   "up [-- COMMAND...]",
		Short: "Run a worker for each GPU, and restart those that die",
		Long: `Run a worker for each visible GPU, named gpu0, gpu1 and so on, or else one in
CPU mode, named cpu0. A worker that dies is restarted.

COMMAND starts once all are ready. When it ends they stop, and up exits with its
status. SIGTERM drains the workers, SIGINT stops them at once, and SIGHUP reloads
them. With --http, each worker takes the next port.`,
		Example: "  tensorferry up --arena 8GiB --http 7450\n  tensorferry up --cpu 2 -- python pipeline.py",
	}
	u.Flags = config.Register(cmd.Flags(), "name")
	cmd.Flags().IntVar(&u.CPUs, "cpu", 0, "run `N` workers in CPU mode, whatever GPUs there are")
	cmd.Flags().BoolVar(&u.RequireGPU, "require-gpu", false, "fail if there is no GPU")
	prefix := cmd.Flags().String("name-prefix", "",
		"name the workers `PREFIX`-gpu0 and so on (default in a pool: the host's name)")
	cmd.MarkFlagsMutuallyExclusive("cpu", "require-gpu")
	cmd.MarkFlagsMutuallyExclusive("cpu", "device")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
			return usagef("put -- before the command %q", args[0])
		} else if cmd.Flags().Changed("cpu") && (u.CPUs < 1 || u.CPUs > maxCPUWorkers) {
			return usagef("--cpu must be from 1 to %d", maxCPUWorkers)
		}
		s, err := loadSettings(u.Flags, nil)
		if err != nil {
			return err
		}
		if cmd.Flags().Changed("name-prefix") {
			u.Prefix = prefix
		}
		u.Config, u.Log, u.Command = s.Config, s.log, args
		u.OnReload = func() {
			if loaded, err := s.load(); err == nil {
				s.logging.Set(loaded.LogLevel, loaded.LogFormat)
			}
		}
		status, err := u.Run(cmd.Context())
		if status != 0 {
			return exitStatus(status)
		}
		return s.failed(err)
	}
	return cmd
}

package main

import (
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/logging"
	"github.com/tensorferry/tensorferry/internal/pool/coordinator"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/proc"
)

func coordinatorCommand() *cobra.Command {
	config := coordinator.Config{Stable: coordinator.DefaultStable, Silence: state.DefaultSilence}
	var logFormat string
	cmd := &cobra.Command{
		Use:   "coordinator --listen HOST:PORT --state DIR",
		Short: "Keep a pool's state, and admit its workers",
		Example: "  tensorferry coordinator --listen 0.0.0.0:7400 --advertise head.example " +
			"--state /var/lib/tensorferry",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			etcd := config.Etcd
			secured := etcd.CA+etcd.Cert+etcd.Key != ""
			plain := func(url string) bool { return !strings.HasPrefix(url, "https://") }
			if secured && slices.ContainsFunc(etcd.URLs, plain) {
				return usagef("the TLS options need --etcd URLs that start with https://")
			} else if len(etcd.URLs) == 0 && (secured || cmd.Flags().Changed("etcd-prefix")) {
				return usagef("the --etcd-... options need --etcd")
			} else if config.Silence < 2*state.BeatEvery {
				return usagef("--worker-timeout must be at least %v", 2*state.BeatEvery)
			} else if config.API.Listen == "" && config.API.Cert+config.API.Key != "" {
				return usagef("--api-cert and --api-key need --api")
			} else if (config.API.Cert == "") != (config.API.Key == "") {
				return usagef("give both --api-cert and --api-key, or neither")
			} else if logFormat != "text" && logFormat != "json" {
				return usagef("--log-format must be text or json")
			}
			var logs logging.Switch
			logs.Set(slog.LevelInfo, logFormat)
			config.Log, config.Stable = logs.Logger(os.Stderr), max(config.Stable, time.Nanosecond)
			c, err := coordinator.Start(cmd.Context(), config)
			if err != nil && cmd.Context().Err() != nil {
				return nil // it was asked to stop, which is no failure
			} else if err != nil {
				return fmt.Errorf("the coordinator cannot start: %w", err)
			}
			defer c.Close()
			if address := c.APIAddress(); address != "" {
				config.Log.Info("serving the API", "url", "https://"+address)
			}
			config.Log.Info("available", "address", c.Address())
			proc.Notify(config.Log, daemon.SdNotifyReady)
			<-cmd.Context().Done()
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&config.Listen, "listen", "", "the `HOST:PORT` at which to serve workers")
	flags.StringVar(&config.Advertise, "advertise", "", "the `ADDR` that workers dial, if it is not that")
	flags.StringVar(&config.State, "state", "", "the `DIR` of the embedded etcd, and of the operators' socket")
	flags.StringVar(&config.API.Listen, "api", "", "the `HOST:PORT` at which to serve the HTTP API (default: off)")
	flags.StringVar(&config.API.Cert, "api-cert", "", "the `FILE` of a certificate for it (default: the pool's key)")
	flags.StringVar(&config.API.Key, "api-key", "", "the `FILE` of that certificate's key")
	flags.StringArrayVar(&config.Etcd.URLs, "etcd", nil, "a `URL` of the site's own etcd; may be repeated")
	flags.StringVar(&config.Etcd.CA, "etcd-ca", "", "the `FILE` of its certificate authority")
	flags.StringVar(&config.Etcd.Cert, "etcd-cert", "", "the `FILE` of a client certificate for it")
	flags.StringVar(&config.Etcd.Key, "etcd-key", "", "the `FILE` of that certificate's key")
	flags.StringVar(&config.Etcd.Prefix, "etcd-prefix", "/tensorferry", "the `PREFIX` of the pool's keys in it")
	flags.Var((*durationFlag)(&config.Stable), "stable-window",
		"how long a graph's workers must be ready before it is deployed")
	flags.Var((*durationFlag)(&config.Silence), "worker-timeout",
		"how long a worker may be silent before it counts as lost")
	flags.StringVar(&logFormat, "log-format", "text", "the log's `FORMAT`: text or json")
	_ = cmd.MarkFlagRequired("listen")
	_ = cmd.MarkFlagRequired("state")
	return cmd
}

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/launch"
	"github.com/tensorferry/tensorferry/internal/cli/ondemand"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/pool/member"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/shm"
	"github.com/tensorferry/tensorferry/worker"
)

func workerCommand() *cobra.Command {
	var untilEOF bool
	cmd := &cobra.Command{
		Use:   "worker --name NAME",
		Short: "Run one worker",
		Long: `Run one worker.

SIGTERM drains it, SIGINT stops it at once, and SIGHUP reloads its configuration.`,
		Example: "  tensorferry worker --name a --device cuda:0 --arena 8GiB",
		Args:    cobra.NoArgs,
	}
	flags := config.Register(cmd.Flags())
	cmd.Flags().BoolVar(&untilEOF, "until-eof", false,
		"also stop when standard input ends, as it does when a parent that holds it dies")
	var parent *launch.Supervision
	readParent := func(text string) error { return json.Unmarshal([]byte(text), &parent) }
	cmd.Flags().Func(launch.SupervisionFlag, "", readParent)
	_ = cmd.Flags().MarkHidden(launch.SupervisionFlag)
	onDemand := cmd.Flags().Bool(ondemand.Flag, false, "")
	_ = cmd.Flags().MarkHidden(ondemand.Flag)
	load := func() (*settings, error) {
		if *onDemand {
			return loadOnDemandSettings(flags)
		}
		return loadSettings(flags, parent)
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		s, err := load()
		if err != nil {
			return err
		}
		if s.Name == "" && !cmd.Flags().Changed("name") {
			return usagef(`a worker needs a name: give --name, TENSORFERRY_NAME, or "name" in the configuration file`)
		}
		err = runWorker(cmd.Context(), s, untilEOF)
		if parent != nil && (errors.As(err, new(wire.DrainError)) || errors.Is(err, wire.Rejected)) {
			s.log.Error(err.Error(), "worker", s.Name)
			return exitStatus(proc.FailedForGood)
		}
		return s.failed(err)
	}
	return cmd
}

// runWorker stops when ctx ends, after a drain if SIGTERM ended it.
func runWorker(ctx context.Context, s *settings, untilEOF bool) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	token, err := s.Token()
	if err != nil && (!errors.Is(err, os.ErrNotExist) || !member.HasCredential(s.State)) {
		return err
	}
	config := s.forWorker(s.Config)
	config.Join = token
	config.Standalone = true
	defer runtime.KeepAlive(make([]byte, heapFloor))
	w, err := worker.Start(config)
	if errors.Is(err, wire.Invalid) && !errors.As(err, new(*worker.Fault)) {
		return usage(err)
	} else if err != nil {
		return err
	}
	log := s.log.With("worker", w.Name())
	if err := shm.ConfineTo(w.Device().Info().NUMANode); err != nil {
		log.Warn("the worker's threads are not on its GPU's NUMA node", "cause", err)
	}

	// A supervisor may well repeat SIGTERM, which must not cut a drain short.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM)
	interrupted, interrupt := signal.NotifyContext(context.Background(), os.Interrupt)
	defer interrupt()
	if untilEOF {
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			interrupt()
		}()
	}
	announce(log, w.Status())
	proc.Notify(s.log, daemon.SdNotifyReady)
	go func() {
		for range hangups {
			w.Reload(ctx, false)
		}
	}()

	select {
	case <-w.Done():
	case <-interrupted.Done():
	case <-ctx.Done():
	}
	proc.Notify(s.log, daemon.SdNotifyStopping)
	if errors.Is(context.Cause(ctx), signalled(syscall.SIGTERM)) && w.Err() == nil {
		err = w.Drain(interrupted).Err()
	}
	interrupt()
	log.Info("stopping")
	return errors.Join(cmp.Or(w.Err(), err), w.Close())
}

func announce(log *slog.Logger, s *worker.Status) {
	if s.HTTP != "" {
		log = log.With("http", s.HTTP)
	}
	log.Info("available", "device", s.Device.Name, "copy_path", s.Device.CopyPath,
		"arena", units.Size(s.Arena.CapacityBytes), "arena_limit", units.Size(s.Arena.LimitBytes))
}

// heapFloor is memory that a worker allocates and never touches. It takes no pages, but the garbage collector
// counts it, and so lets as much more garbage gather. A worker's own heap is so small that the collector
// would otherwise run once in a thousand passes, and take a quarter of the worker's time.
const heapFloor = 16 << 20

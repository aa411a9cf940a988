package main

import (
	"cmp"
	"errors"
	"io"
	"log/slog"
	"os"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/tensorferry/tensorferry/internal/cli/launch"
	"github.com/tensorferry/tensorferry/internal/cli/logging"
	"github.com/tensorferry/tensorferry/internal/cli/ondemand"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/worker"
)

// settings is the configuration that a long-running command has in force.
type settings struct {
	config.Config
	own    config.Resolved   // that, without the pool's shared settings
	shared map[string]string // those that are in force

	flags    *config.Flags
	parent   *launch.Supervision
	onDemand bool // `start` has started this process
	version  int
	logging  logging.Switch
	log      *slog.Logger
}

// loadSettings takes nil unless `up` has started this process.
func loadSettings(flags *config.Flags, parent *launch.Supervision) (*settings, error) {
	return (&settings{flags: flags, parent: parent}).begin(os.Stderr)
}

// loadOnDemandSettings is loadSettings for a worker that `start` has started.
func loadOnDemandSettings(flags *config.Flags) (*settings, error) {
	flags.Base = ondemand.Defaults()
	return (&settings{flags: flags, onDemand: true}).begin(ondemand.Log{File: os.Stderr})
}

// begin loads the first configuration, and opens the log.
func (s *settings) begin(log io.Writer) (*settings, error) {
	s.version = 1
	loaded, err := s.load()
	if err != nil && s.parent != nil {
		loaded.Warnings = append(loaded.Warnings, "using the configuration that `up` started with: "+err.Error())
		fallback := s.parent.Fallback
		fallback.Name, fallback.Device, fallback.Join = loaded.Name, loaded.Device, loaded.Join // `up` gives these
		loaded.Given = config.Diff(config.Default(), fallback).Changed
		loaded.Config, err = fallback.ForWorker(s.parent.Index)
	}
	if err != nil {
		return nil, err
	}
	s.Config, s.own = loaded.Config, loaded
	s.logging.Set(s.LogLevel, s.LogFormat)
	s.log = s.logging.Logger(log)
	for _, warning := range loaded.Warnings {
		s.log.Warn(warning)
	}
	return s, nil
}

func (s *settings) load() (config.Resolved, error) {
	loaded, err := s.flags.Resolve(os.Environ())
	if err == nil && s.parent != nil {
		loaded.Config, err = loaded.ForWorker(s.parent.Index)
	}
	if s.onDemand {
		loaded.ChannelLimit = cmp.Or(loaded.ChannelLimit, loaded.Arena)
	}
	return loaded, err
}

func (s *settings) forWorker(c config.Config) worker.Config {
	// To a worker.Config, a zero duration means the default.
	w := worker.Config{
		Name: c.Name, Device: c.Device, CopyPath: c.CopyPath,
		Arena: c.Arena, Segment: c.Segment, FirstSegment: c.FirstSegment, RetireAfter: max(c.RetireAfter, 1),
		Spill: c.Spill, SpillAfter: max(c.SpillAfter, 1), ChannelLimit: c.ChannelLimit,
		HTTP: c.HTTP, Pprof: c.Pprof && c.HTTP != "", DrainTimeout: max(c.DrainTimeout, 1),
		Cache: c.Cache, CacheDisk: c.CacheDisk, Memory: c.Memory,
		Labels: c.Labels, MandatoryLabels: c.MandatoryLabels, MaxJobs: c.MaxJobs, Runners: c.Runners,
		Listen: c.Listen, IdleExit: c.IdleExit, Reload: s.reload, SharedSettings: s.share, Log: s.log,
	}
	if c.Listen != "" {
		w.Advertise, w.State, w.PlainData, w.PeerTimeout = c.Advertise, c.State, c.PlainData, max(c.PeerTimeout, 1)
		w.Transport, w.UCXDevices = c.Transport, c.UCXDevices
	}
	return w
}

// reload is a worker's Config.Reload, which is never called concurrently.
func (s *settings) reload(apply func(worker.Config) error) worker.ReloadReport {
	proc.Notify(s.log, daemon.SdNotifyReloading+"\n"+daemon.SdNotifyMonotonicUsec())
	defer proc.Notify(s.log, daemon.SdNotifyReady)
	log := s.log.With("worker", s.Name)
	report := worker.ReloadReport{Version: s.version, Errors: []string{}, Changed: []string{}, Restart: []string{}}
	loaded, err := s.load()
	own := config.Diff(s.own.Config, loaded.Config)
	loaded.Config = own.Next
	var changed []string
	if err == nil {
		changed, _, err = s.putInForce(loaded, s.shared, apply)
	}
	if err != nil {
		log.Error("kept the old configuration", "cause", err)
		report.Errors = errorLines(err)
		return report
	}
	for _, warning := range loaded.Warnings {
		log.Warn(warning)
	}
	report.OK, report.Version = true, s.version
	report.Changed = append(report.Changed, changed...)
	report.Restart = append(report.Restart, own.Restart...)
	log.Info("reloaded", "version", s.version, "changed", report.Changed, "needs_restart", report.Restart)
	return report
}

// share is a worker's Config.SharedSettings. It does not read the file, whose edits wait for a reload.
func (s *settings) share(shared map[string]string, apply func(worker.Config) error) ([]string, error) {
	_, overridden, err := s.putInForce(s.own, shared, apply)
	return overridden, err
}

// putInForce applies a worker's own settings over the shared ones, or fails and changes nothing.
func (s *settings) putInForce(
	own config.Resolved, shared map[string]string, apply func(worker.Config) error,
) (changed, overridden []string, _ error) {
	next, overridden, err := own.WithShared(shared, own.Given)
	if err != nil {
		return nil, nil, err
	}
	if err := apply(s.forWorker(next)); err != nil {
		return nil, nil, err
	}
	changed = config.Diff(s.Config, next).Changed
	if len(changed) > 0 {
		s.version++
	}
	s.Config, s.own, s.shared = next, own, shared
	s.logging.Set(s.LogLevel, s.LogFormat)
	return changed, overridden, nil
}

// failed reports the error that ends a command in the format of its log.
func (s *settings) failed(err error) error {
	if err == nil || !s.logging.IsJSON() || errors.As(err, new(exitStatus)) || errors.As(err, new(config.UsageError)) {
		return err
	}
	s.log.Error(err.Error())
	return exitStatus(exitFailure)
}

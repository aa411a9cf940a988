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
	loaded, warnings, err := s.load()
	if err != nil && s.parent != nil {
		warnings = append(warnings, "using the configuration that `up` started with: "+err.Error())
		fallback := s.parent.Fallback
		fallback.Name, fallback.Device, fallback.Join = loaded.Name, loaded.Device, loaded.Join // `up` gives these
		loaded, err = fallback.ForWorker(s.parent.Index)
	}
	if err != nil {
		return nil, err
	}
	s.Config = loaded
	s.logging.Set(s.LogLevel, s.LogFormat)
	s.log = s.logging.Logger(log)
	for _, warning := range warnings {
		s.log.Warn(warning)
	}
	return s, nil
}

func (s *settings) load() (config.Config, []string, error) {
	loaded, warnings, err := s.flags.Load(os.Environ())
	if err == nil && s.parent != nil {
		loaded, err = loaded.ForWorker(s.parent.Index)
	}
	if s.onDemand {
		loaded.ChannelLimit = cmp.Or(loaded.ChannelLimit, loaded.Arena)
	}
	return loaded, warnings, err
}

func (s *settings) forWorker(c config.Config) worker.Config {
	// To a worker.Config, a zero duration means the default.
	w := worker.Config{
		Name: c.Name, Device: c.Device, CopyPath: c.CopyPath,
		Arena: c.Arena, Segment: c.Segment, FirstSegment: c.FirstSegment, RetireAfter: max(c.RetireAfter, 1),
		Spill: c.Spill, SpillAfter: max(c.SpillAfter, 1), ChannelLimit: c.ChannelLimit,
		HTTP: c.HTTP, Pprof: c.Pprof && c.HTTP != "", DrainTimeout: max(c.DrainTimeout, 1),
		Cache: c.Cache, CacheDisk: c.CacheDisk,
		Labels: c.Labels, MandatoryLabels: c.MandatoryLabels, MaxJobs: c.MaxJobs, Runners: c.Runners,
		Listen: c.Listen, IdleExit: c.IdleExit, Reload: s.reload, Log: s.log,
	}
	if c.Listen != "" {
		w.Advertise, w.State, w.PlainData, w.PeerTimeout = c.Advertise, c.State, c.PlainData, max(c.PeerTimeout, 1)
	}
	return w
}

// reload is a worker's Config.Reload, which is never called concurrently.
func (s *settings) reload(apply func(worker.Config) error) worker.ReloadReport {
	proc.Notify(s.log, daemon.SdNotifyReloading+"\n"+daemon.SdNotifyMonotonicUsec())
	defer proc.Notify(s.log, daemon.SdNotifyReady)
	log := s.log.With("worker", s.Name)
	report := worker.ReloadReport{Version: s.version, Errors: []string{}, Changed: []string{}, Restart: []string{}}
	loaded, warnings, err := s.load()
	change := config.Diff(s.Config, loaded)
	if err == nil {
		err = apply(s.forWorker(change.Next))
	}
	if err != nil {
		log.Error("kept the old configuration", "cause", err)
		report.Errors = errorLines(err)
		return report
	}
	if len(change.Changed) > 0 {
		s.version++
	}
	s.Config = change.Next
	s.logging.Set(s.LogLevel, s.LogFormat)
	for _, warning := range warnings {
		log.Warn(warning)
	}
	report.OK, report.Version = true, s.version
	report.Changed = append(report.Changed, change.Changed...)
	report.Restart = append(report.Restart, change.Restart...)
	log.Info("reloaded", "version", s.version, "changed", report.Changed, "needs_restart", report.Restart)
	return report
}

// failed reports the error that ends a command in the format of its log.
func (s *settings) failed(err error) error {
	if err == nil || !s.logging.IsJSON() || errors.As(err, new(exitStatus)) || errors.As(err, new(config.UsageError)) {
		return err
	}
	s.log.Error(err.Error())
	return exitStatus(exitFailure)
}

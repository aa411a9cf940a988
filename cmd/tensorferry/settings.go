package main

import (
	"errors"
	"log/slog"
	"os"

	"github.com/tensorferry/tensorferry/internal/cli/logging"
	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/proc/notify"
	"github.com/tensorferry/tensorferry/worker"
)

// settings is the configuration that a long-running command has in force.
type settings struct {
	config.Config
	flags   *config.Flags
	parent  *supervision
	version int
	logging logging.Switch
	log     *slog.Logger
}

// loadSettings takes nil unless `up` has started this process.
func loadSettings(flags *config.Flags, parent *supervision) (*settings, error) {
	s := &settings{flags: flags, version: 1, parent: parent}
	loaded, warnings, err := s.load()
	if err != nil && parent != nil {
		warnings = append(warnings, "using the configuration that `up` started with: "+err.Error())
		parent.Fallback.Name, parent.Fallback.Device, parent.Fallback.Join = loaded.Name, loaded.Device, loaded.Join // `up` gives these
		loaded, err = parent.Fallback.ForWorker(parent.Index)
	}
	if errors.As(err, new(config.UsageError)) {
		return nil, usage(err)
	} else if err != nil {
		return nil, err
	}
	s.Config = loaded
	s.logging.Set(s.LogLevel, s.LogFormat)
	s.log = s.logging.Logger(os.Stderr)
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
	return loaded, warnings, err
}

func (s *settings) forWorker(c config.Config) worker.Config {
	// To a worker.Config, a zero duration means the default.
	w := worker.Config{
		Name: c.Name, Device: c.Device, CopyPath: c.CopyPath,
		Arena: c.Arena, Segment: c.Segment, RetireAfter: max(c.RetireAfter, 1),
		Spill: c.Spill, SpillAfter: max(c.SpillAfter, 1), ChannelLimit: c.ChannelLimit,
		HTTP: c.HTTP, Pprof: c.Pprof && c.HTTP != "", DrainTimeout: max(c.DrainTimeout, 1),
		Cache: c.Cache, Labels: c.Labels, MandatoryLabels: c.MandatoryLabels, MaxJobs: c.MaxJobs, Runners: c.Runners,
		Reload: s.reload, Log: s.log,
	}
	if w.Listen = c.Listen; c.Listen != "" {
		w.Advertise, w.State, w.PlainData, w.PeerTimeout = c.Advertise, c.State, c.PlainData, max(c.PeerTimeout, 1)
	}
	return w
}

// reload is a worker's Config.Reload, which is never called concurrently.
func (s *settings) reload(apply func(worker.Config) error) worker.ReloadReport {
	s.notify(notify.Reloading())
	defer s.notify(notify.Ready)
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
	report.Changed, report.Restart = append(report.Changed, change.Changed...), append(report.Restart, change.Restart...)
	log.Info("reloaded", "version", s.version, "changed", report.Changed, "needs_restart", report.Restart)
	return report
}

func (s *settings) notify(state string) {
	if err := notify.Send(state); err != nil {
		s.log.Warn("cannot notify systemd", "cause", err)
	}
}

// failed reports the error that ends a command in the format of its log.
func (s *settings) failed(err error) error {
	if err == nil || !s.logging.IsJSON() || errors.As(err, new(exitStatus)) || errors.As(err, new(usageError)) {
		return err
	}
	s.log.Error(err.Error())
	return exitStatus(exitFailure)
}

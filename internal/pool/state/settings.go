package state

import (
	"maps"
	"reflect"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Settings is one version of the settings that a pool's workers share.
type Settings struct {
	Version uint64            `json:"version"` // zero until the first change
	Values  map[string]string `json:"values"`  // by key, as a flag would give them
}

// AppliedSettings is what a worker has made of the shared settings.
type AppliedSettings struct {
	Version    uint64   `json:"version"`              // the one in force
	Overridden []string `json:"overridden,omitempty"` // its keys that the worker's own configuration gives too
	Refused    uint64   `json:"refused,omitempty"`    // a later version, of which it has applied nothing
	Reason     string   `json:"reason,omitempty"`     // of the refusal
}

// ReportedSettings is the AppliedSettings of one life of a worker.
type ReportedSettings struct {
	AppliedSettings
	Life string `json:"life"`
}

// Where a worker stands with the latest shared settings.
const (
	SettingsCurrent = "current"
	SettingsLagging = "lagging"
	SettingsRefused = "refused"
)

// maxOverridden bounds the keys that the log keeps of one report. No release has as many settings.
const maxOverridden = 64

// SettingsChanged replaces the shared settings.
type SettingsChanged struct{ Settings Settings }

func (e SettingsChanged) apply(s *State) { s.Settings = e.Settings }

// SettingsReported records what a worker has made of the shared settings.
type SettingsReported struct {
	Worker   string
	Reported ReportedSettings
}

func (e SettingsReported) apply(s *State) {
	s.WorkerSettings = with(s.WorkerSettings, e.Worker, &e.Reported)
}

// SetSettings makes the values the next version, unless they are those of the current one.
func (s *State) SetSettings(values map[string]string) []Event {
	if maps.Equal(values, s.Settings.Values) {
		return nil
	}
	return []Event{SettingsChanged{Settings{s.Settings.Version + 1, values}}}
}

// SettingsOf returns what a worker has made of the shared settings since it started, and where that leaves it.
func (s *State) SettingsOf(w *Worker) (applied AppliedSettings, standing string) {
	if reported := s.WorkerSettings[w.Name]; reported != nil && reported.Life == w.Life {
		applied = reported.AppliedSettings
	}
	switch s.Settings.Version {
	case applied.Version:
		return applied, SettingsCurrent
	case applied.Refused:
		return applied, SettingsRefused
	}
	return applied, SettingsLagging
}

// recordSettings gives an event if a worker's report about the shared settings says something new.
func (s *State) recordSettings(w *Worker, report AppliedSettings) []Event {
	report.Reason = wire.Clip(report.Reason, 1024)
	var keys []string
	for _, key := range report.Overridden[:min(len(report.Overridden), maxOverridden)] {
		keys = append(keys, wire.Clip(key, wire.MaxName))
	}
	report.Overridden = keys
	if known, _ := s.SettingsOf(w); reflect.DeepEqual(known, report) {
		return nil
	}
	return []Event{SettingsReported{w.Name, ReportedSettings{report, w.Life}}}
}

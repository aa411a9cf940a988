package member

import (
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// ReapplySettings has the shared settings applied again, because the worker's own have been reloaded.
func (m *Member) ReapplySettings() { wait.Wake(m.settingsDue) }

// followSettings applies the shared settings whenever they are due. It has a goroutine of its
// own, because it waits for a reload that drains, and the session must not.
func (m *Member) followSettings() {
	for {
		select {
		case <-m.settingsDue:
			m.applySettings()
		case <-m.closing.Done():
			return
		}
	}
}

// applySettings gives the worker the latest shared settings, and keeps the outcome for the next report.
func (m *Member) applySettings() {
	latest, before := m.settings.Load(), m.applied.Load()
	if latest.Version == 0 && before.Version == 0 {
		m.applied.Store(new(state.AppliedSettings))
		return
	}
	overridden, err := m.host.ApplySettings(latest.Values)
	if err == nil {
		m.applied.Store(&state.AppliedSettings{Version: latest.Version, Overridden: overridden})
		if before.Version != latest.Version {
			m.config.Log.Info("applied the shared settings", "version", latest.Version, "overridden", overridden)
		}
		return
	}
	if m.closing.Err() != nil {
		return
	}
	refusal := *before
	refusal.Refused, refusal.Reason = latest.Version, err.Error()
	m.applied.Store(&refusal)
	if before.Refused != latest.Version {
		m.config.Log.Error("refused the shared settings", "version", latest.Version, "cause", err)
		why := wire.Errorf(wire.Invalid, "version %d of the shared settings was refused: %v", latest.Version, err)
		m.config.Events.Note(wire.KindDiagnosticWarningRaised, events.Because(why))
	}
}

// AppliedSettings returns what the worker has made of the shared settings.
func (m *Member) AppliedSettings() state.AppliedSettings { return *m.applied.Load() }

package coordinator

import (
	"maps"

	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// SettingsStatus says where a worker stands with the shared settings.
type SettingsStatus struct {
	State string `json:"state"` // current, lagging or refused
	state.AppliedSettings
}

// changeSettings checks changes of the shared settings, in which an empty value removes its key.
func changeSettings(s *state.State, changes map[string]string) ([]state.Event, error) {
	values, err := config.ChangeShared(s.Settings.Values, changes)
	if err != nil {
		return nil, wire.Errorf(wire.Invalid, "%v", err)
	}
	return s.SetSettings(values), nil
}

func describeSettings(s *state.State) state.Settings {
	shown := state.Settings{Version: s.Settings.Version, Values: make(map[string]string)}
	maps.Copy(shown.Values, s.Settings.Values)
	return shown
}

func describeSettingsOf(s *state.State, w *state.Worker) SettingsStatus {
	applied, standing := s.SettingsOf(w)
	return SettingsStatus{standing, applied}
}

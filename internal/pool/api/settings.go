package api

import (
	"context"
	"maps"
	"net/http"

	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// SettingsStatus says where a worker stands with the shared settings.
type SettingsStatus struct {
	State string `json:"state" enum:"current,lagging,refused"`
	state.AppliedSettings
}

// SettingsChanges is a change of the shared settings.
type SettingsChanges struct {
	Values map[string]string `json:"values" doc:"By key, as a flag would give them. An empty value removes its key."`
}

func (s *Server) addSettingsRoutes() {
	addRoute(s, route{
		id: "getSettings", method: http.MethodGet, path: "/settings", viewers: true,
		summary: "Get the settings that the workers share",
	}, func(c *call, _ *none) (state.Settings, error) { return describeSettings(c.state), nil })
	addRoute(s, route{
		id: "changeSettings", method: http.MethodPatch, path: "/settings",
		summary: "Change some of the shared settings, which makes one new version",
	}, func(c *call, in *struct{ Body SettingsChanges }) (Applied, error) {
		return c.apply(func(s *state.State) ([]state.Event, error) { return changeSettings(s, in.Body.Values) })
	})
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

// ChangeSettings changes the shared settings, and returns them as they are afterwards.
func (c *Client) ChangeSettings(ctx context.Context, changes map[string]string) (*state.Settings, error) {
	change := request{method: http.MethodPatch, path: "/settings", body: jsonBody(SettingsChanges{changes})}
	if _, err := ask[Applied](ctx, c, change); err != nil {
		return nil, err
	}
	return ask[*state.Settings](ctx, c, request{method: http.MethodGet, path: "/settings"})
}

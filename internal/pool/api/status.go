package api

import (
	"context"
	"maps"
	"net/http"
	"slices"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Status is what `tensorferry cluster status --json` prints.
type Status struct {
	Index        uint64           `json:"index" doc:"The index of the log's last event."`
	Leader       bool             `json:"leader" doc:"The coordinator that answers is the leader."`
	Coordinators []string         `json:"coordinators"`
	Workers      []WorkerStatus   `json:"workers"`
	Instances    []InstanceStatus `json:"instances" doc:"The deployed graphs."`
	Runners      []state.Runner   `json:"runners"`
	Links        []*state.Edge    `json:"links"`
	Jobs         map[string]int   `json:"jobs" doc:"The number of jobs in each state."`
	Warnings     []string         `json:"warnings"`
	Settings     state.Settings   `json:"settings"`
}

// WorkerStatus is a member of the pool.
type WorkerStatus struct {
	state.Worker
	Profile   *state.Profile `json:"profile,omitempty"`
	Heartbeat *state.Beat    `json:"heartbeat,omitempty" doc:"Only the worker's own coordinator has it."`
	Settings  SettingsStatus `json:"settings"`
}

type workerPath struct {
	Worker string `path:"worker" doc:"The worker's name."`
}

func (s *Server) addStatusRoutes() {
	addRoute(s, route{
		id: "getState", method: http.MethodGet, path: "/state", viewers: true, summary: "Describe the whole pool",
	}, func(c *call, _ *none) (Status, error) { return s.describe(c.state), nil })
	addRoute(s, route{
		id: "listWorkers", method: http.MethodGet, path: "/workers", viewers: true, summary: "List the workers",
	}, func(c *call, _ *none) ([]WorkerStatus, error) { return s.describeWorkers(c.state), nil })
	addRoute(s, route{
		id: "getWorker", method: http.MethodGet, path: "/workers/{worker}", viewers: true, summary: "Describe a worker",
	}, func(c *call, in *workerPath) (WorkerStatus, error) {
		w, err := findWorker(c.state, in.Worker)
		if err != nil {
			return WorkerStatus{}, err
		}
		return s.describeWorker(c.state, w), nil
	})
	addRoute(s, route{
		id: "listLinks", method: http.MethodGet, path: "/links", viewers: true, summary: "List the links between hosts",
	}, func(c *call, _ *none) ([]*state.Edge, error) { return sorted(c.state.Edges), nil })
}

func findWorker(pool *state.State, name string) (*state.Worker, error) {
	if w := pool.Workers[name]; w != nil {
		return w, nil
	}
	return nil, wire.Errorf(wire.NotFound, "the pool has no worker %.80q", name)
}

func (s *Server) describe(pool *state.State) Status {
	status := Status{
		Index: pool.Index, Leader: s.pool.Leading(), Coordinators: pool.Addresses(), Links: sorted(pool.Edges),
		Workers: s.describeWorkers(pool), Instances: describeGraphs(pool), Jobs: make(map[string]int),
		Runners:  append([]state.Runner{}, slices.Concat(sorted(pool.Runners)...)...),
		Warnings: append([]string{}, s.pool.Warnings()...), Settings: describeSettings(pool),
	}
	for _, task := range pool.Tasks {
		status.Jobs[task.State]++
	}
	return status
}

func (s *Server) describeWorkers(pool *state.State) []WorkerStatus {
	workers := []WorkerStatus{}
	for _, w := range sorted(pool.Workers) {
		workers = append(workers, s.describeWorker(pool, w))
	}
	return workers
}

func (s *Server) describeWorker(pool *state.State, w *state.Worker) WorkerStatus {
	shown := WorkerStatus{*w, pool.Profiles[w.Name], s.pool.Heartbeat(w.Session), describeSettingsOf(pool, w)}
	shown.Key, shown.Curve, shown.Session, shown.Via, shown.Life = nil, "", "", "", ""
	return shown
}

func sorted[V any](m map[string]V) []V {
	values := []V{}
	for _, key := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[key])
	}
	return values
}

// Status describes the pool.
func (c *Client) Status(ctx context.Context) (*Status, error) {
	return ask[*Status](ctx, c, request{method: http.MethodGet, path: "/state"})
}

// Workers lists the pool's workers.
func (c *Client) Workers(ctx context.Context) ([]WorkerStatus, error) {
	return ask[[]WorkerStatus](ctx, c, request{method: http.MethodGet, path: "/workers"})
}

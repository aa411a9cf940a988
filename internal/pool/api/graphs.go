package api

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// InstanceStatus is a graph of the pool, without its text.
type InstanceStatus struct {
	state.Instance
	Unplaced []string `json:"unplaced,omitempty" doc:"What too few workers have, for it to be placed."`
	Waits    []string `json:"waits,omitempty" doc:"All that it lacks to serve: workers, and runners."`
}

type graphPath struct {
	Graph string `path:"graph" doc:"The graph's name."`
}

type deployInput struct {
	Replace bool   `query:"replace" doc:"Replace the graph of that name, which serves until this one is ready."`
	Worker  string `query:"worker" doc:"A worker that should take its requests, even if it gets no node."`
	RawBody []byte `contentType:"application/yaml"`
}

func (s *Server) addGraphRoutes() {
	addRoute(s, route{
		id: "listGraphs", method: http.MethodGet, path: "/graphs", viewers: true, summary: "List the graphs",
	}, func(c *call, _ *none) ([]InstanceStatus, error) { return describeGraphs(c.state), nil })
	addRoute(s, route{
		id: "getGraph", method: http.MethodGet, path: "/graphs/{graph}", viewers: true, summary: "Describe a graph",
	}, getGraph)
	addRoute(s, route{id: "deployGraph", method: http.MethodPost, path: "/graphs", summary: "Deploy a graph file"},
		deployGraph)
	addRoute(s, route{
		id: "removeGraph", method: http.MethodDelete, path: "/graphs/{graph}",
		summary: "Remove a graph, and fail its requests",
	}, func(c *call, in *graphPath) (Applied, error) {
		return c.apply(func(s *state.State) ([]state.Event, error) { return s.Undeploy(in.Graph) })
	})
}

func getGraph(c *call, in *graphPath) (InstanceStatus, error) {
	if instance := c.state.Instances[in.Graph]; instance != nil {
		return describeGraph(c.state, instance), nil
	}
	return InstanceStatus{}, wire.Errorf(wire.NotFound, "no graph %.80q is deployed in the pool", in.Graph)
}

func deployGraph(c *call, in *deployInput) (Applied, error) {
	g, err := compile(in.RawBody)
	if err != nil {
		return Applied{}, err
	}
	deploy := state.Deployment(g, in.Worker, in.Replace, time.Now())
	return c.apply(func(s *state.State) ([]state.Event, error) {
		if _, err := findWorker(s, in.Worker); in.Worker != "" && err != nil {
			return nil, err
		}
		return deploy(s)
	})
}

func compile(source []byte) (*spec.Graph, error) {
	g, err := spec.Compile("the graph file", source)
	if err != nil {
		return nil, wire.Errorf(wire.Invalid, "%v", err)
	}
	return g, nil
}

func describeGraphs(pool *state.State) []InstanceStatus {
	graphs := []InstanceStatus{}
	for _, instance := range sorted(pool.Instances) {
		graphs = append(graphs, describeGraph(pool, instance))
	}
	return graphs
}

func describeGraph(pool *state.State, instance *state.Instance) InstanceStatus {
	shown := InstanceStatus{*instance, instance.Unplaced(pool.Workers), pool.Lacks(instance)}
	shown.Source, shown.Prior = nil, slices.Clone(shown.Prior)
	for i := range shown.Prior {
		shown.Prior[i].Source = nil
	}
	return shown
}

// Graphs lists the pool's graphs.
func (c *Client) Graphs(ctx context.Context) ([]InstanceStatus, error) {
	return ask[[]InstanceStatus](ctx, c, request{method: http.MethodGet, path: "/graphs"})
}

// Graph describes one of them.
func (c *Client) Graph(ctx context.Context, name string) (*InstanceStatus, error) {
	return ask[*InstanceStatus](ctx, c, request{method: http.MethodGet, path: "/graphs/" + segment(name)})
}

// Deploy stores a graph file in the pool. A worker, unless it is empty, takes the graph's requests.
func (c *Client) Deploy(ctx context.Context, source []byte, worker string, replace bool) error {
	query := url.Values{"worker": {worker}, "replace": {strconv.FormatBool(replace)}}
	_, err := ask[Applied](ctx, c,
		request{method: http.MethodPost, path: "/graphs", query: query, body: bytesBody(yamlType, source)})
	return err
}

// RemoveGraph removes a graph.
func (c *Client) RemoveGraph(ctx context.Context, name string) error {
	_, err := ask[Applied](ctx, c, request{method: http.MethodDelete, path: "/graphs/" + segment(name)})
	return err
}

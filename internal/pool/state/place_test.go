package state

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func post(labels ...string) label.Post { return label.Post{Profile: label.Profile{Labels: labels}} }

func joined(t *testing.T, s *State, name string, posts ...label.Post) *State {
	s = apply(t, s, WorkerJoined{Name: name}, WorkerConnected{Name: name, Session: name, Via: "life", Protocol: wire.Version})
	report := &Report{Beat: &Beat{Labels: posts[0].Labels}, Posts: posts}
	s = apply(t, s, s.HandleReport(name, name, report)...)
	require.Empty(t, s.HandleReport(name, name, report), "posts are written only when they change")
	return s
}

// deployed replaces a graph of the nodes p and q, for the worker "a".
func deployed(t *testing.T, s *State, name, placement string) *State {
	t.Helper()
	g, err := spec.Compile(name, []byte("{name: "+name+", inputs: x, walks: {w: [{node: p, inputs: x}, {node: q, inputs: x}]}, placement: "+placement+"}"))
	require.NoError(t, err)
	events, err := s.Deploy(g, "a", true, epoch)
	require.NoError(t, err)
	return apply(t, s, events...)
}

func placed(s *State, name string) string {
	return strings.Join(s.Instances[name].Placement().Workers, " ")
}

func TestPlacement(t *testing.T) {
	s := joined(t, joined(t, joined(t, new(State), "a", post("gpu", "big")), "b", post("gpu")), "c", post("gpu", "old"))
	s = joined(t, s, "d", label.Post{Profile: label.Profile{Labels: []string{"gpu"}, Mandatory: []string{"secret"}}})
	s = joined(t, s, "e", post(), label.Post{Profile: post("model").Profile, Graph: "g", Nodes: []string{"p"}}, label.Post{Profile: post("other").Profile, Graph: "h"})
	s = apply(t, joined(t, s, "f", post("gpu", "big")), WorkerStateChanged{"f", "f", Draining})
	for placement, want := range map[string]string{
		"[{nodes: p, labels: gpu}, {nodes: q, labels: gpu}]":     "a b",
		"[{nodes: p, labels: gpu}, {nodes: q, labels: big}]":     "b a",
		"[{nodes: p, labels: gpu}, {nodes: q, workers: a}]":      "b",
		"[{nodes: [p, q], labels: [[old], [secret]], group: 2}]": "c d",
		"[{nodes: [p, q], labels: gpu, exclude: [big, old]}]":    "b",
		"[{nodes: p, labels: model}, {nodes: q, replicas: 4}]":   "e a b c e",
		"[{nodes: [p, q], labels: model}]":                       `no available worker matches labels [model], for node "p", "q"`,
		"[{nodes: p, labels: gpu}, {nodes: q, labels: other}]":   `no available worker matches labels [other], for node "q"`,
		"[{nodes: [p, q], labels: gpu, replicas: 2, group: 2}]":  `node "p", "q" needs 4 workers with labels [gpu], and finds only 3`,
	} {
		next := deployed(t, s, "g", placement)
		require.Equal(t, want, placed(next, "g")+strings.Join(next.Instances["g"].Unplaced(next.Workers), ";"), placement)
		require.True(t, next.Instances["g"].Has("a"), "the deployer takes requests")
	}

	s = deployed(t, deployed(t, s, "g", "[{nodes: [p, q], labels: gpu}]"), "h", "[{nodes: [p, q], labels: gpu}]")
	require.Equal(t, []string{"a", "b"}, []string{placed(s, "g"), placed(s, "h")}, "graphs spread")
	s = deployed(t, s, "g", "[{nodes: [p, q], workers: [b, a]}]")
	s = deployed(t, s, "g", "[{nodes: [p, q], labels: gpu, group: 2}]")
	require.Equal(t, "b a", placed(s, "g"), "nodes keep their workers and ranks, though c is idle")
	s = deployed(t, s, "g", "[{nodes: [p, q], labels: gpu, exclude: big, group: 2}]")
	require.Equal(t, "b c", placed(s, "g"))
}

func TestAGraphIsPlacedAgainWhenAWorkerIsGoneForGood(t *testing.T) {
	s, sagas := deployed(t, joined(t, new(State), "a", post()), "g", "[{nodes: [p, q], labels: gpu}]"), Sagas{Silence: 10 * time.Second}
	at := func(second time.Duration, want string, deployed bool) {
		t.Helper()
		s = apply(t, s, sagas.Next(s, []string{"life"}, epoch.Add(second*time.Second))...)
		require.Equal(t, []any{want, deployed}, []any{placed(s, "g"), s.Instances["g"].Deployed})
	}
	at(0, "", false)
	s = joined(t, joined(t, joined(t, s, "b", post("gpu")), "c", post("gpu")), "d", post("gpu"))
	at(1, "b", false)
	at(2, "b", true)
	first := s.Instances["g"].First()
	s = apply(t, s, WorkerStateChanged{"b", "b", Lost})
	at(3, "b", true)
	at(12, "b", true)
	at(13, "c", false)
	at(14, "c", true)
	s = apply(t, s, WorkerStateChanged{"c", "c", Left})
	at(15, "d", false)
	at(16, "d", true)
	now := s.Instances["g"]
	require.Equal(t, []any{first, []string{"a"}, 2}, []any{now.First(), now.Takers, len(now.Prior)})
	require.Empty(t, s.HandleReport("a", "a", &Report{Serving: &[]uint64{now.Prior[0].ID}}))
	s = apply(t, s, s.HandleReport("a", "a", &Report{Serving: &[]uint64{now.ID}})...)
	require.Empty(t, s.Instances["g"].Prior)
}

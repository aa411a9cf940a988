package e2e

import (
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestAPoolPlacesByLabelsAndAgainWhenAWorkerLeaves(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	front, guarded := p.join("front"), p.join("guarded", "--label", "fast", "--mandatory-label", "secret")
	require.Equal(t, []string{"cpu", "fast", "secret"}, guarded.status().Pool.Labels)
	h, nothing := front.host, `no available worker matches labels [cpu,fast], for node "p"`
	h.writeVersion(1, "[{nodes: p, labels: [cpu, fast]}]", "p")
	require.Contains(t, h.run("graph deploy v1"), nothing)
	require.Contains(t, h.run("graph list"), nothing)
	require.Contains(t, p.run("cluster status --state state"), nothing)

	x := p.join("x", "--label", "fast")
	x.stamp(nil, "p")
	h.run("graph deploy v1 --wait")
	require.EqualValues(t, 1, front.stamps("")())

	x.signal(syscall.SIGTERM)
	x.exits(0)
	front.await("says what it lacks", func(s *client.Status) bool {
		return !s.Graphs[0].Ready && slices.Contains(s.Graphs[0].Missing, nothing)
	})
	queued := front.stamps("")
	y := p.join("y", "--label", "fast")
	y.stamp(nil, "p")
	require.EqualValues(t, 1, queued())
	require.Equal(t, []string{"y"}, p.status().Instances[0].Workers)
	require.Empty(t, guarded.status().Graphs)

	guarded.host.writeVersion(1, "[{nodes: p, labels: [cpu, fast]}]", "p")
	guarded.host.run("graph deploy v1 --wait")
	require.EqualValues(t, 1, guarded.stamps("")(), "whoever deploys it can take requests")
	awaitNoRequests(front, guarded, y)
	p.await("has forgotten the old instances", func(s poolStatus) bool { return s.Instances[0].Active && s.Instances[0].Prior == nil })
}

func TestAPoolKeepsTheOldGraphForAWorkerThatRestarts(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a := p.join("a")
	h := a.host
	h.writeVersion(1, "[{nodes: p, workers: a}]", "p")
	h.writeVersion(2, "[{nodes: [p, q], labels: cpu}]", "p", "q")
	h.run("graph deploy v1")
	require.Contains(t, h.run("graph deploy v2 --replace"), `its replacement waits: node "p", "q" has no runner`)
	a.kill()
	a = h.member("a", "")
	a.stamp(nil, "p")
	a.await("has the old graph", func(s *client.Status) bool { return len(s.Graphs) == 1 && s.Graphs[0].Ready })
	require.EqualValues(t, 1, a.stamps("")())
	p.await("shows the runner that the replacement needs", func(s poolStatus) bool { return len(s.Runners) == 2 && s.Runners[1].Node == "q" })
	require.Contains(t, p.run("cluster status --state state"), "replacing")
}

func TestLabelsWithoutAPool(t *testing.T) {
	h := newHost(t)
	h.writeGraph()
	h.write("graph.yaml", []byte(strings.NewReplacer(
		"workers: [a, b]", "labels: [[h100], [a100]], replicas: 2", "workers: [b, c]", "exclude: slow", "workers: [c]", "workers: [a]", ", b: *small, c: *small", ", auto1: *small",
	).Replace(string(h.read("graph.yaml")))))
	h.writeInput("in", 6)
	require.Contains(t, h.run("graph check graph.yaml"), "on up to 6 workers, 4 of them chosen by labels")
	require.Contains(t, h.run("graph draw graph.yaml"), "on 2 workers with labels [h100] or [a100]")
	h.startWith([]string{"TMPDIR=" + t.TempDir()}, "graph run graph.yaml --input in -o out --arena 8MiB").exits(0)
	h.requireCounted("out")

	w := h.worker("w", "--label", "fast")
	h.start("graph deploy graph.yaml").exits(1).complains("is in no pool", "[cpu,fast]", "labels [h100] or [a100]")
	h.writeVersion(1, "[{nodes: p, labels: fast}]", "p")
	w.stamp(nil, "p")
	h.run("graph deploy v1 --wait")
	require.EqualValues(t, 1, w.stamps("")())
}

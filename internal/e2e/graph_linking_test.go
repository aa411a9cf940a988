package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestAGraphIsLinkingOnlyWhileItLacksAWorker(t *testing.T) {
	h := newHost(t)
	h.writeVersion(1, "[{nodes: p, workers: a}]", "p")
	h.writeVersion(2, "[{nodes: p, workers: a}, {nodes: q, workers: b}]", "p", "q")
	a := h.worker("a")
	h.run("graph deploy v1")
	require.NotEmpty(t, a.status().Graphs[0].Missing)
	require.False(t, a.status().Graphs[0].Linking, "only a runner is missing")

	a.stamp(nil, "p")
	h.run("graph deploy v1 --wait")
	require.NoError(t, a.dial("operator").Replace(soon(t), h.read("v2")))
	require.True(t, a.status().Graphs[0].Linking, "its replacement lacks a worker")
	h.worker("b")
	a.await("has linked with b", func(s *client.Status) bool { return !s.Graphs[0].Linking })
}

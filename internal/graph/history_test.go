package graph_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/graph"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestAPendingReplacementAsksForRunnersAndLeavesTheGraphReady(t *testing.T) {
	n := coretest.NewNode(t, "a", coretest.ArenaSize)
	defer func() { require.NoError(t, n.Close()) }()
	graphs := core.Add(n.Core, graph.New(n.Core))
	s := n.Open("runner", new(coretest.Box), false)
	deploy := func(node string) {
		g, err := spec.Compile("g", fmt.Appendf(nil, "{name: g, inputs: x, walks: {w: {node: %s, inputs: x}}, placement: {nodes: %[1]s, workers: a}}", node))
		require.NoError(t, err)
		require.NoError(t, graphs.Deploy(g, nil, true))
	}
	attach := func(id uint64, node string) {
		require.NoError(t, n.Handle(s, &wire.Attach{ID: id, Graph: "g", Nodes: []wire.Offer{{Node: node, MaxBatch: 1}}}))
	}
	expect := func(ready []string, want map[string]bool) {
		t.Helper()
		runners := make(map[string]bool)
		for _, placed := range graphs.PlacedNodes() {
			runners[placed.Node] = placed.Running
		}
		require.Equal(t, want, runners)
		n.Do(func() { require.Equal(t, ready, graphs.Names()) })
	}
	deploy("p")
	expect(nil, map[string]bool{"p": false})
	attach(1, "p")
	deploy("q")
	expect([]string{"g"}, map[string]bool{"p": true, "q": false})
	deploy("r")
	expect([]string{"g"}, map[string]bool{"p": true, "r": false})
	attach(2, "r")
	expect([]string{"g"}, map[string]bool{"r": true})
	require.NoError(t, n.Handle(s, &wire.Cancel{ID: 2}))
	expect(nil, map[string]bool{"r": false})
	require.NoError(t, n.Handle(s, &wire.Undeploy{Graph: "g"}))
	n.EOF(s)
	n.RequireEmpty(t)
}

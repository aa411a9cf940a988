package graph_test

import (
	"bytes"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/graph"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func graphOfNodes(name string, count int) []byte {
	var sections, names []string
	for i := range count {
		sections, names = append(sections, fmt.Sprintf("{node: n%d}", i)), append(names, fmt.Sprint("n", i))
	}
	const text = "{name: %s, walks: {w: [%s]}, placement: {nodes: [%s], workers: [a, b]}}"
	return fmt.Appendf(nil, text, name, strings.Join(sections, ", "), strings.Join(names, ", "))
}

// withPeer returns the worker a, and a function that gives it frames of its peer b.
func withPeer(t *testing.T) (*coretest.Node, *core.Peer, func(...wire.Frame)) {
	n := coretest.NewNode(t, "a", coretest.ArenaSize)
	t.Cleanup(func() { require.NoError(t, n.Close()) })
	p := n.PeerUp(&wire.PeerHello{Version: wire.Version, Name: "b", Generation: 2, Link: 1}, new(coretest.Box), nil, nil)
	core.Add(n.Core, graph.New(n.Core))
	return n, p, func(frames ...wire.Frame) { require.NoError(t, n.FromPeer(p, frames...)) }
}

func hasGraph(n *coretest.Node, name string) bool {
	return slices.ContainsFunc(n.Status().Graphs, func(g wire.GraphStatus) bool { return g.Name == name })
}

func TestAPeersGraphIsCompiledWhileTheWorkerServes(t *testing.T) {
	n, _, fromPeer := withPeer(t)
	stacks := make([]byte, 1<<20)
	compilesWithoutTheLock := func() (compiles bool) {
		n.Do(func() { compiles = bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("spec.Compile")) })
		return compiles
	}
	for attempt := range 20 {
		name := fmt.Sprint("g", attempt)
		fromPeer(&wire.Deploy{Source: graphOfNodes(name, 4000), Instance: uint64(attempt + 1)})
		for !hasGraph(n, name) {
			if compilesWithoutTheLock() {
				return
			}
		}
	}
	t.Fatal("the worker could do nothing else while it compiled")
}

func TestAPeersFramesAboutGraphsKeepTheirOrderBehindACompilation(t *testing.T) {
	n, _, fromPeer := withPeer(t)
	fromPeer(&wire.Deploy{Source: graphOfNodes("removed", 1000), Instance: 1}, &wire.Undeploy{Graph: "removed", Instance: 1})
	fromPeer(&wire.Deploy{Source: []byte("no graph"), Instance: 2}, &wire.Deploy{Source: graphOfNodes("last", 1), Instance: 3})
	coretest.Await(t, "the last graph", func() bool { return hasGraph(n, "last") })
	require.False(t, hasGraph(n, "removed"))
}

func TestARemovalOutlivesAPeerThatGoesDuringACompilation(t *testing.T) {
	n, p, fromPeer := withPeer(t)
	fromPeer(&wire.Deploy{Source: graphOfNodes("removed", 1), Instance: 1})
	coretest.Await(t, "the first graph", func() bool { return hasGraph(n, "removed") })
	fromPeer(&wire.Deploy{Source: graphOfNodes("slow", 1000), Instance: 2}, &wire.Undeploy{Graph: "removed", Instance: 1})
	n.PeerDown(p, wire.Errorf(wire.Lost, "it went away"))
	n.PeerReleased(p)
	coretest.Await(t, "the second graph", func() bool { return hasGraph(n, "slow") })
	coretest.Await(t, "the removal", func() bool { return !hasGraph(n, "removed") })
}

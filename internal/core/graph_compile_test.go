package core

import (
	"bytes"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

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
func withPeer(t *testing.T) (*node, *Peer, func(...wire.Frame)) {
	n := newNode(t, "a", arenaSize)
	t.Cleanup(func() { require.NoError(t, n.Close()) })
	p := n.PeerUp(&wire.PeerHello{Version: wire.Version, Name: "b", Generation: 2, Link: 1}, new(box), nil, nil)
	return n, p, func(frames ...wire.Frame) {
		var all []PeerFrame
		for _, f := range frames {
			all = append(all, PeerFrame{Frame: f})
		}
		require.NoError(t, n.HandlePeer(p, all))
	}
}

func (n *node) hasGraph(name string) bool {
	n.lock()
	defer n.unlock()
	return n.lineages[name] != nil
}

func TestAPeersGraphIsCompiledWhileTheWorkerServes(t *testing.T) {
	n, _, hear := withPeer(t)
	stacks := make([]byte, 1<<20)
	compilesWithoutTheLock := func() bool {
		n.lock()
		defer n.unlock()
		return bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("spec.Compile"))
	}
	for attempt := range 20 {
		name := fmt.Sprint("g", attempt)
		hear(&wire.Deploy{Source: graphOfNodes(name, 4000), Instance: uint64(attempt + 1)})
		for !n.hasGraph(name) {
			if compilesWithoutTheLock() {
				return
			}
		}
	}
	t.Fatal("the worker could do nothing else while it compiled")
}

func TestAPeersFramesAboutGraphsKeepTheirOrderBehindACompilation(t *testing.T) {
	n, _, hear := withPeer(t)
	hear(&wire.Deploy{Source: graphOfNodes("removed", 1000), Instance: 1}, &wire.Undeploy{Graph: "removed", Instance: 1})
	hear(&wire.Deploy{Source: []byte("no graph"), Instance: 2}, &wire.Deploy{Source: graphOfNodes("last", 1), Instance: 3})
	await(t, "the last graph", func() bool { return n.hasGraph("last") })
	require.False(t, n.hasGraph("removed"))
}

func TestARemovalOutlivesAPeerThatGoesDuringACompilation(t *testing.T) {
	n, p, hear := withPeer(t)
	hear(&wire.Deploy{Source: graphOfNodes("removed", 1), Instance: 1})
	await(t, "the first graph", func() bool { return n.hasGraph("removed") })
	hear(&wire.Deploy{Source: graphOfNodes("slow", 1000), Instance: 2}, &wire.Undeploy{Graph: "removed", Instance: 1})
	n.PeerDown(p, wire.Errorf(wire.Lost, "it went away"))
	n.PeerReleased(p)
	await(t, "the second graph", func() bool { return n.hasGraph("slow") })
	await(t, "the removal", func() bool { return !n.hasGraph("removed") })
}

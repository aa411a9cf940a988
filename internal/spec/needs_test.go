package spec

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const split = `name: g
inputs: [x]
walks:
  prompt:
    - node: model
      memory: 8GiB
      layers: 10
      stages: 3
      carry: [hidden]
      inputs: [x]
      outputs: {x: persist}
  generate:
    - loop: tokens
      max: 4
      body: [{node: model, inputs: [x], outputs: {x: [model, speak.codes]}}]
      final: {x: client}
  sound: [{node: speak, layers: 2, stages: 2, inputs: [codes], outputs: {audio: client}}]
partitions: {p: [prompt, generate], q: [sound]}
streams: {speak.codes: {fixed: 2}}
placement:
  - {nodes: model, labels: gpu}
  - {nodes: speak, workers: [a, b, c, d]}
`

func splitWith(old, text string) (*Graph, error) {
	return Compile("g.yaml", []byte(strings.Replace(split, old, text, 1)))
}

func TestASplitNodeIsAChainOfStages(t *testing.T) {
	g, err := Compile("g.yaml", []byte(split))
	require.NoError(t, err)
	var nodes []string
	for _, n := range g.Nodes {
		in := n.Inputs[0]
		nodes = append(nodes, fmt.Sprint(n.Name, n.Stage.Layers, " ", in.Name, ">", n.Outputs[0].Name, " ", len(in.Slots)))
	}
	require.Equal(t, []string{
		"model{0 3 10} x>hidden 1", "model{3 6 10} hidden>hidden 1", "model{6 10 10} hidden>x 1",
		"model{0 3 10} x>x 2", "model{3 6 10} x>x 1", "model{6 10 10} x>x 1",
		"speak{0 1 2} codes>codes 0", "speak{1 2 2} codes>audio 1",
	}, nodes)
	require.True(t, g.Nodes[5].Outputs[0].Slots[0].Back)
	require.Same(t, g.Nodes[5], g.Walks[1].Loop("tokens").Outputs[0].Node)
	require.Equal(t, [][]int{{1}, {2}, {0, 3}, {4}, nil}, g.Feeds())
	require.Equal(t, [][]WorkerID{{1}, {3}}, g.Stages[4].Replicas, "the file lists one replica after the other")
	require.Contains(t, g.Mermaid(), `"model, stage 2 of 3<br>on a worker with labels [gpu]"`)

	alone, err := g.Standalone()
	require.NoError(t, err)
	require.Len(t, alone.Workers, 7)
}

func TestPlaceGivesTheStagesTheirLayers(t *testing.T) {
	place := func(workers string, counts ...int) (*Graph, error) {
		g, err := Compile("g.yaml", []byte(split))
		require.NoError(t, err)
		return g, g.Place(wire.Placement{Workers: strings.Fields(workers), Layers: counts})
	}
	g, err := place("x y z", 1, 7, 2, 1, 1)
	require.NoError(t, err)
	require.Equal(t, wire.Layers{Start: 1, Stop: 8, Total: 10}, g.Stages[1].Layers)
	for _, counts := range [][]int{{1, 7, 2}, {1, 7, 3, 1, 1}, {0, 8, 2, 1, 1}, {11, -2, 1, 1, 1}, {1, 7, 2, 1, 1, 1}} {
		_, err := place("x y z", counts...)
		require.ErrorIs(t, err, wire.Invalid, counts)
	}
	_, err = place("x y x")
	require.ErrorContains(t, err, "placed twice")
}

func TestMemoryAsPeopleTypeIt(t *testing.T) {
	for _, text := range []string{"8GB", "8 GiB", "8g", "8Gi", "'8 gb'", "8192 MB", "8.0G", "8589934592", "8\u00a0GB"} {
		g, err := splitWith("8GiB", text)
		require.NoError(t, err)
		require.EqualValues(t, 8<<30, g.Needs[0].Memory, text)
	}
	for _, text := range []string{"8", "80", "0", "", "-8GB", "1,5 GB", "8,192 MB", "7.5", "8e9", "50%", "[8GB]", "8 gigs", "99999T"} {
		_, err := splitWith("8GiB", text)
		require.ErrorContains(t, err, "g.yaml:6: memory", text)
	}
}

func TestMistakesInLayers(t *testing.T) {
	for _, c := range [][3]string{
		{"layers: 10", "layers: 2", `8: node "model" has 3 stages, and each needs one of its 2 layers`},
		{"layers: 10", "layers: 0-9", "7: layers must be a whole number from 1 to 1024"},
		{"      layers: 10\n", "", `7: node "model" needs "layers"`},
		{"carry: [hidden]", "carry: []", `5: node "model" needs "carry"`},
		{"{node: model,", "{node: model, stages: 2,", `15: node "model" has other memory, layers or stages here`},
		{"[a, b, c, d]", "[a, b, c]", "22: 2 stages need 2 workers for each replica, and the entry has 3"},
		{"nodes: model", "nodes: [model, speak]", `21: nodes "model" and "speak" differ in their layers or stages`},
		{"labels: gpu", "labels: gpu, memory: 8G", `21: "memory" belongs to a node`},
		{"labels: gpu", "labels: gpu, replicas: 400", "21: the graph may need 1204 workers"},
	} {
		_, err := splitWith(c[0], c[1])
		require.ErrorContains(t, err, "g.yaml:"+c[2])
	}
}

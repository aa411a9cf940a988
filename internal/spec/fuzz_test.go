package spec

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/parsetest"
	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

const byLabels = `name: grüße
admission: {active: 2, queued: 0}
inputs: x
workers: {é: &small {device: cpu, arena: 8 MiB, spill: my spill}, b: {<<: *small, segment: 1m}}
walks:
  w:
    parallel:
      - {node: 声, inputs: x, outputs: {y: client.z}, speculate: true}
      - sequence: [{node: m, inputs: x, outputs: {x: n}}, {node: n, inputs: x}]
placement:
  - {nodes: 声, labels: [[gpu=h100], [a, b]], exclude: c, replicas: 2, group: 2}
  - nodes: [m, n]
    workers: é
    command: |
      run "it"
`

// outcome is all that a user sees of a file.
func outcome(source []byte) string {
	g, err := Compile("g.yaml", source)
	if err != nil {
		return err.Error()
	}
	seen := g.Mermaid()
	for _, s := range g.Stages {
		seen += strings.Join(s.Command, "\x00")
	}
	return seen
}

func FuzzCompile(f *testing.F) {
	f.Add([]byte(valid))
	f.Add([]byte(byLabels))
	f.Add([]byte(split))
	examples, _ := filepath.Glob("../../examples/*/graph.yaml")
	for _, path := range examples {
		source, err := os.ReadFile(path)
		require.NoError(f, err)
		f.Add(source)
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		var g *Graph
		var err error
		parsetest.BoundHeap(t, parsetest.YAMLHeap(source), func() { g, err = Compile("g.yaml", source) })
		want := outcome(source)
		for form, saved := range parsetest.Resaved(string(source)) {
			require.Equal(t, want, outcome(saved), form)
		}
		if err != nil {
			require.ErrorAs(t, err, new(*yamlfile.Error))
			require.LessOrEqual(t, strings.Count(want, "\n"), maxMistakes, "a line for each mistake")
			return
		}
		require.Equal(t, source, g.Source)
		requireWired(t, g)
		alone, err := g.Standalone()
		require.NoError(t, err)
		require.Equal(t, []any{0, g.Names, len(g.Workers) + g.Vacancies()}, []any{alone.Vacancies(), alone.Names, len(alone.Workers)})
		for i, s := range g.Stages {
			require.Equal(t, s.Command, alone.Stages[i].Command)
		}
	})
}

// requireWired checks what the runtime takes for granted.
func requireWired(t *testing.T, g *Graph) {
	for id, n := range g.Nodes {
		require.EqualValues(t, id, n.ID)
		require.Same(t, n, n.Walk.Nodes[n.Index])
		require.Equal(t, n.Name, g.Names[n.NameID])
		require.Contains(t, n.Stage.Names, n.NameID)
		require.Zero(t, n.Stage.Size%n.Stage.Group)
		require.LessOrEqual(t, len(n.Loop.Chain), maxDepth)
		for _, in := range n.Inputs {
			if s := in.Stream; s != nil {
				require.NotSame(t, s.Producer, s.Consumer)
				require.Positive(t, s.Rest.Advance)
				continue
			}
			require.NotEmpty(t, in.Slots)
			for i, s := range in.Slots {
				require.Same(t, s, n.Walk.Slots[s.Index])
				require.Equal(t, i < len(in.Slots)-1, s.Back, "the last edge alone gives the first value")
			}
		}
	}
}

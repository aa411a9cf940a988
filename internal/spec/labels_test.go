package spec

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func withLabels(entry string) (*Graph, error) {
	return Compile("g.yaml", []byte(strings.Replace(valid, "workers: [a, b, c, d]", entry, 1)))
}

func TestMistakesInLabels(t *testing.T) {
	for entry, want := range map[string]string{
		"workers: [a, b], labels: x": `a placement that names its "workers" takes no "labels"`,
		"labels: [a, [b]]":           "labels must be one set",
		"labels: [[[a]]]":            "a label must be a plain value",
		`exclude: "a,b"`:             `label "a,b" holds a comma`,
		"replicas: 0":                "replicas must be a whole number from 1",
		"replicas: 512":              "the graph may need 1025 workers",
	} {
		_, err := withLabels(entry)
		require.ErrorContains(t, err, "g.yaml:33: "+want)
	}
}

func TestPlaceNumbersTheWorkersAndRefusesWhatDoesNotFit(t *testing.T) {
	place := func(workers string, takers ...string) (*Graph, error) {
		g, err := withLabels("labels: gpu, replicas: 2")
		require.NoError(t, err)
		return g, g.Place(wire.Placement{Workers: strings.Fields(workers), Takers: takers})
	}
	g, err := place("x e y z", "z", "front")
	require.NoError(t, err)
	require.Equal(t, [][]WorkerID{{1, 0}, {2, 3}}, g.Stages[0].Replicas)
	require.Equal(t, []Worker{{Name: "z"}, {Name: "front", Taker: true}}, g.Workers[3:])
	for _, workers := range []string{"", "x y z", "v w x y z", "x y z x", "w x y ../z"} {
		_, err := place(workers)
		require.ErrorIs(t, err, wire.Invalid, workers)
	}
}

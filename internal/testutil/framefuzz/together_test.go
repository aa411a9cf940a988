package framefuzz

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// If the first tensor waited for the arena, the graph was asked about the second at each
// turn of the main loop, which therefore never ended.
func TestMailOfTwoTensorsFromAnotherHostWaitsForRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		none := func() []string { return nil }
		a, b := withFeatures(t, "a", coretest.ArenaSize, none), withFeatures(t, "b", coretest.ArenaSize, none)
		defer func() { require.NoError(t, a.Close()); require.NoError(t, b.Close()) }()
		var aToB, bToA, toA, toB coretest.Box
		bOnA := a.remote.Link(&wire.PeerHello{Name: "b", Generation: 'b', Link: 1}, &aToB, coretest.Transport(pullZeros))
		aOnB := b.remote.Link(&wire.PeerHello{Name: "a", Generation: 'a', Link: 1}, &bToA, coretest.Transport(pullZeros))
		onA, onB := a.Open("client", &toA, false), b.Open("client", &toB, false)
		received := 0
		settle := func() {
			for range 20 {
				time.Sleep(time.Millisecond)
				require.NoError(t, b.FromPeer(aOnB, aToB.Take()...))
				require.NoError(t, a.FromPeer(bOnA, bToA.Take()...))
				for _, f := range toA.Take() {
					if work, ok := f.(*wire.Work); ok {
						received += len(work.Parcels)
					}
				}
				for _, f := range toB.Take() {
					if work, ok := f.(*wire.Work); ok {
						results := []wire.TaskResult{{Counts: []uint32{3}, Staged: work.Tasks[0].Stage}}
						done := wire.Append(nil, &wire.Complete{ID: work.ID, Number: work.Number, Results: results})
						outputs := wire.Pass{Table: coretest.Table(20_000, 20_000), Enclosed: done}
						require.NoError(t, b.Handle(onB, &wire.Send{ID: 9, Passes: []wire.Pass{outputs}}, &wire.Commit{ID: 9}))
					}
				}
			}
		}
		g, err := spec.Compile("g", []byte(`{name: g, inputs: [a],
walks: {w: [{node: n0, inputs: a, outputs: {b: n1}}, {node: n1, inputs: b, outputs: {c: client}}]},
placement: [{nodes: n0, workers: b}, {nodes: n1, workers: a}]}`))
		require.NoError(t, err)
		require.NoError(t, a.graphs.Deploy(g, nil, false))
		settle()
		require.NoError(t, a.Handle(onA, &wire.Attach{ID: 1, Graph: "g", Nodes: []wire.Offer{{Node: "n1", MaxBatch: 1}}}))
		require.NoError(t, b.Handle(onB, &wire.Attach{ID: 1, Graph: "g", Nodes: []wire.Offer{{Node: "n0", MaxBatch: 1}}}))
		settle()

		request := wire.Pass{Table: coretest.Table(2), Enclosed: wire.Append(nil, &wire.Submit{ID: 4, Graph: "g"})}
		require.NoError(t, a.Handle(onA, &wire.Reserve{ID: 2, Table: coretest.Table(50_000)},
			&wire.Send{ID: 3, Passes: []wire.Pass{request}}, &wire.Commit{ID: 3}))
		settle()
		require.Equal(t, 1, a.Status().WaitingSends)
		require.Zero(t, received)
		require.NoError(t, a.Handle(onA, &wire.Abort{ID: 2}))
		settle()
		require.Equal(t, 2, received)
	})
}

package core_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Ids start again in each life of a worker, so those of an earlier one may well
// name a live shipment.
func TestAdoptRefusesAnotherGeneration(t *testing.T) {
	const link = 7
	n := coretest.NewNode(t, "a", 1<<20)
	defer func() { require.NoError(t, n.Close()) }()
	var toPeer, toHeir coretest.Box
	peer := n.PeerUp(&wire.PeerHello{Name: "b", Generation: 1, Link: link}, &toPeer, nil, nil)
	producer := n.Open("producer", new(coretest.Box), false)
	require.NoError(t, n.Handle(producer, &wire.Send{ID: 1, Passes: []wire.Pass{{To: []string{"b/x"}, Table: coretest.Table(100)}}}, &wire.Commit{ID: 1}))
	n.EOF(producer)
	frames := toPeer.Take()
	shipment := frames[len(frames)-1].(*wire.Ship).Pass.ID
	n.PeerDown(peer, errors.New("cut"))

	heir := n.Open("heir", &toHeir, false)
	adopt := func(generation uint64) error {
		require.NoError(t, n.Handle(heir, &wire.Adopt{ID: 1, Generation: generation, Source: link, Shipment: shipment, Delivery: 1}))
		return toHeir.Take()[0].(*wire.Reply).Error.Err()
	}
	err := adopt(n.Generation + 1)
	require.ErrorIs(t, err, wire.Stale)
	require.ErrorContains(t, err, "earlier life")
	require.Empty(t, heir.Requests())

	require.NoError(t, adopt(n.Generation))
	n.PeerReleased(peer)
	require.Equal(t, 1, n.Status().Tensors)
	n.EOF(heir)
	n.RequireEmpty(t)
}

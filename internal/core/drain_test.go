package core

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestADrainTakesTheInputOfAJobFromAnotherHost(t *testing.T) {
	n, toClient, toPeer := newNode(t, "a", arenaSize), new(box), new(box)
	defer func() { require.NoError(t, n.Close()) }()
	n.SetJobLimits(n.config.Profile, 1)
	s := n.Open("consumer", toClient, false)
	peer := n.PeerUp(&wire.PeerHello{Name: "b", Link: 1}, toPeer, nil, pullZeros)
	hear := func(f wire.Frame) { require.NoError(t, n.HandlePeer(peer, []PeerFrame{{Frame: f}})) }

	attempt := wire.Attempt{Job: "b/1", Number: 1}
	hear(&wire.JobOffer{Attempt: attempt, Demand: wire.Demand{Channel: "work"}})
	require.Empty(t, awaitWeightsFrame[*wire.JobAck](t, toPeer).Error)
	n.Drain()
	hear(&wire.Ship{Channel: "work", Pass: wire.Delivery{ID: 1, Table: table(3), Inline: []byte("abc")}})
	require.ErrorIs(t, awaitWeightsFrame[*wire.Shipped](t, toPeer).Error, wire.Unavailable, "a pass is new work")
	hear(&wire.Ship{Channel: "work", Job: attempt, Pass: wire.Delivery{ID: 2, Table: table(3), Inline: []byte("abc")}})
	require.Empty(t, awaitWeightsFrame[*wire.Shipped](t, toPeer).Error)

	require.NoError(t, n.Handle(s, &wire.Recv{ID: 1, Channel: "work"}))
	input := awaitWeightsFrame[*wire.Deliver](t, toClient).Passes[0]
	toPeer.take()
	require.NoError(t, n.Handle(s, &wire.End{Delivery: input.ID, Verdict: wire.Finish, Release: true}))
	require.Equal(t, wire.Completed, awaitWeightsFrame[*wire.JobReport](t, toPeer).Phase)
	n.EOF(s)
	n.PeerDown(peer, errors.New("over"))
	n.PeerReleased(peer)
	n.requireEmpty(t)
}

package jobs_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/jobs"
	"github.com/tensorferry/tensorferry/internal/remote"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestADrainTakesTheInputOfAJobFromAnotherHost(t *testing.T) {
	n, toClient, toPeer := coretest.NewNode(t, "a", coretest.ArenaSize), new(coretest.Box), new(coretest.Box)
	defer func() { require.NoError(t, n.Close()) }()
	none := func() []string { return nil }
	core.Add(n.Core, jobs.New(n.Core, jobs.Config{Limit: 1, Neighbours: none, Graphs: none, Weights: func() []wire.HeldWeights { return nil }}))
	s := n.Open("consumer", toClient, false)
	peer := core.Add(n.Core, remote.New(n.Core)).Link(&wire.PeerHello{Name: "b", Link: 1}, toPeer, nil)
	fromPeer := func(f wire.Frame) { require.NoError(t, n.FromPeer(peer, f)) }

	attempt := wire.Attempt{Job: "b/1", Number: 1}
	fromPeer(&wire.JobOffer{Attempt: attempt, Demand: wire.Demand{Channel: "work"}})
	require.Empty(t, coretest.Next[*wire.JobAck](t, toPeer).Error)
	n.Drain()
	fromPeer(&wire.Ship{Channel: "work", Pass: wire.Delivery{ID: 1, Table: coretest.Table(3), Inline: []byte("abc")}})
	require.ErrorIs(t, coretest.Next[*wire.Shipped](t, toPeer).Error, wire.Unavailable, "a pass is new work")
	fromPeer(&wire.Ship{Channel: "work", Job: attempt, Pass: wire.Delivery{ID: 2, Table: coretest.Table(3), Inline: []byte("abc")}})
	require.Empty(t, coretest.Next[*wire.Shipped](t, toPeer).Error)

	require.NoError(t, n.Handle(s, &wire.Recv{ID: 1, Channel: "work"}))
	input := coretest.Next[*wire.Deliver](t, toClient).Passes[0]
	toPeer.Take()
	require.NoError(t, n.Handle(s, &wire.End{Delivery: input.ID, Verdict: wire.Finish, Release: true}))
	require.Equal(t, wire.Completed, coretest.Next[*wire.JobReport](t, toPeer).Phase)
	n.EOF(s)
	n.PeerDown(peer, errors.New("over"))
	n.PeerReleased(peer)
	n.RequireEmpty(t)
}

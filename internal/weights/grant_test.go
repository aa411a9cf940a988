package weights_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/remote"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/weights"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const weightsHeader = `{"a":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},"__metadata__":{"n":"1"}}`

func TestOnlyTheRightGrantReachesAClient(t *testing.T) {
	hash, err := wire.HashWeights(t.Context(), weightsHeader, [][]byte{[]byte("abc")})
	require.NoError(t, err)
	forged, _ := wire.EncodeMetadata(map[string]string{"n": "2"})
	for what, change := range map[string]func(*wire.GrantWeights){
		"nothing":       func(*wire.GrantWeights) {},
		"a byte":        func(f *wire.GrantWeights) { f.Pass.Inline = []byte("abd") },
		"too few bytes": func(f *wire.GrantWeights) { f.Pass.Inline = []byte("ab") },
		"a failed pull": func(f *wire.GrantWeights) { f.Pass.Inline = nil },
		"a name":        func(f *wire.GrantWeights) { f.Pass.Table.Names[0] = 'b' },
		"a dtype":       func(f *wire.GrantWeights) { f.Pass.Table.Specs[0]++ },
		"no table":      func(f *wire.GrantWeights) { f.Pass.Table.Specs = nil },
		"a huge size":   func(f *wire.GrantWeights) { f.Pass.Table, f.Pass.Inline = coretest.Table(wire.MaxBytes), nil },
		"the header":    func(f *wire.GrantWeights) { f.Header += " " },
		"no header":     func(f *wire.GrantWeights) { f.Header = "" },
		"an error":      func(f *wire.GrantWeights) { f.Error = wire.Errorf(wire.NotFound, "gone") },
	} {
		t.Run(what, func(t *testing.T) {
			n, toClient, toPeer := coretest.NewNode(t, "a", coretest.ArenaSize), new(coretest.Box), new(coretest.Box)
			defer func() { require.NoError(t, n.Close()) }()
			core.Add(n.Core, weights.New(n.Core, coretest.ArenaSize, func() []string { return nil }))
			broken := coretest.Transport(func(context.Context, [][]byte) error { return errors.New("broken") })
			s := n.Open("client", toClient, false)
			peer := core.Add(n.Core, remote.New(n.Core)).Link(&wire.PeerHello{Name: "b", Link: 1}, toPeer, broken)

			require.NoError(t, n.Handle(s, &wire.Weights{ID: 1, Hash: hash}))
			id := coretest.Next[*wire.SeekWeights](t, toPeer).ID
			grant := &wire.GrantWeights{ID: id, Hash: hash, Header: weightsHeader, Pass: wire.Delivery{ID: 7, Table: coretest.Table(3), Metadata: forged, Inline: []byte("abc")}}
			require.ErrorIs(t, n.Handle(s, grant), wire.Invalid, "from a client")
			require.NoError(t, n.FromPeer(peer, grant))
			require.EqualValues(t, 7, coretest.Next[*wire.Release](t, toPeer).Delivery, "it was not asked for")

			change(grant)
			err := n.FromPeer(peer, &wire.HaveWeights{ID: id, Hash: hash, Stock: wire.StockHeld}, grant, grant)
			if err != nil {
				n.PeerDown(peer, err)
			}
			if what == "nothing" {
				got := coretest.Next[*wire.Deliver](t, toClient)
				require.Equal(t, map[string]string{"n": "1"}, got.Passes[0].Metadata.Map(), "the header's, which the hash covers")
				require.NoError(t, n.Handle(s, &wire.Drop{Address: "a/" + wire.WeightsPrefix + hash}))
			} else {
				require.ErrorIs(t, coretest.Next[*wire.Reply](t, toClient).Error, wire.NotFound)
			}
			if n.EOF(s); err == nil {
				n.PeerDown(peer, errors.New("over"))
			}
			n.PeerReleased(peer)
			n.RequireEmpty(t)
			require.Zero(t, n.Status().Cache.UsedBytes)
		})
	}
}

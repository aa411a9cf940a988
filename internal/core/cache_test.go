package core

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const weightsHeader = `{"a":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},"__metadata__":{"n":"1"}}`

// awaitWeightsFrame returns the next frame of a kind, and drops those around it.
func awaitWeightsFrame[F wire.Frame](t *testing.T, b *box) (found F) {
	await(t, "a frame", func() (ok bool) {
		for _, f := range b.take() {
			if found, ok = f.(F); ok {
				break
			}
		}
		return ok
	})
	return found
}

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
		"a huge size":   func(f *wire.GrantWeights) { f.Pass.Table, f.Pass.Inline = table(wire.MaxBytes), nil },
		"the header":    func(f *wire.GrantWeights) { f.Header += " " },
		"no header":     func(f *wire.GrantWeights) { f.Header = "" },
		"an error":      func(f *wire.GrantWeights) { f.Error = wire.Errorf(wire.NotFound, "gone") },
	} {
		t.Run(what, func(t *testing.T) {
			n, toClient, toPeer := newNode(t, "a", arenaSize), new(box), new(box)
			defer func() { require.NoError(t, n.Close()) }()
			n.config.Neighbours, n.config.CacheBudget = func() []string { return nil }, arenaSize
			broken := func(context.Context, uint64, [][]byte, *bulk.Progress) error { return errors.New("broken") }
			s, peer := n.Open("client", toClient, false), n.PeerUp(&wire.PeerHello{Name: "b", Link: 1}, toPeer, nil, broken)

			require.NoError(t, n.Handle(s, &wire.Weights{ID: 1, Hash: hash}))
			id := awaitWeightsFrame[*wire.SeekWeights](t, toPeer).ID
			grant := &wire.GrantWeights{ID: id, Hash: hash, Header: weightsHeader, Pass: wire.Delivery{ID: 7, Table: table(3), Metadata: forged, Inline: []byte("abc")}}
			require.ErrorIs(t, n.Handle(s, grant), wire.Invalid, "from a client")
			require.NoError(t, n.HandlePeer(peer, []PeerFrame{{Frame: grant}}))
			require.EqualValues(t, 7, awaitWeightsFrame[*wire.Release](t, toPeer).Delivery, "it was not asked for")

			change(grant)
			err := n.HandlePeer(peer, []PeerFrame{{Frame: &wire.HaveWeights{ID: id, Hash: hash, Stock: wire.StockHeld}}, {Frame: grant}, {Frame: grant}})
			if err != nil {
				n.PeerDown(peer, err)
			}
			if what == "nothing" {
				got := awaitWeightsFrame[*wire.Deliver](t, toClient)
				require.Equal(t, map[string]string{"n": "1"}, got.Passes[0].Metadata.Map(), "the header's, which the hash covers")
				require.NoError(t, n.Handle(s, &wire.Drop{Address: "a/" + wire.WeightsPrefix + hash}))
			} else {
				require.ErrorIs(t, awaitWeightsFrame[*wire.Reply](t, toClient).Error, wire.NotFound)
			}
			if n.EOF(s); err == nil {
				n.PeerDown(peer, errors.New("over"))
			}
			n.PeerReleased(peer)
			n.requireEmpty(t)
			require.Zero(t, n.Status().Cache.UsedBytes)
		})
	}
}

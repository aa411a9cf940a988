package weights_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/weights"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// keysAfter gives a new worker two puts of one file, the first with a short ttl, and then some frames.
func keysAfter(t *testing.T, frames ...wire.Frame) (keys int) {
	synctest.Test(t, func(t *testing.T) {
		const header = `{"a":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}}`
		n := coretest.NewNode(t, "a", coretest.ArenaSize)
		defer func() { require.NoError(t, n.Close()) }()
		core.Add(n.Core, weights.New(n.Core, 0, nil))
		hash, err := wire.HashWeights(t.Context(), header, [][]byte{make([]byte, 3)})
		require.NoError(t, err)
		metadata, err := wire.EncodeMetadata(map[string]string{wire.WeightsHeader: header})
		require.NoError(t, err)
		s := n.Open("client", new(coretest.Box), false)
		for i, ttl := range []int64{1000, 0} {
			pass := wire.Pass{Key: wire.WeightsPrefix + hash, TTL: ttl, Table: coretest.Table(3), Metadata: metadata}
			require.NoError(t, n.Handle(s, &wire.Send{ID: uint64(i + 1), Passes: []wire.Pass{pass}}))
		}
		require.NoError(t, n.Handle(s, frames...))
		time.Sleep(time.Second)
		keys = len(n.Status().Keys)
	})
	return keys
}

func TestPutsOfOneFileArePublishedInTheirOrder(t *testing.T) {
	for range 50 {
		require.Equal(t, 1, keysAfter(t, &wire.Commit{ID: 1}, &wire.Commit{ID: 2}), "the first one's ttl removed it")
	}
}

func TestAPutEndsWithItsClient(t *testing.T) {
	require.Zero(t, keysAfter(t, &wire.Commit{ID: 1}, &wire.Commit{ID: 2}, &wire.Leave{}))
}

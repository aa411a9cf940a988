package cache_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/cache"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	files "github.com/tensorferry/tensorferry/internal/weights"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func workerWithWeights(s *coretest.Script, name string) *worker {
	w, nobody := &worker{Worker: remotetest.NewWorker(s, name), s: s}, func() []string { return nil }
	pulled := core.Add(w.Core, files.New(w.Core, budget, nobody))
	w.caches = core.Add(w.Core, cache.New(w.Core, cache.Config{Budget: budget, Weights: pulled, Neighbours: nobody}))
	w.client = w.Client("c")
	return w
}

func TestPulledWeightsEvictEntriesAndAreEvictedByThemOnceNobodyHoldsThem(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		const size = budget / 2 // with its header, the file leaves room for three entries
		near, far := workerWithWeights(s, "near"), workerWithWeights(s, "far")
		remotetest.Link(s, near.Worker, far.Worker)
		header := fmt.Sprintf(`{"a":{"dtype":"U8","shape":[%d],"data_offsets":[0,%[1]d]},"__metadata__":{"number":"1"}}`, size)
		hash, err := wire.HashWeights(t.Context(), header, [][]byte{coretest.Pattern(1, "a", size)})
		require.NoError(t, err)
		file := coretest.Keyed(wire.WeightsPrefix+hash, 1, size)
		file.Metadata, err = wire.EncodeMetadata(map[string]string{"number": "1", wire.WeightsHeader: header})
		require.NoError(t, err)
		far.client.Send(file)
		expect := func(entries, copies int) {
			t.Helper()
			s.Sleep(time.Second)
			status := near.Status().Cache
			require.Equal(t, [2]int{entries, copies}, [2]int{near.status().Entries, len(status.Weights)})
			require.LessOrEqual(t, status.UsedBytes, int64(budget))
		}

		near.put(2, large[:8])
		expect(8, 0)
		held := near.client.Call(&wire.Weights{Hash: hash})
		require.NoError(t, held.Err())
		expect(3, 1)
		require.Equal(t, 3, near.match(large[:8]))
		near.put(3, "ABEFIJ")
		expect(3, 1)
		near.client.Post(&wire.Release{Delivery: held.Deliver.Passes[0].ID})
		near.put(4, large[:4])
		expect(7, 0)
	})
}

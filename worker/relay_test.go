package worker_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/worker"
)

// One read can bring thousands of requests, each with a large answer.
func TestRequestsWaitWhileAnswersAreUnread(t *testing.T) {
	const fetches = 1000
	for name, between := range map[string]wire.Frame{"in bursts": nil, "one by one": &wire.Unimport{}} {
		t.Run(name, func(t *testing.T) {
			a := start(t, worker.Config{})
			require.NoError(t, a.Send(a.ctx, worker.Message{Key: "k", Metadata: map[string]string{"m": strings.Repeat("x", 32<<10)}}))
			slow, other := a.raw(), a.dial()
			for id := range uint64(fetches) {
				if slow.Queue(&wire.Fetch{ID: id + 1, Address: "a/k"}, nil); between != nil {
					slow.Queue(between, nil)
				}
			}
			ask[*wire.Deliver](slow, &wire.Drop{ID: fetches + 1, Address: "a/k"})

			pass, err := other.Fetch(a.ctx, "a/k")
			require.NoError(t, err, "the worker has reached the last request")
			require.NoError(t, pass.Close())

			for id := range uint64(fetches - 1) {
				require.Equal(t, id+2, ask[*wire.Deliver](slow).ID)
			}
			for ask[*wire.Reply](slow).ID != fetches+1 {
			}
		})
	}
}

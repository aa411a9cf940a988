package e2e

import (
	"context"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

const clientLimit = "above the limit of 128 MiB"

// largeKeyFetches of the key that withLargeKey publishes leave a client about 7 KiB of its limit.
const largeKeyFetches = 128

func withLargeKey(t *testing.T) *worker {
	a := plainHost(t).worker("a")
	send(t, a.dial("writer"), withMetadata(client.Message{Key: "filler"}, mib-320))
	return a
}

func (w *worker) dialNearItsLimit() *client.Client {
	c := w.dial("holder")
	for range largeKeyFetches {
		p, err := c.Fetch(soon(w.t), "a/filler")
		require.NoError(w.t, err)
		w.t.Cleanup(func() { _ = p.Release() })
	}
	return c
}

// takeToTheLimit takes until it is refused, and then checks that giving one back makes room for one.
func takeToTheLimit(t *testing.T, take func() (release func(), err error)) {
	t.Helper()
	first, err := take()
	require.NoError(t, err)
	for i := 0; i < 100 && err == nil; i++ {
		var release func()
		release, err = take()
		if err == nil {
			t.Cleanup(release)
		}
	}
	refusedBy(t, err, clientLimit)
	first()
	last, err := take()
	require.NoError(t, err)
	last()
}

func TestWeightsCountTowardsAClientsLimit(t *testing.T) {
	a := withLargeKey(t)
	hash := a.putWeights(numberedFile(t, 1, kib))
	c := a.dialNearItsLimit()
	takeToTheLimit(t, func() (func(), error) {
		w, err := c.Weights(soon(t), hash)
		return func() { _ = w.Release() }, err
	})
}

func TestGraphOutputsCountTowardsAClientsLimit(t *testing.T) {
	a := withLargeKey(t)
	runner := a.dial("runner")
	require.NoError(t, runner.Deploy(soon(t), chainGraph("g", 1)))
	node := client.Node{Handle: func(_ context.Context, batch []*client.Task) error {
		for _, task := range batch {
			task.Output("x", slices.Repeat([]tensor.Tensor{numbers("", nil, 1)}, 5)...)
		}
		return nil
	}}
	go func() {
		_ = runner.Serve(t.Context(), client.Runner{Graph: "g", Nodes: map[string]client.Node{"n0": node}})
	}()

	c := a.dialNearItsLimit()
	takeToTheLimit(t, func() (func(), error) {
		s, err := c.Submit(soon(t), client.Request{Graph: "g", Inputs: []tensor.Tensor{numbers("x", nil, 1)}})
		require.NoError(t, err)
		defer s.Close()
		output, err := s.Next()
		if err != nil {
			return nil, err
		}
		_, err = s.Next()
		require.Equal(t, io.EOF, err)
		return output.Release, nil
	})
}

func TestKeptReservationsCountTowardsAClientsLimit(t *testing.T) {
	b := withLargeKey(t).greeted()
	for range largeKeyFetches {
		askFor[*wire.Deliver](b, &wire.Fetch{ID: 1, Address: "a/filler"})
	}
	var table wire.Table
	table.AddName("x")
	table.AddSpec(tensor.U8, []int64{0}, 0)
	takeToTheLimit(t, func() (func(), error) {
		answer := askFor[wire.Frame](b, &wire.Reserve{ID: 2, Table: table})
		if refusal, ok := answer.(*wire.Progress); ok {
			return nil, refusal.Error
		}
		kept := &wire.Send{ID: 2, Keep: true, Passes: []wire.Pass{{Key: "k", Table: table}}}
		require.NoError(t, askFor[*wire.Progress](b, kept).Error.Err())
		return func() { b.Post(&wire.Release{Delivery: answer.(*wire.Reserved).Delivery}) }, nil
	})
}

//go:build cgo

package client_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// ownershipGraph gathers what three steps of make give. Each is also shown to peek.
const ownershipGraph = `
name: g
walks:
  w:
    - loop: l
      max: 3
      body: [{node: make, outputs: {y: peek}}, {node: peek, inputs: y}]
      accumulate: {y: look}
    - {node: look, inputs: y, outputs: {y: client}}
placement: {nodes: [make, peek, look], workers: a}
`

func eachTask(do func(*client.Task)) client.Node {
	return client.Node{Handle: func(_ context.Context, batch []*client.Task) error {
		for _, task := range batch {
			do(task)
		}
		return nil
	}}
}

// gather runs requests of ownershipGraph in one batch, and returns the outcome of the first.
func gather(t *testing.T, together bool, requests int, maker, peeker client.Node) ([]int64, error) {
	c := startWorker(t).dial("client")
	require.NoError(t, c.Deploy(soon(t), []byte(ownershipGraph)))
	var submissions []*client.Submission
	for range requests {
		s, err := c.Submit(soon(t), client.Request{Graph: "g"})
		require.NoError(t, err)
		defer s.Close()
		submissions = append(submissions, s)
	}

	looker := eachTask(func(task *client.Task) { task.Output("y", task.Inputs("y")...) })
	runners := []map[string]client.Node{{"make": maker}, {"peek": peeker}, {"look": looker}}
	if together {
		runners = []map[string]client.Node{{"make": maker, "peek": peeker, "look": looker}}
	}
	ctx, stop := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	defer serving.Wait()
	defer stop()
	for _, nodes := range runners {
		serving.Go(func() {
			assert.ErrorIs(t, c.Serve(ctx, client.Runner{Graph: "g", Nodes: nodes}), context.Canceled)
		})
	}
	output, err := submissions[0].Next()
	if err != nil {
		return nil, err
	}
	defer output.Release()
	var got []int64
	for _, y := range output.Tensors {
		got = append(got, valuesOf(y)...)
	}
	return got, nil
}

func freshNumber(task *client.Task) { task.Output("y", numbers("", nil, int64(task.Loops[0]))) }

func inBothPlacements(t *testing.T, test func(t *testing.T, together bool)) {
	t.Parallel()
	for _, together := range []bool{true, false} {
		t.Run(fmt.Sprint("together=", together), func(t *testing.T) { test(t, together) })
	}
}

func TestAGoNodeMayReuseItsOutputBuffer(t *testing.T) {
	inBothPlacements(t, func(t *testing.T, together bool) {
		buffer := numbers("", nil, 0)
		maker := eachTask(func(task *client.Task) {
			buffer.Data[0] = byte(task.Loops[0])
			task.Output("y", buffer)
		})
		got, err := gather(t, together, 1, maker, eachTask(func(*client.Task) {}))
		require.NoError(t, err)
		require.Equal(t, []int64{0, 1, 2}, got)
	})
}

func TestAGoNodeThatWritesToAnInputFailsByName(t *testing.T) {
	inBothPlacements(t, func(t *testing.T, together bool) {
		peeker := eachTask(func(task *client.Task) { task.Inputs("y")[0].Data[0] = 99 })
		_, err := gather(t, together, 1, eachTask(freshNumber), peeker)
		require.ErrorContains(t, err, `node "peek"`)
		require.ErrorContains(t, err, "read-only")
	})
}

func TestAGoNodesFreshOutputReachesTheNextStepUncopied(t *testing.T) {
	var given tensor.Tensor
	maker := eachTask(func(task *client.Task) {
		given = numbers("", nil, 7)
		task.Output("y", given)
	})
	peeker := eachTask(func(task *client.Task) { assert.Same(t, &given.Data[0], &task.Inputs("y")[0].Data[0]) })
	got, err := gather(t, true, 1, maker, peeker)
	require.NoError(t, err)
	require.Equal(t, []int64{7, 7, 7}, got)
}

func TestARequestThatFailsWithAGoNodesBatchSaysSo(t *testing.T) {
	broken := client.Node{Handle: func(context.Context, []*client.Task) error { return errors.New("too long") }}
	_, err := gather(t, true, 3, broken, broken)
	require.ErrorContains(t, err, "a batch of 3 requests failed, and another may be the cause: too long")
}

//go:build cgo

package client_test

import (
	"context"
	"encoding/binary"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// echoJob is a job for the channel "work", whose input follows from its number.
func echoJob(number int) client.Job {
	m := message("", number, 100+number%3*20*kib, 8)
	return client.Job{Channel: "work", Tensors: m.Tensors, Metadata: m.Metadata}
}

func startJob(t *testing.T, c *client.Client, job client.Job) *client.JobRun {
	t.Helper()
	run, err := c.SubmitJob(soon(t), job)
	require.NoError(t, err)
	return run
}

// serveEcho serves the channel "work" until the test ends. A job's result is its input.
func serveEcho(t *testing.T, w *testWorker) {
	c := w.dial("runner")
	echo := func(_ context.Context, job *client.Assignment) error {
		job.SetResult(job.Input.Tensors(), job.Input.Metadata())
		return nil
	}
	served := background(t, func() error {
		return c.ServeJobs(t.Context(), client.JobRunner{Channel: "work", Handle: echo})
	})
	t.Cleanup(func() { _ = served() })
	w.await("has the runner", func(s *client.Status) bool { return len(s.Runners) == 1 })
}

func numbers(name string, shape []int64, values ...int64) tensor.Tensor {
	data, _ := binary.Append(nil, binary.LittleEndian, values)
	return tensor.Tensor{Name: name, DType: tensor.I64, Shape: shape, Data: data}
}

func valuesOf(t tensor.Tensor) []int64 {
	values := make([]int64, len(t.Data)/8)
	_, _ = binary.Decode(t.Data, binary.LittleEndian, values)
	return values
}

const streamingGraph = `
name: streaming
inputs: [x]
walks:
  only:
    - loop: on
      max: 100000
      body: [{node: emit, inputs: [x], outputs: {x: emit, chunk: client}}]
partitions: {main: [only]}
placement: [{nodes: [emit], workers: [a]}]
`

// serveChunks deploys streamingGraph, whose node gives as many chunks as a request's parameters say.
func serveChunks(t *testing.T, a *testWorker) {
	c := a.dial("node")
	require.NoError(t, c.Deploy(soon(t), []byte(streamingGraph)))
	emit := func(_ context.Context, batch []*client.Task) error {
		for _, task := range batch {
			number := int(task.Loops[0])
			task.Output("x", numbers("", nil, 0))
			task.Output("chunk", message("", number, 8).Tensors[0])
			if strconv.Itoa(number+1) == string(task.Params) {
				task.Stop("on")
			}
		}
		return nil
	}
	served := background(t, func() error {
		return c.Serve(t.Context(), client.Runner{Graph: "streaming", Nodes: map[string]client.Node{"emit": {Handle: emit}}})
	})
	t.Cleanup(func() { _ = served() })
	a.await("has the graph ready", func(s *client.Status) bool { return len(s.Graphs) == 1 && s.Graphs[0].Ready })
}

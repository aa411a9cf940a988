package e2e

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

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

const chunkSize = 256 * kib

// serveChunks deploys streamingGraph, whose node gives as many chunks as a request's parameters say.
func serveChunks(t *testing.T, a *worker, size int) {
	c := a.dial("node")
	require.NoError(t, c.Deploy(soon(t), []byte(streamingGraph)))
	emit := func(_ context.Context, batch []*client.Task) error {
		for _, task := range batch {
			number := int(task.Loops[0])
			task.Output("x", numbers("", nil, 0))
			task.Output("chunk", message("", number, size).Tensors[0])
			if strconv.Itoa(number+1) == string(task.Params) {
				task.Stop("on")
			}
		}
		return nil
	}
	// The outputs of one batch must fit the arena together.
	nodes := map[string]client.Node{"emit": {Handle: emit, MaxBatch: 16}}
	served := background(t, func() error {
		return c.Serve(t.Context(), client.Runner{Graph: "streaming", Nodes: nodes})
	})
	t.Cleanup(func() { _ = served() })
	a.await("has the graph ready", func(s *client.Status) bool { return len(s.Graphs) == 1 && s.Graphs[0].Ready })
}

func chunksJob(count int) client.Job {
	return client.Job{
		Graph: "streaming", Tensors: []tensor.Tensor{numbers("x", nil, 0)},
		Metadata: map[string]string{"params": strconv.Itoa(count)},
	}
}

// peakBytes is the most memory that a process has had.
func peakBytes(t *testing.T, pid int) (peak int64) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(t, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &peak)
	require.NoError(t, err)
	return peak * kib
}

func TestGraphJobsGatherTheirOutputsInBoundedMemory(t *testing.T) {
	a := newHost(t).worker("a")
	serveChunks(t, a, chunkSize)
	c, before := a.dial("submitter"), peakBytes(t, a.pid())

	_, err := startJob(t, c, chunksJob(800)).Wait(soon(t))
	require.ErrorIs(t, err, client.ErrRejected)
	require.ErrorContains(t, err, "raise --arena")

	// Each result fits the arena, and all together are many times its size.
	const chunks = 10
	var jobs []func() error
	for range 48 {
		run := startJob(t, c, chunksJob(chunks))
		jobs = append(jobs, background(t, func() error {
			result, err := run.Wait(soon(t))
			if err != nil {
				return err
			}
			defer func() { _ = result.Close() }()
			for i := range chunks {
				got, _ := result.Tensor(fmt.Sprint("chunk.", i))
				if string(got.Data) != string(pattern(i, "t0", chunkSize)) {
					return fmt.Errorf("chunk %d of job %s is wrong", i, run.ID)
				}
			}
			return nil
		}))
	}
	for _, wait := range jobs {
		require.NoError(t, wait())
	}
	grown := peakBytes(t, a.pid()) - before
	t.Logf("the worker's peak memory grew by %d MiB", grown/mib)
	if !raceEnabled() {
		require.Less(t, grown, int64(64*mib))
	}
	awaitEmpty(a)
	eventually(t, "the worker has closed its files", func() (bool, any) {
		files := strings.Join(openFiles(a.pid()), "\n")
		return !strings.Contains(files, "tensorferry-outputs"), files
	})
}

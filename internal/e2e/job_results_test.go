package e2e

import (
	"context"
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestAWorkerNamedConsumerDoesNotMisleadJobSubmit(t *testing.T) {
	h := newHost(t)
	h.writeInput("in", 1)
	h.write("c.yaml", []byte("runners: [{name: slow, channel: work, command: [sleep, '60']}]\n"))
	h.worker("consumer", "--config", "c.yaml")
	plain := h.start("job submit in --worker consumer --channel unserved").exits(0)
	require.Contains(t, plain.stderr.String(), "the channel has no runner, so it waits for a consumer of consumer/unserved")

	served := h.start("job submit in --worker consumer --channel work").exits(0)
	require.Empty(t, served.stderr.String())
}

// rescued opens the file that a failed command names as the place of its result.
func rescued(t *testing.T, p *process) *tensor.File {
	t.Helper()
	match := regexp.MustCompile(`the result is saved as (\S+\.(?:npz|safetensors))`).FindStringSubmatch(p.stderr.String())
	require.NotNil(t, match, p.stderr.String())
	file, err := tensor.Open(match[1])
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func TestAJobsResultThatItsFormatRefusesIsSaved(t *testing.T) {
	h := newHost(t)
	h.writeInput("in", 1)
	result := tensor.Tensor{Name: "z", DType: tensor.C128, Shape: []int64{2}, Data: pattern(1, "z", 32)}
	c := h.worker("a").dial("runner")
	served := background(t, func() error {
		return c.ServeJobs(t.Context(), client.JobRunner{Channel: "work", Handle: func(_ context.Context, job *client.Assignment) error {
			job.SetResult([]tensor.Tensor{result}, nil)
			return nil
		}})
	})
	t.Cleanup(func() { _ = served() })
	eventually(t, "the runner is there", func() (bool, any) {
		status, err := c.Status(soon(t))
		return err == nil && len(status.Runners) == 1, status
	})

	submit := h.start("job submit in --worker a --channel work -o out.safetensors").exits(1)
	submit.complains("write out.safetensors", "complex128")
	require.Equal(t, []tensor.Tensor{result}, rescued(t, submit).Tensors)
	require.NoFileExists(t, h.path("out.safetensors"))
}

func TestAGraphsResultThatCannotBeWrittenIsSaved(t *testing.T) {
	h := newHost(t)
	h.writeGraph()
	h.writeInput("in", 6)
	require.NoError(t, os.Symlink("/dev/full", h.path("full")))
	run := h.start("graph run graph.yaml --input in -o full").exits(1)
	run.complains("write full", "no space left")
	require.NotEmpty(t, rescued(t, run).Tensors)

	serveChunks(t, h.worker("a"), kib)
	submit := h.start("graph submit streaming --input in --params 2 -o out.npy").exits(1)
	submit.complains("an npy file holds one tensor")
	chunks := rescued(t, submit).Tensors
	require.Len(t, chunks, 2)
	require.Equal(t, message("", 1, kib).Tensors[0].Data, chunks[1].Data)
}

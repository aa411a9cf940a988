package e2e

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

// serveWith runs a job runner of the channel "work" until the test ends.
func serveWith(t *testing.T, w *worker, handle func(context.Context, *client.Assignment) error) {
	c := w.dial("runner")
	served := background(t, func() error {
		return c.ServeJobs(t.Context(), client.JobRunner{Channel: "work", Handle: handle})
	})
	t.Cleanup(func() { _ = served() })
	w.await("has the runner", func(s *client.Status) bool { return len(s.Runners) == 1 })
}

func TestARunnersTextForgesNoLine(t *testing.T) {
	const text = "oops\nstate\tcompleted\r\x1b[2K\u2028end"
	const shown = `oops\nstate\tcompleted\r\x1b[2K\u2028end`
	h := newHost(t)
	serveWith(t, h.worker("a"), func(_ context.Context, job *client.Assignment) error {
		job.Log(text)
		return errors.Join(job.Step(text, 1, 2), errors.New(text))
	})
	h.write("in", numberedFile(t, 1, 8))

	submitted := h.start("job submit in --worker a --channel work --wait").exits(1)
	id := strings.TrimSpace(submitted.stdout.String())
	assert.Equal(t, 2, strings.Count(submitted.stderr.String(), shown+"\n"), "the log line and the reason")
	assert.Equal(t, 2, strings.Count(submitted.stderr.String(), "\n"))
	assert.Equal(t, shown+"\n", h.run("job logs "+id))
	status := h.run("job status " + id)
	assert.Equal(t, 4, strings.Count(status, shown), "the step and the reason, and both again in the history")
	assert.NotContains(t, status, "\nstate")
}

func TestAnErrorTakesOneLineForEachCause(t *testing.T) {
	h := newHost(t)
	missing := h.start("put --worker a --to a/x", "no\nsuch").exits(1)
	assert.Equal(t, 1, strings.Count(missing.stderr.String(), "\n"), missing.stderr.String())

	h.write("a.yaml", []byte("arena: much\nmax-jobs: many\n"))
	mistakes := h.start("worker --name a --config a.yaml")
	<-mistakes.ended
	require.Regexp(t, `arena.*\n.*max-jobs`, mistakes.stderr.String())
	h.start("statsu").exits(2).complains("Did you mean this?\n")
}

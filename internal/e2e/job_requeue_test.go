package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestARequeuedJobIsQueuedAgain(t *testing.T) {
	onOneHostAndInAPool(t, func(t *testing.T, add func(string, ...string) *worker) {
		a, b := add("a"), add("b", "--label", "far", "--max-jobs", "1")
		owner, consumer := a.dial("owner"), b.dial("consumer")
		job := work(1, "", "far")
		job.Attempts = 1
		run := startJob(t, owner, job)
		pass := receive(t, consumer, "work", 1)
		awaitJob(t, owner, run.ID, inState("running"))

		require.NoError(t, pass.Requeue())
		require.NoError(t, pass.Release())
		status := awaitJob(t, owner, run.ID, inState("queued"))
		require.Equal(t, 1, status.Attempt)
		require.Empty(t, status.Runner)
		require.Equal(t, "it waits for a consumer of b/work", status.Reason)

		// Like any job that waits for a consumer, it moves to where there is one.
		c := add("c", "--label", "far")
		other := c.dial("consumer")
		consume(t, other, "work", 1)
		_, err := run.Wait(soon(t))
		require.NoError(t, err)
		b.await("runs no job", func(s *client.Status) bool { return s.Jobs.Active == 0 })
		awaitEmpty(a, b, c)
	})
}

func TestAPoolRecordsThatAJobWasRequeued(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	c := p.join("a").dial("both")
	run := startJob(t, c, work(1, ""))
	awaitRecord := func(state string) {
		eventually(t, "the pool has the job as "+state, func() (bool, any) {
			listed := p.run("job status --state state")
			return strings.Contains(listed, run.ID+"  "+state), listed
		})
	}
	for range 2 {
		pass := receive(t, c, "work", 1)
		awaitRecord("running")
		require.NoError(t, pass.Requeue())
		awaitRecord("queued")
	}
}

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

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

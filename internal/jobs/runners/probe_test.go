package runners

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/jobs"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/weights"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestANewProcessIsNotReadyByTheEnlistmentOfTheLast(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		w, none := remotetest.NewWorker(s, "a"), func() []string { return nil }
		files := core.Add(w.Core, weights.New(w.Core, 1<<10, none))
		feature := core.Add(w.Core, jobs.New(w.Core, jobs.Config{
			Limit: 1, Wake: func() {}, Neighbours: none, Graphs: none, Weights: files.Available,
		}))
		require.NoError(s, feature.AddGroup(jobs.Group{Name: "echo", Channel: "work", Concurrency: 1, Max: 1}))
		enlist := func() *coretest.Client {
			c := w.Client("runner")
			require.NoError(s, c.Call(&wire.Enlist{Runner: "a/echo#1"}).Err())
			return c
		}
		isReady := New(Config{Jobs: feature}).probe(&slot{name: "echo#1"})

		require.False(s, isReady(s.Context(), 1))
		first := enlist()
		require.True(s, isReady(s.Context(), 1))
		require.False(s, isReady(s.Context(), 2), "the first process has died, and its EOF has not been read")
		first.Die()
		enlist()
		require.True(s, isReady(s.Context(), 2))
	})
}

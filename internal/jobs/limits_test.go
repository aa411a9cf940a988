package jobs_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestJobsThatNobodyTakesKeepNoOthersOut(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		p := &pool{Script: s}
		a := p.add("a", 2)
		slow, quick, o := a.runner("work", "slow"), a.runner("work", "quick"), a.owner()
		var early []*job
		for i := range 5 {
			early = append(early, o.submitPass(wire.Job{Demand: wire.Demand{Channel: "later"}}, i, coretest.Pass("", i, 64)))
			p.survey()
			early[i].requireState(wire.JobQueued)
		}
		backlog, large := work("slow"), coretest.Pass("", 10, 16*kib)
		backlog.NoWait = true
		blocker := o.submitPass(backlog, 10, large)
		require.ErrorIs(s, o.submitPass(backlog, 10, large).Err(), wire.Full)
		j := o.submit(work("quick"), 11)
		quick.take(11).finish()
		j.requireResult()
		query(p, o.Client, blocker.status().ID, wire.AtOnce)
		slow.take(10).end(wire.Interrupted, errors.New("as asked"))

		late := a.runner("later")
		for range early {
			p.survey()
			running := slices.IndexFunc(early, func(j *job) bool { return j.status().State == wire.JobRunning })
			late.take(running).finish()
			early[running].requireResult()
		}

		huge := o.submitPass(work("quick"), 12, coretest.Pass("", 12, 40*kib))
		begun := quick.take(12)
		begun.end(wire.Failed, begun.sendResult(40*kib))
		requireError(s, huge.Done(), wire.Rejected, "do not fit the arena")
		s.RequireIdle()
	})
}

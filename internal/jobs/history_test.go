package jobs_test

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func (a *attempt) step(name string) {
	a.r.Post(&wire.JobReport{Attempt: a.Attempt, Step: wire.JobProgress{Name: name}})
}

func TestAHistoryHasEveryStepWithItsTimesAndOutcome(t *testing.T) {
	onOneHostAndApart(t, func(p *pool) {
		a, b := p.add("a", 1), p.add("b", 1)
		r := b.runner("work")
		j := a.owner().submit(work(), 1)
		r.take(1).end(wire.Interrupted, wire.Errorf(wire.Lost, "no luck"))
		attempt := r.take(1)
		for i, name := range []string{"load", "load", "encode", "save"} { // all within one report
			attempt.step(name)
			p.Sleep(time.Duration(i+1) * time.Millisecond)
		}
		attempt.end(wire.Failed, wire.Errorf(wire.Rejected, "the disk is full"))
		status := j.requireState(wire.JobFailed)
		require.Equal(p, []string{"run 1 b lost", "load 2 b completed", "encode 2 b completed", "save 2 b failed"}, steps(status))
		for i, took := range []time.Duration{0, 3, 3, 4} {
			require.Equal(p, took*time.Millisecond, status.History[i].Ended.Sub(status.History[i].Began))
		}
		require.Contains(p, status.History[0].Reason, "no luck")
		require.Contains(p, status.History[3].Reason, "the disk is full")
	})
}

func TestALongHistoryKeepsItsLatestStepsAndItsPreparation(t *testing.T) {
	apart(t, func(p *pool) {
		a := p.add("a", 1)
		r := a.runner("work")
		j := a.owner().submit(needing(a.putWeights(11, kib)), 1)
		attempt := r.take(1)
		for i := range 200 {
			attempt.step(fmt.Sprint("s", i))
		}
		attempt.finish()
		status := j.requireResult()
		require.Len(p, status.History, wire.MaxSteps)
		for range 2 {
			require.Equal(p, 201, len(status.History)+status.DroppedSteps)
			require.Equal(p, wire.StepPrepare, status.History[0].Name)
			require.Equal(p, "s199", status.History[len(status.History)-1].Name)
			status.Abridge()
		}
		require.Less(p, len(status.History), wire.MaxSteps)
	})
}

func TestAQueryAboutARunNamesAWorkerThatIsLost(t *testing.T) {
	apart(t, func(p *pool) {
		a, b := p.add("a", 1), p.add("b", 1)
		job := work("missing")
		job.Run, job.Patience = "r", wire.Microseconds(time.Hour)
		mine, theirs := a.owner().submit(job, 1), b.owner().submit(job, 2)
		a.absent = []string{"gone"}
		call := a.Client("operator").Call(&wire.JobQuery{Job: "a/*", Run: "r", Everywhere: true, Cancel: wire.Gracefully, Reason: "enough"})
		requireError(p, mine.Done(), wire.Cancelled, "it was cancelled: enough")
		requireError(p, theirs.Done(), wire.Cancelled, "it was cancelled: enough")
		p.Sleep(5 * time.Second)
		var answer wire.JobAnswer
		require.NoError(p, json.Unmarshal(call.Reply.Body, &answer))
		require.Len(p, answer.Jobs, 2)
		require.Len(p, answer.Unanswered, 1)
		require.Contains(p, answer.Unanswered[0], "gone: ")
	})
}

func TestSecretsGoOnlyWithTheirOwnJob(t *testing.T) {
	onOneHostAndApart(t, func(p *pool) {
		a, b := p.add("a", 1), p.add("b", 1)
		job := work()
		job.Secrets = []wire.Secret{{Name: "TOKEN", Value: "opensesame"}}
		o := a.owner()
		refused := o.submit(job, 1)
		p.survey()
		requireError(p, refused.Done(), wire.NotFound, "b has no runner for the channel")

		r := b.runner("work")
		for _, order := range []wire.Job{job, work()} {
			j := o.submit(order, 2)
			p.survey()
			assigned := coretest.Read[*wire.Assign](r.Client)[0]
			require.ElementsMatch(p, order.Secrets, assigned.Secrets)
			attempt := &attempt{assigned.Attempt, r, 2, r.View(assigned.Parcels[0].Delivery, 2)}
			attempt.end(wire.Failed, wire.Errorf(wire.Rejected, "opensesame is wrong"))
			requireError(p, j.Done(), wire.Rejected, "failed it: *** is wrong")
		}
	})
}

func TestAQueryAboutARunThatIsGivenUpNamesTheSilentWorkers(t *testing.T) {
	apart(t, func(p *pool) {
		a := p.add("a", 1)
		p.add("answers", 1)
		silent, mute := p.add("silent", 1), p.add("mute", 1)
		silent.Stopped, mute.Stopped = true, true
		c := a.Client("operator")
		call := c.Call(&wire.JobQuery{Job: "a/*", Run: "r", Everywhere: true})
		c.Post(&wire.Cancel{ID: c.LastID})
		require.ErrorContains(p, call.Err(), ": mute, silent")
	})
}

func TestAWorkerOfTheFirstReleaseOwnsNoRun(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		p := &pool{Script: s}
		a, old := p.add("a", 1), (&pool{Script: s}).add("old", 1)
		s.LinkWith(a.Worker.Worker, old.Worker.Worker, func(w *coretest.Worker, hello *wire.PeerHello, out wire.Outbox) *core.Peer {
			hello.Version = wire.FirstVersion
			return w.PeerUp(hello, out, nil, nil)
		})
		job := work("missing")
		job.Run, job.Patience = "r", wire.Microseconds(time.Hour)
		old.owner().submit(job, 1) // its answer would show
		c := a.Client("operator")
		require.JSONEq(p, `{"jobs":[]}`, string(c.Call(&wire.JobQuery{Job: "a/*", Run: "r", Everywhere: true}).Reply.Body))
		require.ErrorContains(p, c.Call(&wire.JobQuery{Job: "old/*", Run: "r"}).Err(), "has no runs of jobs")
	})
}

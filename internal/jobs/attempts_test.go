package jobs_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestARequeuedJobIsQueuedAgain(t *testing.T) {
	onOneHostAndApart(t, func(p *pool) {
		a, b := p.add("a", 4), p.add("b", 1, "far")
		order := work("far")
		order.Attempts = 1
		j := a.owner().submit(order, 1)
		input := b.Client("consumer").Recv("work", 1)
		j.requireState(wire.JobRunning)

		input.End(wire.Requeue)
		status := j.requireState(wire.JobQueued)
		require.Equal(p, 1, status.Attempt)
		require.Empty(p, status.Runner)
		require.Equal(p, "it waits for a consumer of b/work", status.Reason)

		// Like any job that waits for a consumer, it moves to where there is one.
		waiting := p.add("c", 4, "far").Client("consumer").Call(&wire.Recv{Channel: "work"})
		p.Sleep(2 * time.Second)
		waiting.Expect(1).Close()
		j.requireState(wire.JobCompleted)
		require.Zero(p, b.Status().Jobs.Active)
	})
}

func TestAJobIsTriedElsewhereABoundedNumberOfTimes(t *testing.T) {
	onOneHostAndApart(t, func(p *pool) {
		a, b := p.add("a", 4), p.add("b", 4)
		first, second, o := a.runner("work"), b.runner("work"), a.owner()
		j := o.submit(work(), 1)
		require.Equal(p, "a", j.requireState(wire.JobRunning).Worker)
		first.Die()
		p.survey()
		second.take(1).finish()
		status := j.requireResult()
		require.Equal(p, []any{"b", 2}, []any{status.Worker, status.Attempt})

		runners := []*runner{a.runner("work"), a.runner("work"), second}
		poison := work()
		poison.Attempts = 2
		j = o.submit(poison, 2)
		deaths := 0
		for range 3 {
			for _, r := range runners {
				if len(coretest.Read[*wire.Assign](r.Client)) > 0 {
					r.Die()
					deaths++
				}
			}
			p.survey()
		}
		requireError(p, j.Done(), wire.Lost, "no attempts left, of 2", "went away")
		require.Equal(p, 2, deaths, "the third runner is spared")
	})
}

func TestAJobGoesWithItsClientAndItsOwner(t *testing.T) {
	onOneHostAndApart(t, func(p *pool) {
		a, b := p.add("a", 4), p.add("b", 4)
		r, o, watcher := b.runner("work"), a.owner(), a.owner()
		running, waiting := o.submit(work(), 1).requireState(wire.JobRunning), o.submit(work(), 2).status()
		begun := r.take(1)
		o.Post(&wire.Leave{})
		r.requireHalt(wire.Gracefully)
		require.Equal(p, wire.JobRunning, query(p, watcher.Client, running.ID, 0).State, "until its step ends")
		begun.end(wire.Interrupted, errors.New("as asked"))
		require.Equal(p, wire.JobCancelled, query(p, watcher.Client, running.ID, 0).State)
		waiting = query(p, watcher.Client, waiting.ID, 0)
		require.Equal(p, wire.JobCancelled, waiting.State)
		require.Empty(p, waiting.Worker)

		watcher.submit(work(), 3).requireState(wire.JobRunning)
		begun = r.take(3)
		a.Kill()
		r.requireHalt(wire.AtOnce)
		begun.end(wire.Interrupted, errors.New("as asked"))
		require.Zero(p, b.Status().Jobs.Active)
	})
}

func TestAHaltedJobKeepsItsPlaceUntilItsRunnerLetsGo(t *testing.T) {
	onOneHostAndApart(t, func(p *pool) {
		a, b := p.add("a", 4), p.add("b", 1)
		r, o := b.runner("work"), a.owner()
		halted, next := o.submit(work(), 1), o.submit(work(), 2)
		begun := r.take(1)
		require.Equal(p, wire.JobCancelled, query(p, o.Client, halted.status().ID, wire.AtOnce).State)
		require.ErrorIs(p, halted.Done(), wire.Cancelled)
		r.requireHalt(wire.AtOnce)
		p.survey()
		next.requireState(wire.JobPending)

		a.Churn()
		requireError(p, begun.sendResult(kib), wire.Cancelled, "has been given up")
		begun.end(wire.Completed, nil)
		p.survey()
		r.take(2).finish()
		next.requireResult()
		halted.requireState(wire.JobCancelled)
	})
}

func TestAHaltedInputLeavesItsChannel(t *testing.T) {
	onOneHostAndApart(t, func(p *pool) {
		a, b := p.add("a", 4), p.add("b", 4, "far")
		o, consumer := a.owner(), b.Client("consumer")
		taken, queued := o.submit(work("far"), 1), o.submit(work("far"), 2)
		input := consumer.Recv("work", 1)
		for _, j := range []*job{taken, queued} {
			query(p, o.Client, j.status().ID, wire.AtOnce)
			require.ErrorIs(p, j.Done(), wire.Cancelled)
		}
		require.Equal(p, 1, b.Status().Jobs.Active)
		input.Verify()
		input.End(wire.Requeue)
		require.Zero(p, b.Status().Jobs.Active)
	})
}

func TestADeadlineEndsAJobWhoseInputIsStillBeingPulled(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		p := &pool{Script: s, apart: true}
		a, b := p.add("a", 4), p.add("b", 4)
		r := b.runner("work")
		b.BeforePull = func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		}
		input := coretest.Pass("", 1, 20*kib)
		input.TTL = wire.Microseconds(time.Second)
		j := a.owner().submitPass(work(), 1, input)
		require.EqualValues(s, 20*kib, b.Status().Arena.UsedBytes)
		s.Sleep(time.Second)
		require.ErrorIs(s, j.Done(), wire.Expired)
		require.Empty(s, coretest.Read[*wire.Assign](r.Client))
		require.Zero(s, b.Status().Jobs.Active)
		s.RequireIdle()
	})
}

func TestADrainLetsAJobFinishAndSendsTheNextElsewhere(t *testing.T) {
	onOneHostAndApart(t, func(p *pool) {
		a, b, c := p.add("a", 4), p.add("b", 4), p.add("c", 4)
		leaving, o := b.runner("work"), a.owner()
		first := o.submit(work(), 1)
		staying := c.runner("work")
		b.Drain()
		_, others := b.Unfinished()
		require.Equal(p, 1, others)
		leaving.take(1).finish()
		require.Equal(p, "b", first.requireResult().Worker)

		second := o.submit(work(), 2)
		p.survey()
		staying.take(2).finish()
		require.Equal(p, 1, second.requireResult().Attempt)
	})
}

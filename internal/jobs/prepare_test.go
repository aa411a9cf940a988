package jobs_test

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// apart runs a script whose workers each have a host of their own.
func apart(t *testing.T, script func(p *pool)) {
	coretest.Run(t, func(s *coretest.Script) { script(&pool{Script: s, apart: true}) })
}

// putWeights publishes a file whose bytes follow from its number, and returns its hash.
func (w *worker) putWeights(number int, size int64) string {
	const format = `{"a":{"dtype":"U8","shape":[%d],"data_offsets":[0,%[1]d]},"__metadata__":{"number":"%d"}}`
	header := fmt.Sprintf(format, size, number)
	hash, _ := wire.HashWeights(context.Background(), header, [][]byte{coretest.Pattern(number, "a", size)})
	pass := coretest.Keyed(wire.WeightsPrefix+hash, number, size)
	pass.Metadata, _ = wire.EncodeMetadata(map[string]string{"number": strconv.Itoa(number), wire.WeightsHeader: header})
	w.Client("putter").Send(pass)
	return hash
}

func (w *worker) stallPulls() (resume func()) {
	stall, end := context.WithCancel(w.p.Context())
	w.BeforePull = func(ctx context.Context) error {
		select {
		case <-stall.Done():
		case <-ctx.Done():
		}
		return ctx.Err()
	}
	return func() {
		end()
		w.p.Settle()
	}
}

func (w *worker) setBudget(bytes int64) {
	w.weights.SetBudget(bytes)
	w.p.Settle()
}

func needing(hashes ...string) wire.Job {
	job := work()
	job.Demand.Weights = hashes
	return job
}

// steps lists a job's history, each entry as "NAME ATTEMPT WORKER OUTCOME".
func steps(status wire.JobStatus) (all []string) {
	for _, step := range status.History {
		all = append(all, fmt.Sprint(step.Name, " ", step.Attempt, " ", step.Worker, " ", step.Outcome))
	}
	return all
}

func TestAJobPrefersTheWorkerThatHasMostOfItsWeights(t *testing.T) {
	apart(t, func(p *pool) {
		a, b, c := p.add("a", 1), p.add("b", 1), p.add("c", 1)
		here, _, holder := a.runner("work"), b.runner("work"), c.runner("work")
		job := needing(b.putWeights(11, kib), c.putWeights(12, 8*kib))
		o := a.owner()
		first := o.submit(job, 1)
		attempt := holder.take(1)
		require.EqualValues(p, 1, c.Status().Cache.Pulls)

		require.Equal(p, "b", o.submit(job, 2).requireState(wire.JobRunning).Worker, "it does not wait for a full holder")
		o.submit(work(), 3)
		here.take(3).finish()
		attempt.finish()
		require.Equal(p, []string{"prepare 1 c completed"}, steps(first.requireResult()))
	})
}

func TestAJobBeginsOnlyOnceItsWeightsHaveCome(t *testing.T) {
	apart(t, func(p *pool) {
		a, b := p.add("a", 1), p.add("b", 1)
		r, resume := b.runner("work"), b.stallPulls()
		j := a.owner().submit(needing(a.putWeights(11, 20*kib)), 1)
		p.Sleep(3 * time.Second)
		status := j.requireState(wire.JobPreparing)
		require.Equal(p, wire.StepPrepare, status.Step.Name)
		require.Greater(p, status.Step.Total, uint64(20*kib))
		require.Equal(p, []string{"prepare 1 b "}, steps(status))
		require.Empty(p, coretest.Read[*wire.Assign](r.Client))

		resume()
		attempt := r.take(1)
		b.setBudget(0)
		p.Sleep(time.Second)
		require.Len(p, b.Status().Cache.Weights, 1, "they are kept during the attempt")
		attempt.finish()
		step := j.requireResult().History[0]
		require.Equal(p, 3*time.Second, step.Ended.Sub(step.Began))
		p.Sleep(time.Second)
		require.Empty(p, b.Status().Cache.Weights)
	})
}

func TestCancellingAJobEndsItsDownload(t *testing.T) {
	apart(t, func(p *pool) {
		a, b := p.add("a", 1), p.add("b", 1)
		b.runner("work")
		b.stallPulls()
		j := a.owner().submit(needing(a.putWeights(11, 20*kib)), 1)
		status := query(p, j.o.Client, j.requireState(wire.JobPreparing).ID, wire.Gracefully)
		require.Equal(p, []string{"prepare 1 b cancelled"}, steps(status))
		require.Empty(p, b.Status().Cache.Downloads)
		require.Zero(p, b.Status().Arena.UsedBytes)
		require.Zero(p, b.Status().Jobs.Active)
	})
}

func TestAFailedPreparationMovesTheJobAndCostsNoAttempt(t *testing.T) {
	apart(t, func(p *pool) {
		a, b, c, d := p.add("a", 1), p.add("b", 1), p.add("c", 1), p.add("d", 1)
		b.runner("work")
		c.runner("work")
		r := d.runner("work")
		b.setBudget(kib)
		c.stallPulls()
		job := needing(a.putWeights(11, 20*kib))
		job.Attempts = 1
		j := a.owner().submit(job, 1)
		p.survey()
		require.Equal(p, "c", j.requireState(wire.JobPreparing).Worker)
		c.Kill()
		p.survey()
		r.take(1).finish()
		status := j.requireResult()
		require.Equal(p, []string{"prepare 1 b failed", "prepare 1 c lost", "prepare 1 d completed"}, steps(status))
		require.Contains(p, status.History[0].Reason, "raise --cache")
		require.Equal(p, 2, status.Moves)
		require.Zero(p, a.Status().Jobs.Retries)
	})
}

func TestAJobThatNobodyCanPrepareFails(t *testing.T) {
	apart(t, func(p *pool) {
		a, b, c := p.add("a", 1), p.add("b", 1), p.add("c", 1)
		b.runner("work")
		c.runner("work")
		o := a.owner()
		missing := o.submit(needing(fmt.Sprintf("%064d", 7)), 1)
		p.survey()
		requireError(p, missing.Done(), wire.Unavailable, "b: it could not prepare the job: no worker has weights", "c: it could not")
		require.Equal(p, 2, missing.status().Moves)

		together := o.submit(needing(a.putWeights(11, 24*kib), a.putWeights(12, 24*kib)), 2)
		p.survey()
		requireError(p, together.Done(), wire.Unavailable, "together, and the cache of worker")
		require.False(p, b.Status().Cache.Weights[0].Held)
	})
}

func TestAJobWaitsForRoomInACacheButNotForEver(t *testing.T) {
	apart(t, func(p *pool) {
		a, b := p.add("a", 2), p.add("b", 2)
		first, second := b.runner("work"), b.runner("work")
		one, other := needing(a.putWeights(11, 24*kib)), needing(a.putWeights(12, 24*kib))
		o := a.owner()
		o.submit(one, 1)
		attempt := first.take(1)

		hopeless := o.submit(other, 2)
		p.Sleep(5 * time.Minute)
		requireError(p, hopeless.Done(), wire.Full, "10 preparations have failed")

		waiting := o.submit(other, 3)
		p.survey()
		require.Contains(p, query(p, o.Client, waiting.status().ID, 0).Reason, "could not prepare the job lately")
		attempt.finish()
		p.Sleep(5 * time.Second)
		first.take(3).finish()
		require.Equal(p, 1, waiting.requireResult().Attempt)
		require.Empty(p, coretest.Read[*wire.Assign](second.Client))
	})
}

func TestBorrowedWeightsAreKeptForTheAttempt(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		p := &pool{Script: s}
		a, b := p.add("a", 1), p.add("b", 1)
		r, hash := b.runner("work"), a.putWeights(11, 20*kib)
		j := a.owner().submit(needing(hash), 1)
		attempt := r.take(1)
		require.NoError(p, j.o.Call(&wire.Drop{Address: a.At(wire.WeightsPrefix + hash)}).Err())
		r.Call(&wire.Weights{Hash: hash}).Expect(11).Close()
		attempt.finish()
		j.requireResult()
		s.RequireIdle()
	})
}

func TestAWaitingJobIsPreparedAgainIfItsLenderDies(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		p := &pool{Script: s}
		a, lender := p.add("a", 1, "here"), p.add("lender", 1)
		job := needing(lender.putWeights(11, 20*kib))
		job.Demand.Labels = [][]string{{"here"}}
		j := a.owner().submit(job, 1)
		p.survey()
		j.requireState(wire.JobQueued)

		far := (&pool{Script: s}).add("far", 1)
		remotetest.Link(s, a.Worker, far.Worker)
		far.putWeights(11, 20*kib)
		lender.Kill()
		p.survey()
		require.Equal(p, []string{"prepare 1 a completed", "prepare 2 a completed"}, steps(j.requireState(wire.JobQueued)))
		require.Equal(p, "far", a.Status().Cache.Weights[0].From)
	})
}

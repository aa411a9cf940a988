package e2e

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func echo(_ context.Context, job *client.Assignment) error {
	job.SetResult(job.Input.Tensors(), job.Input.Metadata())
	return nil
}

func TestAJobThatNeverReachedItsRunnerLosesNoAttempt(t *testing.T) {
	t.Parallel()
	for _, way := range []string{"context", "Close"} {
		t.Run(way, func(t *testing.T) {
			a := newHost(t).worker("a")
			owner, c := a.dial("owner"), a.dial("runner")
			ctx, stop := context.WithCancel(soon(t))
			defer stop()
			begun := make(chan struct{}, 2)
			block := func(ctx context.Context, _ *client.Assignment) error {
				begun <- struct{}{}
				<-ctx.Done()
				return ctx.Err()
			}
			served := background(t, func() error {
				return c.ServeJobs(ctx, client.JobRunner{Channel: "work", Concurrency: 2, Handle: block})
			})
			a.await("has the runner", func(s *client.Status) bool { return len(s.Runners) == 1 })
			job := work(1, "")
			job.Attempts = 1
			first := startJob(t, owner, job)
			<-begun

			// The worker gives the runner a second job before it reads that the runner has stopped.
			a.pause()
			var second *client.JobRun
			submitted := background(t, func() (err error) { second, err = owner.SubmitJob(soon(t), job); return err })
			time.Sleep(moment)
			if way == "Close" {
				require.NoError(t, c.Close())
			} else {
				stop()
			}
			require.Error(t, served())
			a.resume()
			require.NoError(t, submitted())

			_, err := first.Wait(soon(t))
			require.ErrorIs(t, err, client.ErrLost, "an attempt that had begun counts")
			serveWith(t, a, echo)
			_, err = second.Wait(soon(t))
			require.NoError(t, err)
		})
	}
}

func TestCallsKeepTheirDeadlinesAgainstAStoppedWorker(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	c := a.dial("caller")
	a.pause()
	defer a.resume()
	dial := func(ctx context.Context, wait time.Duration) error {
		_, err := client.Dialer{Dir: h.dir, Wait: wait}.Dial(ctx, "a")
		return err
	}
	submitJob := func(ctx context.Context, timeout time.Duration) error {
		job := work(1, "")
		job.Timeout, job.NoWait = timeout, true
		_, err := c.SubmitJob(ctx, job)
		return err
	}
	long, short := within(t, 10*time.Second), within(t, moment)
	byContext := []func() error{
		background(t, func() error { return dial(short, waitLimit) }),
		background(t, func() error { return submitJob(short, 0) }),
	}
	byWait := background(t, func() error { return dial(long, moment) })
	byTimeout := background(t, func() error { return submitJob(long, moment) })
	for _, wait := range byContext {
		assert.ErrorIs(t, wait(), context.DeadlineExceeded)
	}
	assert.ErrorIs(t, byWait(), client.ErrUnavailable)
	assert.ErrorIs(t, byTimeout(), client.ErrExpired)
	assert.NoError(t, long.Err())
}

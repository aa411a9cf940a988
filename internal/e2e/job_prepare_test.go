package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	poolstate "github.com/tensorferry/tensorferry/internal/pool/state"
)

// task waits until the pool's record of a job passes a check.
func (p *pool) task(id string, check func(*poolstate.Task) bool) (task poolstate.Task) {
	p.t.Helper()
	eventually(p.t, "the pool's record of job "+id+" has moved on", func() (bool, any) {
		var tasks []poolstate.Task
		require.NoError(p.t, json.Unmarshal([]byte(p.run("job status --state state --json")), &tasks))
		for _, task = range tasks {
			if task.ID == id {
				return check(&task), task
			}
		}
		return false, tasks
	})
	return task
}

func TestAJobIsPreparedAndThenRun(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b, c := p.join("a"), p.join("b", "--cache", "1MiB"), p.join("c", "--arena", "8MiB", "--cache", "4MiB")
	connectPeers(a, b, c)
	b.jobRunner("work 8")
	c.jobRunner("work 3")
	a.host.writeTensors("model", message("", 1, 2*mib).Tensors...)
	hash := strings.TrimSpace(a.host.run("put model --worker a --cache"))
	conn := a.dial("submitter")
	job := work(1, "weights")
	job.Weights, job.Attempts = []string{hash}, 1

	a.host.writeTensors("in", job.Tensors...)
	a.host.start("job submit in --worker a --channel work --wait --weights "+sha(nil)).exits(1).complains("b: it could not prepare", "c: it could not prepare", "no worker has weights")

	// Worker b has most room for jobs, and too small a cache.
	run := startJob(t, conn, job)
	metadata, err := outcome(soon(t), run, job)
	require.NoError(t, err)
	require.Equal(t, []string{"c", "1", hash}, []string{metadata["worker"], metadata["attempt"], metadata["sha256"]})
	shown := a.host.run("job status " + run.ID)
	require.Regexp(t, `prepare +1 +b .* failed: .*raise --cache\nprepare +1 +c .* completed\n`, shown)
	saga := p.task(run.ID, func(t *poolstate.Task) bool { return t.Over() && len(t.Saga) == 3 && t.Saga[2].Outcome != "" }).Saga
	require.Equal(t, "b failed, c completed", fmt.Sprint(saga[1].Worker, " ", saga[1].Outcome, ", ", saga[2].Worker, " ", saga[2].Outcome))

	// Now c has the weights, so it is preferred.
	id := strings.TrimSpace(a.host.run("job submit in --worker a --channel work --wait --weights " + hash))
	status := awaitJob(t, conn, id, inState("completed"))
	require.Equal(t, "c", status.Worker)
	require.Zero(t, status.Moves)
	require.EqualValues(t, 1, c.status().Cache.Pulls)

	a.host.start("job submit in --worker a --channel work --weights 5e").exits(2).complains("is not a SHA-256")
}

func TestAJobNeverRunsWithCorruptWeights(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b := p.join("a"), p.join("b")
	connectPeers(a, b)
	b.jobRunner("work 1")
	model := message("", 1, mib).Tensors
	a.host.writeTensors("model", model...)
	job := work(2, "weights")
	job.Weights = []string{strings.TrimSpace(a.host.run("put model --worker a --cache"))}
	a.corrupt(model[0].Data)
	failure(t, a.dial("submitter"), job, client.ErrUnavailable, "could not prepare", "corrupt")
}

func TestARunIsListedAndCancelledTogether(t *testing.T) {
	onOneHostAndInAPool(t, func(t *testing.T, add func(string, ...string) *worker) {
		a, b := add("a"), add("b")
		b.jobRunner("work 3")
		start := func(owner *worker, run, do string, labels ...string) *client.JobRun {
			job := work(1, do, labels...)
			job.Run, job.Patience = run, waitLimit
			return startJob(t, owner.dial("submitter"), job)
		}
		conn := a.dial("operator")
		ended := start(a, "sweep", "fail")
		awaitJob(t, conn, ended.ID, inState("failed"))
		running, waiting, theirs := start(a, "sweep", "step"), start(a, "sweep", "", "missing"), start(b, "sweep", "step")
		other := start(b, "other", "step")
		for _, run := range []*client.JobRun{running, theirs, other} {
			awaitJob(t, conn, run.ID, func(s *client.JobStatus) bool { return s.InStep() })
		}

		jobs, err := client.FindJobs(soon(t), conn, client.JobFilter{Run: "sweep"})
		require.NoError(t, err)
		require.Len(t, jobs, 4)
		require.Equal(t, []string{ended.ID, theirs.ID}, []string{jobs[0].ID, jobs[3].ID})
		require.Equal(t, 4, strings.Count(a.host.run("job status --run sweep"), "channel work"))
		require.Equal(t, 1, strings.Count(b.host.run("job status --run sweep --worker b"), "channel work"))

		printed := a.host.run("job cancel --run sweep --reason", "wrong data")
		require.Equal(t, 3, strings.Count(printed, "\n"))
		for _, run := range []*client.JobRun{running, waiting, theirs} {
			require.Contains(t, printed, run.ID+" cancelled\n")
			_, err := run.Wait(soon(t))
			require.ErrorIs(t, err, client.ErrCancelled)
			require.ErrorContains(t, err, "it was cancelled: wrong data")
		}
		require.Regexp(t, `denoise +1 +b .* cancelled: it was cancelled: wrong data`, a.host.run("job status "+theirs.ID))
		require.Equal(t, "cleaning up\n", a.host.run("job logs --step denoise --stream stdout "+theirs.ID))
		require.Empty(t, a.host.run("job logs --stream stderr "+theirs.ID))
		require.Empty(t, a.host.run("job cancel --run sweep"))
		a.host.start("job cancel --run swep").exits(1).complains(`no job of run "swep"`)

		jobs, err = client.CancelJobs(soon(t), conn, client.JobFilter{ID: other.ID}, client.Cancellation{Force: true, Reason: "its turn"})
		require.NoError(t, err)
		require.Equal(t, "it was cancelled: its turn", jobs[0].Reason)
	})
}

func TestARunNamesTheWorkersThatItMayLack(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b := p.join("a"), p.join("b")
	job := work(1, "", "missing")
	job.Run, job.Patience = "sweep", waitLimit
	conn := a.dial("submitter")
	mine := startJob(t, conn, job)
	p.task(mine.ID, func(*poolstate.Task) bool { return true })
	b.kill()
	p.awaitWorkers("a=available", "b=lost")

	eventually(t, "a knows that b is lost", func() (bool, any) {
		jobs, err := client.FindJobs(soon(t), conn, client.JobFilter{Run: "sweep"})
		require.ErrorIs(t, err, client.ErrUnavailable)
		require.Len(t, jobs, 1)
		return strings.Contains(err.Error(), "b: the pool has lost it"), err
	})
	p.start("job status --state state --run sweep").exits(0).complains("the pool has lost worker b")
	p.start("job cancel --state state --run sweep").exits(1).complains("cancelled 1 of the run's jobs", "b: the pool has lost it")
	_, err := mine.Wait(soon(t))
	require.ErrorIs(t, err, client.ErrCancelled)

	p.coordinator.kill()
	a.kill()
	a.host.member("a", "").status()
	a.host.start("job status --run sweep").exits(1).complains("has not reached a coordinator since it started")
}

func TestAJobPrefersTheHostThatHasItsWeights(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b, c := p.join("a"), p.join("b"), p.join("c")
	c.host.member("lender", p.token("")).status()
	p.awaitWorkers("a=available", "b=available", "c=available", "lender=available")
	b.jobRunner("work 8")
	c.jobRunner("work 1")
	c.host.writeTensors("model", message("", 1, mib).Tensors...)
	job := work(1, "")
	job.Weights = []string{strings.TrimSpace(c.host.run("put model --worker lender --cache"))}
	conn := a.dial("submitter")
	eventually(t, "a has had every worker's advert", func() (bool, any) {
		unmatched := work(1, "", "missing")
		_, err := outcome(soon(t), startJob(t, conn, unmatched), unmatched)
		return strings.Contains(err.Error(), "lender has [") && strings.Count(err.Error(), "has runners") == 2, err
	})

	metadata, err := outcome(soon(t), startJob(t, conn, job), job)
	require.NoError(t, err)
	require.Equal(t, "c", metadata["worker"])
	require.Zero(t, c.status().Cache.Pulls)
	require.EqualValues(t, 1, c.status().Cache.Borrows)
}

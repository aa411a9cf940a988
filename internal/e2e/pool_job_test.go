package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	poolstate "github.com/tensorferry/tensorferry/internal/pool/state"
)

func (p *pool) awaitTask(id, state string) (task poolstate.Task) {
	p.t.Helper()
	eventually(p.t, "the pool has job "+id+" "+state, func() (bool, any) {
		var tasks []poolstate.Task
		require.NoError(p.t, json.Unmarshal([]byte(p.run("job status --state state --json")), &tasks))
		if i := slices.IndexFunc(tasks, func(t poolstate.Task) bool { return t.ID == id }); i >= 0 {
			task = tasks[i]
		}
		return task.State == state && len(task.Saga) == 2, tasks
	})
	return task
}

func TestAnOutcomeSurvivesItsCoordinatorAndItsOwner(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b := p.join("a"), p.join("b")
	b.jobRunner("work 2")
	conn := a.dial("submitter")
	run := func(job client.Job) string {
		job.Patience = waitLimit
		run := startJob(t, conn, job)
		result, _ := run.Wait(soon(t))
		if result != nil {
			require.NoError(t, result.Close())
		}
		return run.ID
	}
	before := run(work(1, ""))
	require.Equal(t, "b", p.awaitTask(before, "completed").Saga[1].Worker)

	p.coordinator.kill()
	during, failed := run(work(2, "")), run(work(3, "fail"))
	require.Equal(t, 2, a.status().Jobs.Unrecorded)
	p.startCoordinator()
	a.await("has had its outcomes acknowledged", func(s *client.Status) bool { return s.Jobs.Unrecorded == 0 })
	orphan := startJob(t, conn, work(4, "block")).ID
	p.awaitTask(orphan, "running")
	require.Contains(t, b.host.run("job status "+orphan), "running", "through a worker of another host")

	a.kill()
	p.coordinator.kill()
	p.startCoordinator()
	a.host.member("a", "").status()
	p.awaitTask(before, "completed")
	p.awaitTask(during, "completed")
	require.Contains(t, p.run("job status --state state "+failed), "as asked")
	require.Contains(t, p.awaitTask(orphan, "failed").Reason, "its owner went away")
	require.Contains(t, p.run("cluster status --state state"), "jobs: 2 completed, 2 failed")
	p.start("job status --state state a/nonsense").exits(1).complains("no record")
}

func TestThePoolShowsARunnerThatWaitsForItsWeights(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, far := p.join("a"), p.another()
	a.host.writeTensors("model", message("", 1, 2*mib).Tensors...)
	hash := strings.TrimSpace(a.host.run("put model --worker a --cache"))
	far.configure("max: 1", fmt.Sprintf("WEIGHTS: %q", hash))
	b := far.member("b", p.token(""), "--config", "worker.yaml", "--arena", "4MiB", "--cache", "4MiB")
	shows := func(status string) {
		p.await("shows a runner that is "+status, func(s poolStatus) bool { return len(s.Runners) == 1 && s.Runners[0].Status == status })
	}
	shows("spare")

	send(t, b.dial("filler"), keyed("filler", 1, 3*mib)) // the download waits for room
	job := work(3, "", "model")
	job.Patience = waitLimit
	run := startJob(t, a.dial("submitter"), job)
	b.await("knows the size", func(s *client.Status) bool { return s.Runners[0].TotalBytes >= 2*mib })
	shows("downloading")
	require.Regexp(t, `echo#1 +b +downloading, \d+ B of 2`, p.run("cluster status --state state"))
	far.run("drop b/filler")
	_, err := outcome(soon(t), run, job)
	require.NoError(t, err)
	shows("running")
}

func TestAGraphIsPlacedOnAConfiguredRunnerByItsLabels(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, far := p.join("a"), p.another()
	far.write("b.yaml", fmt.Appendf(nil, "runners: [{name: other, nodes: seed, labels: v1, command: 'exit 1'}, {name: stage, nodes: seed, labels: v2, command: [%q]}]", self(t)))
	b := far.member("b", p.token(""), "--config", "b.yaml")
	a.host.write("graph.yaml", []byte(strings.Replace(doublingGraph, "workers: [b]", "labels: [v2]", 1)))
	a.host.run("graph deploy graph.yaml --worker a --wait")
	b.awaitRunners("other=spare", "stage#1=running")
	a.host.writeTensors("in", numbers("x", []int64{1}, 7))
	a.host.run("job submit in --worker a --graph twice -o out")
	require.Len(t, a.host.readTensors("out"), 2)
}

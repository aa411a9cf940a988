package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

// configure writes a configuration whose runner "echo" is the test binary, with further keys.
func (h *host) configure(keys string, env ...string) {
	env = append(env, jobsVariable+": '-'")
	h.write("worker.yaml", fmt.Appendf(nil, "runners:\n  - {name: echo, channel: work, labels: model, command: [%q], env: {%s}, %s}\n", self(h.t), strings.Join(env, ", "), keys))
}

func awaitEnd(t *testing.T, pid string) {
	number, err := strconv.Atoi(pid)
	require.NoError(t, err)
	awaitGone(t, number)
}

func TestRunnersStartOnDemandAndStopWhenIdle(t *testing.T) {
	h := newHost(t)
	h.configure("max: 2, concurrency: 2, idle: 300ms")
	a, b := h.worker("a"), h.worker("b", "--config", "worker.yaml")
	b.awaitRunners("echo=spare")
	conn := a.dial("submitter")
	var runs []*client.JobRun
	job := work(1, "await", "model")
	job.Metadata["file"] = h.path("go")
	for count := 1; count <= 5; count++ {
		runs = append(runs, startJob(t, conn, job))
		if count == 2 {
			awaitJob(t, conn, runs[1].ID, inState("running"))
			b.awaitRunners("echo#1=running")
		}
	}
	b.awaitRunners("echo#1=running", "echo#2=running")
	awaitJob(t, conn, runs[4].ID, func(s *client.JobStatus) bool { return strings.Contains(s.Reason, "all are full") })
	h.write("go", nil)
	pids := make(map[string]bool)
	for _, run := range runs {
		metadata, err := outcome(soon(t), run, job)
		require.NoError(t, err)
		pids[metadata["pid"]] = true
	}
	require.Len(t, pids, 2)
	b.awaitRunners("echo=spare")
	for pid := range pids {
		awaitEnd(t, pid)
	}
	awaitEmpty(a, b)

	pid := complete(t, conn, work(2, "", "model"))["pid"]
	b.kill()
	awaitEnd(t, pid)
}

func TestARunnerThatDiesOrHangsIsReplaced(t *testing.T) {
	h := newHost(t)
	h.configure("min: 1, concurrency: 2")
	a := h.worker("a", "--config", "worker.yaml")
	a.awaitRunners("echo#1=running")
	conn := a.dial("submitter")
	failure(t, conn, work(1, "die"), client.ErrLost, "no attempts left, of 3")
	pid := complete(t, conn, work(2, ""))["pid"]
	// A process that dies before the worker has probed it is followed by a runner of a new name.
	a.await("has one runner again", func(s *client.Status) bool {
		return len(s.Runners) == 1 && s.Runners[0].Status == "running" && (s.Runners[0].Name != "echo#1" || s.Runners[0].Restarts == 3)
	})
	eventually(t, "each death has been logged", func() (bool, any) {
		return strings.Count(a.stderr.String(), "exit status 7, after it said: dying as asked") == 3, a.stderr.String()
	})

	hung := startJob(t, conn, work(3, "hang"))
	awaitJob(t, conn, hung.ID, inState("running"))
	bystander := work(4, "await")
	bystander.Attempts, bystander.Metadata["file"] = 1, h.path("go")
	run := startJob(t, conn, bystander)
	_, err := conn.CancelJob(soon(t), hung.ID, true)
	require.NoError(t, err)
	awaitEnd(t, pid)
	h.write("go", nil)
	_, err = outcome(soon(t), run, bystander)
	require.NoError(t, err)
	awaitEmpty(a)
}

func TestARunnerThatCannotStartSaysWhyAndItsJobsGoElsewhere(t *testing.T) {
	h := newHost(t)
	h.write("worker.yaml", fmt.Appendf(nil, `
runners:
  - {name: absent, channel: work, labels: [absent], command: [./no-such-program]}
  - {name: broken, channel: work, labels: [broken], command: "echo out of memory >&2; exit 9"}
  - {name: confused, channel: work, labels: [confused], command: [%q], env: {%s: other 1}}
`, self(t), jobsVariable))
	a, b := h.worker("a", "--config", "worker.yaml"), h.worker("b")
	conn := a.dial("submitter")
	failure(t, conn, work(1, "", "absent"), client.ErrUnavailable, "all refused", "no-such-program")
	failure(t, conn, work(2, "", "broken"), client.ErrUnavailable, "exit status 9, after it said: out of memory")
	failure(t, conn, work(3, "", "confused"), client.ErrUnavailable, `it serves channel "other"`)
	a.awaitRunners("absent=rejected", "broken=failed", "confused=rejected")
	require.Contains(t, h.run("status --worker a"), "failed: exit status 9")
	b.jobRunner("work 1 broken")
	require.Equal(t, "b", complete(t, conn, work(4, "", "broken"))["worker"])
	awaitEmpty(a, b)
}

func TestAReloadChangesRunnersAndLabelsWithoutLosingAJob(t *testing.T) {
	h := newHost(t)
	h.configure("max: 1", "MARK: old")
	a := h.worker("a", "--config", "worker.yaml")
	conn := a.dial("submitter")
	job := work(1, "await")
	job.Metadata["file"] = h.path("go")
	run := startJob(t, conn, job)
	awaitJob(t, conn, run.ID, inState("running"))

	h.configure("max: 1", "MARK: new")
	h.write("worker.yaml", append(h.read("worker.yaml"), "label: fresh\n"...))
	require.Equal(t, "a: changed label, runners\n", h.run("reload"))
	later := work(2, "", "fresh")
	next := startJob(t, conn, later)
	h.write("go", nil)
	before, err := outcome(soon(t), run, job)
	require.NoError(t, err)
	after, err := outcome(soon(t), next, later)
	require.NoError(t, err)
	require.Equal(t, []string{"old", "1", "new"}, []string{before["mark"], before["attempt"], after["mark"]})
	awaitEnd(t, before["pid"])

	h.configure("max: 1, min: 2")
	h.start("reload").exits(1).complains(`worker.yaml:2: runner "echo"`)
	h.configure("lables: x")
	h.start("reload").exits(1).complains(`did you mean "labels"`)
	a.awaitRunners("echo#2=running")
}

func TestAJobLeavesARunnerThatIsBrokenOrSlowForOneThatWorks(t *testing.T) {
	h := newHost(t)
	h.configure("max: 1")
	h.write("worker.yaml", append(h.read("worker.yaml"), `
  - {name: broken, channel: work, labels: model, max: 2, command: exit 9}
  - {name: slow, channel: work, labels: other, command: sleep 60}
  - {name: stuck, channel: work, labels: stuck, command: sleep 60, start-timeout: 200ms}
`...))
	a, b := h.worker("a", "--config", "worker.yaml"), h.worker("b")
	b.jobRunner("work 1 other")
	conn := a.dial("submitter")
	require.Equal(t, "a", complete(t, conn, work(1, "", "model"))["worker"])
	require.Equal(t, "b", complete(t, conn, work(2, "", "other"))["worker"])
	failure(t, conn, work(3, "", "stuck"), client.ErrUnavailable, "start-timeout of 200ms")
	awaitEmpty(a, b)
}

package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func TestAThousandJobsEndOnceWhileOneWorkerIsKilledAndOneDrains(t *testing.T) {
	onOneHostAndInAPool(t, func(t *testing.T, add func(string, ...string) *worker) {
		const jobs = 1000
		a, b, c := add("a"), add("b"), add("c")
		for _, w := range []*worker{a, b, c} {
			w.jobRunner("work 4 model")
		}
		conn := a.dial("submitter")
		var next, ended atomic.Int32
		var mu sync.Mutex
		outcomes, ranOn := make(map[string]int), make(map[string]int)
		var submitters sync.WaitGroup
		for range 64 {
			submitters.Go(func() {
				for number := int(next.Add(1)); number <= jobs; number = int(next.Add(1)) {
					job := work(number, "nap", "model")
					job.Watch = func(s *client.JobStatus, _ []client.LogLine) {
						mu.Lock()
						defer mu.Unlock()
						if s.Over() {
							outcomes[s.ID]++
							ranOn[s.Worker]++
						}
					}
					run, err := conn.SubmitJob(soon(t), job)
					if err == nil {
						_, err = outcome(soon(t), run, job)
					}
					assert.NoError(t, err)
					ended.Add(1)
				}
			})
		}
		defer submitters.Wait()
		reach := func(count int32) {
			eventually(t, "jobs have ended", func() (bool, any) { return ended.Load() >= count, ended.Load() })
		}
		reach(200)
		for lost := false; !lost; { // it must die with a job
			b.pause()
			time.Sleep(10 * time.Millisecond)
			all, err := conn.Jobs(soon(t), "a")
			require.NoError(t, err)
			lost = slices.ContainsFunc(all, func(s client.JobStatus) bool { return s.Worker == "b" && !s.Over() })
			if !lost {
				b.resume()
				time.Sleep(time.Millisecond)
				require.Less(t, ended.Load(), int32(jobs))
			}
		}
		b.kill()
		reach(400)
		c.host.run("drain --worker c")
		c.exits(0)
		submitters.Wait()

		require.Len(t, outcomes, jobs)
		for id, count := range outcomes {
			require.Equal(t, 1, count, id)
		}
		require.Len(t, ranOn, 3)
		totals := a.status().Jobs
		require.Equal(t, []int{jobs, 0, 0, 0}, []int{int(totals.Completed), int(totals.Failed + totals.Cancelled), totals.Pending, totals.Placed})
		require.NotZero(t, totals.Retries)
		awaitEmpty(a)
	})
}

func TestJobsFindTheirLabelsOrSayWhyNot(t *testing.T) {
	onOneHostAndInAPool(t, func(t *testing.T, add func(string, ...string) *worker) {
		a, b, c := add("a"), add("b", "--label", "fast"), add("c", "--mandatory-label", "eu", "--max-jobs", "1")
		b.jobRunner("work 1 small")
		private := b.jobRunner("work 1 big private!")
		c.jobRunner("work 8 small")
		conn := a.dial("submitter")

		require.Equal(t, "b", complete(t, conn, work(1, "", "small"))["worker"])
		require.Equal(t, "c", complete(t, conn, work(2, "", "small", "eu", "cpu"))["worker"])
		require.Equal(t, fmt.Sprint(private.pid()), complete(t, conn, work(3, "", "private", "fast"))["pid"])
		either := work(4, "")
		either.Labels, either.Exclude = [][]string{{"small"}, {"eu"}}, []string{"fast"}
		require.Equal(t, "c", complete(t, conn, either)["worker"])
		failure(t, conn, work(5, "", "big"), client.ErrNotFound, "nothing matches", "b has runners with [cpu,fast,small] and [big,cpu,fast,private!]")
		failure(t, conn, work(6, "fail", "small"), client.ErrRejected, `on worker "b"`, "as asked")

		blocker := startJob(t, conn, work(7, "block", "eu"))
		awaitJob(t, conn, blocker.ID, inState("running"))
		noWait, late := work(8, "", "eu"), work(9, "", "eu")
		noWait.NoWait, late.Timeout = true, 100*time.Millisecond
		failure(t, conn, noWait, client.ErrFull, "all are full")
		failure(t, conn, late, client.ErrFull, "for 100ms, all are full")

		draining := c.host.start("drain --worker c")
		c.await("drains", func(s *client.Status) bool { return s.State == "draining" })
		failure(t, conn, work(10, "", "eu"), client.ErrUnavailable, "all refused", "c: it is draining")
		draining.keepsRunning()
		status, err := b.dial("operator").CancelJob(soon(t), blocker.ID, true)
		require.NoError(t, err)
		require.Equal(t, "cancelled", status.State)
		_, err = blocker.Wait(soon(t))
		require.ErrorIs(t, err, client.ErrCancelled)
		draining.exits(0)
		awaitEmpty(a, b)
	})
}

func TestLogLinesComeInBatchesAndBeforeTheResult(t *testing.T) {
	onEveryPath(t, func(t *testing.T, from, to *worker) {
		to.jobRunner("work 1")
		job := work(1, "talk")
		var lines []string
		batches := 0
		job.Patience, job.Watch = waitLimit, func(_ *client.JobStatus, batch []client.LogLine) {
			batches++
			for _, line := range batch {
				lines = append(lines, line.Text)
			}
		}
		complete(t, from.dial("submitter"), job)
		require.Len(t, lines, 1000)
		require.Equal(t, []string{"línea 0", "línea 999"}, []string{lines[0], lines[999]})
		require.Less(t, batches, 200)
	})
}

func (h *host) writeTensors(name string, tensors ...tensor.Tensor) {
	var file bytes.Buffer
	require.NoError(h.t, tensor.WriteSafetensors(&file, tensors, nil))
	h.write(name, file.Bytes())
}

func (h *host) readTensors(name string) []tensor.Tensor {
	file, err := tensor.Open(h.path(name))
	require.NoError(h.t, err)
	h.t.Cleanup(func() { _ = file.Close() })
	return file.Tensors
}

func TestJobCommands(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b", "--label", "fast")
	b.jobRunner("work 2")
	input := message("", 1, 64).Tensors
	h.writeTensors("in", input...)
	submit := func(flags string) string {
		return strings.TrimSpace(h.run("job submit in --worker a --channel work " + flags))
	}
	conn := a.dial("watcher")

	h.start("job submit in --worker a --channel work --or slow --or fast,cpu --metadata do=talk -o out").exits(0).complains("línea 999\n")
	require.Equal(t, inverted(input), h.readTensors("out"))
	status := awaitJob(t, conn, submit("--keep 1m"), inState("completed"))
	h.run("get --worker a -o kept --key " + status.Result)
	require.Equal(t, inverted(input), h.readTensors("kept"))
	h.run("drop " + status.Result)

	id := submit("--metadata do=step")
	awaitJob(t, conn, id, func(s *client.JobStatus) bool { return s.Step.Done > 1 })
	require.NoError(t, json.Unmarshal([]byte(h.run("job status --json "+id)), &status))
	require.Equal(t, []any{"running", "b", "denoise", uint64(1), uint64(4)}, []any{status.State, status.Worker, status.Step.Name, status.Progress.Done, status.Progress.Total})
	require.Regexp(t, `progress +1/4\nstep +denoise \d+`, h.run("job status --worker b "+id))
	require.Regexp(t, `work +1/2 +- +running`, h.run("status --worker b"))
	follower := h.start("job logs --follow " + id)
	follower.stdout.await(t, "stepping")
	require.Equal(t, id+" cancelled\n", h.run("job cancel "+id))
	require.Equal(t, "stepping\ncleaning up\n", follower.exits(0).stdout.String())

	id = submit("--metadata do=block")
	awaitJob(t, conn, id, inState("running"))
	h.start("job cancel --timeout 200ms " + id).exits(1).complains("--force")
	require.Equal(t, id+" cancelled\n", h.run("job cancel --force "+id))
	require.ErrorIs(t, awaitJob(t, conn, submit("--metadata do=block --deadline 300ms"), inState("failed")).Err(), client.ErrExpired)
	require.Len(t, strings.Split(strings.TrimSpace(h.run("job status --worker a")), "\n"), 6)

	h.start("job submit in --worker a --channel work --wait --timeout 1s --metadata do=step").exits(1).complains("timed out", "asked to stop")
	h.start("job submit in --worker a --channel work --exclude fast --timeout 1s").exits(1).complains("nothing matches")
	h.start("job submit in --worker a --channel work --metadata do=fail --wait").exits(1).complains("as asked")
	h.start("job status a/nonsense").exits(1).complains("no job")
	h.start("job logs nonsense").exits(2)
	h.start("job submit in --worker a --channel work --label=").exits(2).complains("label name is empty")
	awaitEmpty(a, b)
}

func TestAJobReachesAPlainConsumer(t *testing.T) {
	h := newHost(t)
	a, b, c := h.worker("a"), h.worker("b", "--label", "fast"), h.worker("c", "--label", "fast")
	input := message("", 1, 64).Tensors
	h.writeTensors("in", input...)
	conn := a.dial("watcher")
	// It waits at the first that matches, and moves when another has a consumer.
	for _, consumer := range []string{"b", "c"} {
		id := strings.TrimSpace(h.run("job submit in --worker a --channel inbox --label fast"))
		require.Equal(t, `it waits for a consumer of b/inbox`, awaitJob(t, conn, id, inState("queued")).Reason)
		h.run("get --channel inbox -o out --worker " + consumer)
		require.Equal(t, input, h.readTensors("out"))
		require.Equal(t, consumer, awaitJob(t, conn, id, inState("completed")).Worker)
	}

	job := work(2, "")
	run := startJob(t, conn, job)
	require.Equal(t, "a", awaitJob(t, conn, run.ID, inState("queued")).Worker)
	c.jobRunner("work 1")
	_, err := outcome(soon(t), run, job)
	require.NoError(t, err)
	awaitEmpty(a, b, c)
}

const doublingGraph = `
name: twice
inputs: [x]
walks:
  only: [{node: seed, inputs: [x], outputs: {n: client, key: client}}]
placement: [{nodes: [seed], workers: [b]}]
`

func TestAJobRunsOnAGraphWhoseRunnerTheWorkerStarts(t *testing.T) {
	h := newHost(t)
	h.write("b.yaml", fmt.Appendf(nil, "runners: [{name: stage, nodes: [seed], command: [%q]}]", self(t)))
	h.write("graph.yaml", []byte(doublingGraph))
	h.writeTensors("in", numbers("x", []int64{1}, 7))
	a, b := h.worker("a"), h.worker("b", "--config", "b.yaml")
	b.awaitRunners("stage=spare")
	h.start("job submit in --worker a --graph twice --timeout 400ms").exits(1).complains("nothing matches", "b has no such graph")
	h.run("graph deploy graph.yaml --wait")
	b.awaitRunners("stage#1=running")
	h.run("job submit in --worker a --graph twice -o out")
	got := make(map[string]int64)
	for _, output := range h.readTensors("out") {
		got[output.Name] = valuesOf(output)[0]
	}
	require.Equal(t, map[string]int64{"n": 7, "key": 7000}, got)
	h.run("graph remove twice")
	b.awaitRunners("stage=spare")
	awaitEmpty(a, b)
}

package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// jobsVariable makes the test binary a runner of jobs. It has "CHANNEL CONCURRENCY LABEL...",
// where "!" marks a mandatory label, or "-" for a runner that the worker configures.
const jobsVariable = "TENSORFERRY_TEST_JOBS"

// serveJobs inverts the bytes of each job, after doing what its metadata says.
func serveJobs(words []string) int {
	runner := client.JobRunner{Handle: runJob}
	if len(words) > 1 {
		runner.Channel = words[0]
		runner.Concurrency, _ = strconv.Atoi(words[1])
		for _, word := range words[2:] {
			if label, mandatory := strings.CutSuffix(word, "!"); mandatory {
				runner.MandatoryLabels = append(runner.MandatoryLabels, label)
			} else {
				runner.Labels = append(runner.Labels, label)
			}
		}
	}
	c, err := client.Dialer{Wait: waitLimit}.Dial(context.Background(), os.Getenv("TENSORFERRY_WORKER"))
	if hash := os.Getenv("WEIGHTS"); err == nil && hash != "" {
		_, err = c.Weights(context.Background(), hash)
	}
	if err == nil {
		err = c.ServeJobs(context.Background(), runner)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

func runJob(ctx context.Context, job *client.Assignment) error {
	metadata := make(map[string]string)
	maps.Copy(metadata, job.Input.Metadata())
	switch metadata["do"] {
	case "nap":
		time.Sleep(2 * time.Millisecond)
	case "fail":
		return errors.New("as asked")
	case "die":
		fmt.Fprintln(os.Stderr, "dying as asked")
		os.Exit(7)
	case "talk":
		for i := range 1000 {
			job.Log(fmt.Sprint("línea ", i))
		}
	case "step":
		job.Log("stepping")
		job.Progress(1, 4)
		for i := uint64(1); ; i++ {
			if err := job.Step("denoise", i, 0); err != nil {
				job.Log("cleaning up")
				return err
			}
			time.Sleep(5 * time.Millisecond)
		}
	case "leak":
		if err := leak(job, metadata); err != nil {
			return err
		}
	case "weights":
		sum, err := hashWeights(ctx, job.Weights[0])
		if err != nil {
			return err
		}
		metadata["sha256"] = sum
	case "block":
		<-ctx.Done()
		return ctx.Err()
	case "hang":
		time.Sleep(2 * waitLimit)
	case "await": // a file
		for _, err := os.Stat(metadata["file"]); err != nil; _, err = os.Stat(metadata["file"]) {
			time.Sleep(5 * time.Millisecond)
		}
	}
	metadata["worker"], metadata["pid"], metadata["attempt"] = os.Getenv("TENSORFERRY_WORKER"), strconv.Itoa(os.Getpid()), strconv.Itoa(job.Attempt)
	metadata["mark"] = os.Getenv("MARK")
	job.SetResult(inverted(job.Input.Tensors()), metadata)
	return nil
}

// hashWeights reads weights that a runner's worker must have already.
func hashWeights(ctx context.Context, hash string) (string, error) {
	c, err := client.Dialer{}.Dial(ctx, os.Getenv("TENSORFERRY_WORKER"))
	if err != nil {
		return "", err
	}
	defer func() { _ = c.Close() }()
	status, err := c.Status(ctx)
	if err != nil || len(status.Cache.Weights) == 0 {
		return "", errors.Join(errors.New("the weights are not here"), err)
	}
	weights, err := c.Weights(ctx, hash)
	if err != nil {
		return "", err
	}
	defer func() { _ = weights.Close() }()
	var file bytes.Buffer
	_, err = weights.WriteTo(&file)
	return sha(file.Bytes()), err
}

func inverted(tensors []tensor.Tensor) []tensor.Tensor {
	tensors = slices.Clone(tensors)
	for i := range tensors {
		tensors[i].Data = slices.Clone(tensors[i].Data)
		for j := range tensors[i].Data {
			tensors[i].Data[j] ^= 0xFF
		}
	}
	return tensors
}

// jobRunner starts a runner process, and waits until it has enlisted.
func (w *worker) jobRunner(words string) *process {
	w.t.Helper()
	cmd := w.host.program(self(w.t))
	cmd.Env = append(cmd.Env, jobsVariable+"="+words, "TENSORFERRY_WORKER="+w.name)
	p := launch(w.t, cmd)
	w.await("has the runner", func(s *client.Status) bool {
		return slices.ContainsFunc(s.Runners, func(r client.RunnerStatus) bool { return strings.Contains(r.Name, fmt.Sprint("pid ", p.pid(), ")")) })
	})
	return p
}

func self(t *testing.T) string {
	path, err := os.Executable()
	require.NoError(t, err)
	return path
}

// work is a job for the channel "work", whose input follows from its number.
func work(number int, do string, labels ...string) client.Job {
	m := message("", number, 100+number%3*20*kib, 8)
	m.Metadata["do"] = do
	job := client.Job{Channel: "work", Tensors: m.Tensors, Metadata: m.Metadata}
	if len(labels) > 0 {
		job.Labels = [][]string{labels}
	}
	return job
}

// outcome waits for a job, checks its result, and returns that one's metadata.
func outcome(ctx context.Context, run *client.JobRun, job client.Job) (map[string]string, error) {
	result, err := run.Wait(ctx)
	if err != nil {
		return nil, err
	} else if result == nil {
		return nil, fmt.Errorf("job %s has no result", run.ID)
	}
	defer func() { _ = result.Close() }()
	same := func(a, b tensor.Tensor) bool { return a.Name == b.Name && slices.Equal(a.Data, b.Data) }
	if !slices.EqualFunc(result.Tensors(), inverted(job.Tensors), same) || result.Metadata()["number"] != job.Metadata["number"] {
		return nil, fmt.Errorf("job %s has the wrong result", run.ID)
	}
	return result.Metadata(), nil
}

func startJob(t *testing.T, c *client.Client, job client.Job) *client.JobRun {
	t.Helper()
	run, err := c.SubmitJob(soon(t), job)
	require.NoError(t, err)
	return run
}

// complete runs a job that must succeed.
func complete(t *testing.T, c *client.Client, job client.Job) map[string]string {
	t.Helper()
	metadata, err := outcome(soon(t), startJob(t, c, job), job)
	require.NoError(t, err)
	return metadata
}

// failure runs a job that must fail in a certain way, with a message that has the texts.
func failure(t *testing.T, c *client.Client, job client.Job, kind error, texts ...string) {
	t.Helper()
	_, err := startJob(t, c, job).Wait(soon(t))
	require.ErrorIs(t, err, kind)
	for _, text := range texts {
		require.ErrorContains(t, err, text)
	}
}

func awaitJob(t *testing.T, c *client.Client, id string, check func(*client.JobStatus) bool) (status *client.JobStatus) {
	t.Helper()
	eventually(t, "job "+id+" has moved on", func() (bool, any) {
		var err error
		status, err = c.JobStatus(soon(t), id)
		require.NoError(t, err)
		return check(status), status
	})
	return status
}

func inState(state string) func(*client.JobStatus) bool {
	return func(s *client.JobStatus) bool { return s.State == state }
}

// awaitRunners waits until a worker's runners are just these, each as NAME=STATUS.
func (w *worker) awaitRunners(want ...string) (runners []client.RunnerStatus) {
	w.t.Helper()
	w.await(fmt.Sprint("has the runners ", want), func(s *client.Status) bool {
		runners = s.Runners
		return slices.EqualFunc(runners, want, func(r client.RunnerStatus, want string) bool { return r.Name+"="+r.Status == want })
	})
	return runners
}

// onOneHostAndInAPool runs a test with a way to add workers.
func onOneHostAndInAPool(t *testing.T, test func(t *testing.T, add func(name string, flags ...string) *worker)) {
	t.Parallel()
	t.Run("one host", func(t *testing.T) { test(t, newHost(t).worker) })
	t.Run("pool", func(t *testing.T) {
		p, all := newPool(newHost(t), anyPort, ""), []*worker{}
		test(t, func(name string, flags ...string) *worker {
			all = append(all, p.join(name, flags...))
			all[0].await("knows the others", func(s *client.Status) bool { return len(s.Pool.Members) == len(all) })
			return all[len(all)-1]
		})
	})
}

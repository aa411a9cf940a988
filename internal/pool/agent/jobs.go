package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"reflect"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

const (
	// maxHeader is how much larger than the arena a job's file may be.
	maxHeader  = 1 << 20
	watchEvery = 50 * time.Millisecond
)

func (s *session) withClient(
	ctx context.Context, work func(context.Context, *client.Client) (Reply, error),
) (Reply, error) {
	conn, err := client.Dialer{Dir: s.config.Dir, Name: "the pool's API"}.Dial(ctx, s.config.Name)
	if err != nil {
		return Reply{}, err
	}
	defer func() { _ = conn.Close() }()
	return work(ctx, conn)
}

// submit keeps the input in a file until it is whole, so that a slow sender holds none of the arena.
func (s *session) submit(ctx context.Context, conn *client.Client) (Reply, error) {
	job, size := s.Submit.job(), s.Submit.Size
	demand := wire.Demand{
		Channel: job.Channel, Graph: job.Graph, Labels: job.Labels, Exclude: job.Exclude, Weights: job.Weights,
	}
	order := wire.Job{Demand: demand, Run: job.Run, Secrets: wire.SecretsOf(job.Secrets)}
	if err := s.config.Check(&order); err != nil {
		return Reply{}, err
	} else if size < 0 || size > s.config.Arena+maxHeader {
		return Reply{}, wire.Errorf(wire.TooLarge, "the job's file has %s, and the arena of worker %q has %s",
			units.Size(size), s.config.Name, units.Size(s.config.Arena))
	} else if err := s.room.Acquire(ctx, size); err != nil {
		return Reply{}, err
	}
	defer s.room.Release(size)
	input, digest, err := s.receiveInput(size)
	if err != nil {
		return Reply{}, err
	}
	defer func() { _ = input.Close() }()
	job.Tensors, job.Metadata = input.Tensors, input.Metadata
	return s.once(ctx, func() (Reply, error) {
		run, err := conn.SubmitJob(ctx, job)
		if err != nil {
			return Reply{}, err
		}
		defer run.Close()
		reply, err := answerOf(Submitted{run.ID, digest})
		reply.Task, _ = conn.JobStatus(ctx, run.ID) // without it, the worker's next report records the job
		return reply, err
	})
}

// job returns the job without its input.
func (o *Submit) job() client.Job {
	secrets := make(map[string]string)
	for name, value := range o.Secrets {
		secrets[name] = string(value)
	}
	return client.Job{
		Channel: o.Channel, Graph: o.Graph, Labels: o.Labels, Exclude: o.Exclude,
		Timeout: o.Timeout, Patience: o.MatchWait, Keep: o.Keep, Attempts: o.Attempts, NoWait: o.NoWait,
		Run: o.Run, Weights: o.Weights, Secrets: secrets, Traceparent: o.Traceparent,
	}
}

func (s *session) receiveInput(size int64) (_ *tensor.File, digest string, _ error) {
	spool, err := openSpool(s.config.Spill, size)
	if err != nil {
		return nil, "", wire.Errorf(wire.NoMemory, "worker %q has no room for the job's file: %v", s.config.Name, err)
	}
	defer func() { _ = spool.Close() }()
	if err := s.send(Reply{Ready: true}, false); err != nil {
		return nil, "", err
	} else if _, err := io.CopyN(spool, s.stream, size); err != nil {
		return nil, "", err
	} else if err := s.stream.receive(&digest); err != nil {
		return nil, "", err
	}
	input, err := openSafetensors(spool)
	if err != nil {
		return nil, "", wire.Errorf(wire.Invalid, "the body is not a safetensors file: %v", err)
	}
	return input, digest, nil
}

func (s *session) cancel(ctx context.Context, conn *client.Client) (Reply, error) {
	c := s.Cancel
	jobs, err := client.CancelJobs(ctx, conn, client.JobFilter{ID: c.Job, Run: c.Run, Worker: c.Owner},
		client.Cancellation{Force: c.Force, Reason: c.Reason})
	if err != nil && len(jobs) > 0 {
		return Reply{}, wire.Errorf(wire.Unavailable, "cancelled %d of the run's jobs, but %v", len(jobs), err)
	} else if err != nil {
		return Reply{}, err
	}
	ids := []string{}
	for _, job := range jobs {
		ids = append(ids, job.ID)
	}
	return answerOf(Cancelled{ids})
}

func (s *session) watch(ctx context.Context, conn *client.Client) (Reply, error) {
	var told *client.JobStatus
	skip := s.Watch.Skip
	for {
		status, lines, err := conn.JobLogs(ctx, s.Watch.Job, skip)
		if err == nil && !reflect.DeepEqual(status, told) {
			err = s.send(Reply{News: &News{*status, lines}}, false)
		}
		if err != nil {
			return Reply{}, err
		} else if status.Over() || !s.Watch.Follow {
			return answerOf(struct{}{})
		} else if !wait.Sleep(ctx, watchEvery) {
			return Reply{}, ctx.Err()
		}
		told = status
		skip = status.LogLines
	}
}

// fetch sends the result straight from the arena.
func (s *session) fetch(ctx context.Context, conn *client.Client) (Reply, error) {
	result, err := conn.Fetch(ctx, s.Fetch.Key)
	if err != nil {
		return Reply{}, explainKey(err)
	}
	defer func() { _ = result.Close() }()
	var size Counter
	if err := tensor.WriteSafetensors(&size, result.Tensors(), result.Metadata()); err != nil {
		return Reply{}, wire.Errorf(wire.Rejected, "the result, which stays under the key %s, "+
			"cannot be a safetensors file: %v", s.Fetch.Key, err)
	} else if err := s.send(Reply{Size: int64(size)}, true); err != nil {
		return Reply{}, err
	}
	return Reply{}, tensor.WriteSafetensors(s.stream, result.Tensors(), result.Metadata())
}

func (s *session) drop(ctx context.Context, conn *client.Client) (Reply, error) {
	if err := conn.Drop(ctx, s.Drop.Key); err != nil {
		return Reply{}, explainKey(err)
	}
	return answerOf(struct{}{})
}

func explainKey(err error) error {
	if errors.Is(err, wire.NotFound) {
		return fmt.Errorf("the job's result has expired or been dropped: %w", err)
	}
	return err
}

// Counter is a writer that only counts.
type Counter int64

func (c *Counter) Write(data []byte) (int, error) {
	*c += Counter(len(data))
	return len(data), nil
}

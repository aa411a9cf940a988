package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

type (
	// JobStatus is what `tensorferry job status --json` prints. Its methods are Over and Err.
	JobStatus = wire.JobStatus
	// LogLine is a line that a job's runner has logged.
	LogLine = wire.LogLine
	// JobStep is an entry of a job's history.
	JobStep = wire.JobStep
)

// Job is a pass for whichever worker has the right labels and room for it.
type Job struct {
	// Channel or Graph says what should take it.
	Channel, Graph string
	Tensors        []tensor.Tensor
	Metadata       map[string]string

	// Labels are alternative sets, of which the taker must have one whole. It may have none of Exclude.
	Labels  [][]string
	Exclude []string

	// Weights has the hashes of weights. A worker that has them is preferred. Any other gets and
	// verifies them before the job begins, and they are kept there until it ends.
	Weights []string
	// Run, unless empty, is an id that the job shares with others, for FindJobs and CancelJobs.
	Run string
	// Secrets are named values for the runner that takes the job, and for nobody else.
	Secrets map[string]string

	// Timeout, unless zero, bounds the job, and the wait for the worker to take it.
	Timeout time.Duration
	// Patience is how long to wait for something to match, before failing with ErrNotFound.
	Patience time.Duration
	// NoWait fails with ErrFull if all that match are full.
	NoWait bool
	// Attempts is how often it may be begun, if its runner or worker dies: 3 by default.
	Attempts int
	// Keep, unless zero, detaches the job: it goes on without this client, and its
	// result stays under a key for that long.
	Keep time.Duration

	// Traceparent, if not empty, is the W3C traceparent of the trace that the job belongs to.
	Traceparent string

	// Watch, unless nil, is called by Wait with each change and each batch of log lines.
	Watch func(*JobStatus, []LogLine)
}

// JobRun is a job that is under way. It is for one goroutine at a time.
type JobRun struct {
	// ID names the job to any client. It starts with the worker that owns it.
	ID string

	in       *inbox
	watch    func(*JobStatus, []LogLine)
	status   *JobStatus
	lines    []LogLine // that came with it
	unseen   bool      // Watch has yet to be told of them
	result   *Pass     // until Wait returns it
	reported bool      // Wait has given the outcome
}

// SubmitJob gives a job to the client's worker, which owns it from then on. The
// tensors may change once it returns. The context bounds only this call.
func (c *Client) SubmitJob(ctx context.Context, job Job) (*JobRun, error) {
	if job.Attempts < 0 || job.Keep < 0 || job.Timeout < 0 {
		return nil, wire.Errorf(wire.Invalid, "a job's attempts, keep or timeout is negative")
	}
	secrets := wire.SecretsOf(job.Secrets)
	if err := wire.CheckSecrets(secrets); err != nil {
		return nil, err
	}
	run := &JobRun{in: openInbox(c), watch: job.Watch}
	order := &wire.Job{
		ID: run.in.id, Attempts: job.Attempts, NoWait: job.NoWait, Run: job.Run, Secrets: secrets,
		Demand: wire.Demand{
			Channel: job.Channel, Graph: job.Graph, Labels: job.Labels, Exclude: job.Exclude, Weights: job.Weights,
		},
		Patience: wire.Microseconds(job.Patience), Keep: wire.Microseconds(job.Keep),
	}
	input := Message{Tensors: job.Tensors, Metadata: job.Metadata, TTL: job.Timeout, Traceparent: job.Traceparent}
	if err := run.submit(ctx, order, input); err != nil {
		run.Close()
		return nil, err
	}
	return run, nil
}

// submit returns once the worker has named the job.
func (r *JobRun) submit(ctx context.Context, order *wire.Job, input Message) error {
	bounded, cancel := withGrace(ctx, input.TTL)
	defer cancel()
	receipt := r.in.c.enclose(bounded, order, input, wire.Send{ID: order.ID, NoWait: order.NoWait})
	err := soleFailure(receipt.Accepted(context.Background()))
	if err == nil {
		err = r.awaitName(bounded)
	}
	if err == nil {
		r.ID = r.status.ID
	} else if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		why := wire.Errorf(wire.Expired, "the job was not taken within its timeout of %v", input.TTL)
		return fmt.Errorf("%w: %w", why, err)
	}
	return err
}

// awaitName waits for the news that follows the acceptance, for a short while even if ctx has ended.
func (r *JobRun) awaitName(ctx context.Context) error {
	err := r.next(ctx)
	if err == nil || err != ctx.Err() {
		return err
	}
	grace, cancel := context.WithTimeout(context.Background(), sender.Grace)
	defer cancel()
	err = r.next(grace)
	if err != nil && err == grace.Err() {
		return because(ctx, noAnswer(r.in.c.worker))
	}
	return err
}

// soleFailure returns the failure of a send that has one destination.
func soleFailure(err error) error {
	if failure, ok := errors.AsType[*SendError](err); ok {
		return failure.Outcomes[0].Err
	}
	return err
}

// next takes the job's next news.
func (r *JobRun) next(ctx context.Context) error {
	for {
		item, err := r.in.next(ctx)
		if item.frame == nil {
			return err
		}
		news, ok := item.frame.(*wire.JobNews)
		if !ok {
			continue
		}
		answer, err := readAnswer(news.Body, true)
		if err != nil {
			item.release()
			return err
		}
		r.status, r.lines = &answer.Jobs[0], answer.Logs
		r.unseen = true
		if len(item.passes) > 0 {
			r.result = item.passes[0]
		}
		return nil
	}
}

func readAnswer(body []byte, one bool) (*wire.JobAnswer, error) {
	answer := new(wire.JobAnswer)
	if err := json.Unmarshal(body, answer); err != nil || one && len(answer.Jobs) != 1 {
		return nil, errors.Join(errors.New("the worker's answer about a job is malformed"), err)
	}
	return answer, nil
}

// Wait returns the job's result, which the caller must close, or nil if its runner
// gave none. If ctx ends first, the job goes on and Wait may be called again.
//
// The error of a job matches ErrNotFound if nothing matches, ErrFull if all were
// full, ErrUnavailable if all refused, ErrRejected if its runner failed it, ErrLost
// if its attempts are used up, ErrExpired or ErrCancelled.
func (r *JobRun) Wait(ctx context.Context) (*Pass, error) {
	for {
		if r.unseen && r.watch != nil {
			r.unseen = false
			r.watch(r.status, r.lines)
		}
		if r.status.Over() && !r.reported {
			return r.outcome(ctx)
		}
		err := r.next(ctx)
		if err != nil && err == ctx.Err() && !r.reported {
			return nil, fmt.Errorf("%w: job %s is still %s", err, r.ID, r.status.State)
		} else if err != nil {
			return nil, err
		}
	}
}

// outcome gives the outcome of a job that has ended. It keeps it for the next call if ctx ends first.
func (r *JobRun) outcome(ctx context.Context) (*Pass, error) {
	r.in.close(wire.Errorf(wire.Closed, "job %s has ended, and Wait has said how", r.ID))
	result, err := r.result, r.status.Err()
	if result == nil && r.status.Result != "" {
		result, err = r.in.c.Fetch(ctx, r.status.Result)
		if err != nil && ctx.Err() != nil {
			return nil, err
		}
	}
	r.result = nil
	r.reported = true
	return result, err
}

// Close cancels the job gracefully, unless it is detached or has ended.
// It is not needed after Wait has given the outcome.
func (r *JobRun) Close() {
	if r.status == nil || !r.status.Over() {
		r.in.c.home.conn.Post(&wire.Cancel{ID: r.in.id})
	}
	r.in.close(wire.Errorf(wire.Closed, "the job's run is closed"))
	if r.result != nil {
		_ = r.result.Close()
	}
	r.result = nil
	r.unseen, r.reported = false, true
}

func queryJobs(ctx context.Context, c *Client, request *wire.JobQuery, one bool) (*wire.JobAnswer, error) {
	if _, err := wire.ParseAddress(request.Job); err != nil {
		return nil, wire.Errorf(wire.Invalid, "%.80q is not a job's id, which has the form WORKER/NAME", request.Job)
	}
	request.ID = c.sender.NextID()
	reply, err := c.ask(ctx, request.ID, request)
	if err != nil {
		return nil, err
	}
	return readAnswer(reply.Body, one)
}

func queryJob(ctx context.Context, c *Client, request *wire.JobQuery) (*JobStatus, []LogLine, error) {
	if strings.HasSuffix(request.Job, "/*") {
		return nil, nil, wire.Errorf(wire.NotFound, "there is no job %.80q", request.Job)
	}
	answer, err := queryJobs(ctx, c, request, true)
	if err != nil {
		return nil, nil, err
	}
	return &answer.Jobs[0], answer.Logs, nil
}

// Jobs describes the latest 1,000 jobs that a worker owns, oldest first.
func (c *Client) Jobs(ctx context.Context, worker string) ([]JobStatus, error) {
	answer, err := queryJobs(ctx, c, &wire.JobQuery{Job: worker + "/*"}, false)
	if err != nil {
		return nil, err
	}
	return answer.Jobs, nil
}

// JobStatus asks a job's owner about it.
func (c *Client) JobStatus(ctx context.Context, id string) (*JobStatus, error) {
	status, _, err := queryJob(ctx, c, &wire.JobQuery{Job: id})
	return status, err
}

// JobLogs returns the lines of a job that its owner still has, but for the first
// skip of all. The status's LogLines is the skip for the next call.
func (c *Client) JobLogs(ctx context.Context, id string, skip int) (*JobStatus, []LogLine, error) {
	return queryJob(ctx, c, &wire.JobQuery{Job: id, Logs: true, After: max(skip, 0)})
}

// CancelJob ends a job that has not begun. One that has is asked to stop after its
// current step, and may yet complete; with force, it is cancelled at once.
func (c *Client) CancelJob(ctx context.Context, id string, force bool) (*JobStatus, error) {
	status, _, err := queryJob(ctx, c, Cancellation{Force: force}.query(id))
	return status, err
}

package client

import (
	"cmp"
	"context"
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// JobFilter chooses jobs. It has an ID or a Run.
type JobFilter struct {
	ID  string
	Run string
	// Worker, with Run, keeps to the jobs that it owns. By default every worker of the host and the pool is asked.
	Worker string
}

// Cancellation says how jobs are cancelled.
type Cancellation struct {
	// Force ends a running job at once. Otherwise it stops after its current step, and may yet complete.
	Force bool
	// Reason goes into the job's status and its error.
	Reason string
}

func (how Cancellation) query(job string) *wire.JobQuery {
	reason := wire.Clip(strings.ToValidUTF8(how.Reason, "?"), wire.MaxReason)
	request := &wire.JobQuery{Job: job, Cancel: wire.Gracefully, Reason: reason}
	if how.Force {
		request.Cancel = wire.AtOnce
	}
	return request
}

// FindJobs describes the chosen jobs, oldest first. If some workers do not answer, it returns the
// others' jobs with an error that matches ErrUnavailable.
func FindJobs(ctx context.Context, c *Client, filter JobFilter) ([]JobStatus, error) {
	return filter.ask(ctx, c, &wire.JobQuery{Job: filter.ID})
}

// CancelJobs cancels the chosen jobs and describes them. Of a run, it leaves out those that had ended.
// If some workers do not answer, it returns the others' jobs with an error that matches ErrUnavailable.
func CancelJobs(ctx context.Context, c *Client, filter JobFilter, how Cancellation) ([]JobStatus, error) {
	return filter.ask(ctx, c, how.query(filter.ID))
}

func (f JobFilter) ask(ctx context.Context, c *Client, request *wire.JobQuery) ([]JobStatus, error) {
	if (f.ID == "") == (f.Run == "") {
		return nil, wire.Errorf(wire.Invalid, "give either a job's id or a run")
	}
	if f.ID != "" {
		status, _, err := queryJob(ctx, c, request)
		if err != nil {
			return nil, err
		}
		return []JobStatus{*status}, nil
	}
	if err := wire.CheckName("run", f.Run); err != nil {
		return nil, err
	}
	request.Job = cmp.Or(f.Worker, c.worker) + "/*"
	request.Run, request.Everywhere = f.Run, f.Worker == ""
	answer, err := queryJobs(ctx, c, request, false)
	if err != nil {
		return nil, err
	}
	if len(answer.Unanswered) > 0 {
		err = wire.Errorf(wire.Unavailable, "run %q may have further jobs on workers that did not answer: %s",
			f.Run, strings.Join(answer.Unanswered, "; "))
	}
	return answer.Jobs, err
}

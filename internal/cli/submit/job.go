package submit

import (
	"context"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/tensorfile"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Job is a job that a command submits, and follows.
type Job struct {
	client.Job
	Wait   bool               // until it ends; otherwise only until a worker has taken it
	Output *tensorfile.Output // for its result; may be nil

	OnSubmit func(id string)
	OnLog    func([]client.LogLine) // called only with Wait
}

// Submit submits the job, and returns the last status that it saw, if any. The job is
// cancelled if ctx ends too early. Writing the result is limited only by writeCtx.
func (j *Job) Submit(ctx, writeCtx context.Context, conn *client.Client) (latest *client.JobStatus, _ error) {
	watching, enough := context.WithCancel(ctx)
	defer enough()
	j.Watch = func(status *client.JobStatus, lines []client.LogLine) {
		latest = status
		if j.Wait {
			j.OnLog(lines)
		} else if taken(status) {
			enough()
		}
	}
	run, err := conn.SubmitJob(ctx, j.Job)
	if err != nil {
		return nil, err
	}
	j.OnSubmit(run.ID)
	result, err := run.Wait(watching)
	if result != nil {
		defer func() { _ = result.Close() }()
	}
	switch {
	case !j.Wait && latest != nil && taken(latest):
		return latest, latest.Err()
	case err != nil && ctx.Err() != nil && (latest == nil || !latest.Over()):
		return latest, cancelJob(conn, run.ID, err)
	case err != nil || j.Output == nil:
		return latest, err
	case result == nil:
		return latest, fmt.Errorf("the job has completed without a result, so %s is not written", j.Output.Path)
	}
	return latest, j.Output.WriteResult(writeCtx, result.Tensors(), result.Metadata())
}

// taken reports whether a worker has accepted a job, or the job has ended.
func taken(status *client.JobStatus) bool { return status.State != wire.JobPending }

// cancelJob stops a job that the command has given up on, and adds what became of it to the cause.
func cancelJob(conn *client.Client, id string, cause error) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if status, _ := conn.JobStatus(ctx, id); status != nil && status.Reason != "" {
		cause = fmt.Errorf("%w: %s", cause, status.Reason)
	}
	if status, _ := conn.CancelJob(ctx, id, false); status != nil && status.Over() {
		return fmt.Errorf("%w; it is %s now", cause, status.State)
	}
	return fmt.Errorf("%w; it has been asked to stop", cause)
}

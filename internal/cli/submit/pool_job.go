package submit

import (
	"context"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/agent"
	"github.com/tensorferry/tensorferry/internal/pool/api"
)

// farewellTimeout bounds what a command still asks of the pool once its own work has ended.
const farewellTimeout = 10 * time.Second

// SubmitToPool is Submit through a pool's API, for an owner unless that is empty. A timeout, unless
// it is zero, counts from the last byte that was sent, and does not bound getting the result.
func (j *Job) SubmitToPool(
	ctx context.Context, pool *api.Client, owner string, timeout time.Duration,
) (latest *client.JobStatus, _ error) {
	waiting, giveUp := context.WithCancel(ctx)
	defer giveUp()
	progress := func() {}
	if timeout > 0 {
		timer := time.AfterFunc(timeout, giveUp)
		defer timer.Stop()
		progress = func() { timer.Reset(timeout) }
	}
	id, err := pool.SubmitJob(waiting, owner, &j.Job, progress)
	if err != nil {
		return nil, err
	}
	j.OnSubmit(id)
	err = pool.WatchJob(waiting, id, true, func(news *agent.News) bool {
		latest = &news.Status
		if j.Wait {
			j.OnLog(news.Lines)
		}
		return j.Wait || !taken(latest)
	})
	switch {
	case err != nil && waiting.Err() != nil:
		return latest, cancelInPool(pool, id, latest, err)
	case err != nil:
		return latest, err
	case !j.Wait || latest.Err() != nil:
		return latest, latest.Err()
	}
	return latest, j.collect(ctx, pool, latest)
}

// collect writes a completed job's result if that is wanted, and then frees it.
func (j *Job) collect(ctx context.Context, pool *api.Client, status *client.JobStatus) error {
	if status.Result == "" && j.Output != nil {
		return fmt.Errorf("the job has completed without a result, so %s is not written", j.Output.Path)
	} else if status.Result == "" {
		return nil
	}
	if j.Output != nil {
		result, size, err := pool.Result(ctx, status.ID)
		if err == nil {
			defer func() { _ = result.Close() }()
			err = j.Output.WriteStream(ctx, result, size)
		}
		if err != nil {
			return fmt.Errorf("%w; the result stays for a while under the key %s", err, status.Result)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, farewellTimeout)
	defer cancel()
	_ = pool.DropResult(ctx, status.ID) // otherwise it expires
	return nil
}

// cancelInPool stops a job that the command has given up on, and adds what became of it to the cause.
func cancelInPool(pool *api.Client, id string, latest *client.JobStatus, cause error) error {
	ctx, cancel := context.WithTimeout(context.Background(), farewellTimeout)
	defer cancel()
	if latest != nil && latest.Reason != "" {
		cause = fmt.Errorf("%w: %s", cause, latest.Reason)
	}
	if _, err := pool.CancelJobs(ctx, client.JobFilter{ID: id}, client.Cancellation{}); err != nil {
		return fmt.Errorf("%w; it could not be cancelled, and may go on", cause)
	}
	return fmt.Errorf("%w; it has been asked to stop", cause)
}

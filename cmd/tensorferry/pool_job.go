package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/agent"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// printRecorded prints a pool's record of a job, of those of a run, or of all.
func printRecorded(ctx context.Context, pool *api.Client, args []string, run string, asJSON bool) error {
	if len(args) > 0 {
		task, err := pool.Job(ctx, args[0])
		if err != nil {
			return err
		}
		return show(asJSON, task, func(task *state.Task) error { return printJob(&task.JobStatus) })
	}
	tasks, err := pool.JobsOf(ctx, run)
	if err != nil {
		return err
	}
	if run != "" {
		err = warnOfLostOwners(ctx, pool)
	}
	return errors.Join(show(asJSON, tasks, printTasks), err)
}

// warnOfLostOwners names the workers whose jobs a pool's records may lack.
func warnOfLostOwners(ctx context.Context, pool *api.Client) error {
	workers, err := pool.Workers(ctx)
	for _, w := range workers {
		if w.State == state.Lost {
			fmt.Fprintf(os.Stderr,
				"tensorferry: the pool has lost worker %s, so its jobs may be missing or out of date\n", w.Name)
		}
	}
	return err
}

func printTasks(tasks []state.Task) error {
	var jobs []client.JobStatus
	for _, task := range tasks {
		jobs = append(jobs, task.JobStatus)
	}
	return printJobs(jobs)
}

func printPoolLog(ctx context.Context, pool *api.Client, id string, follow bool, printer *logPrinter) error {
	var failure error
	err := pool.WatchJob(ctx, id, follow, func(news *agent.News) bool {
		failure = printer.printNews(&news.Status, news.Lines)
		return failure == nil
	})
	return errors.Join(err, failure)
}

func cancelInPool(ctx context.Context, pool *api.Client, filter client.JobFilter, how client.Cancellation) error {
	ids, err := pool.CancelJobs(ctx, filter, how)
	if err != nil {
		return err
	} else if len(ids) == 0 {
		tasks, err := pool.JobsOf(ctx, filter.Run)
		if err == nil && len(tasks) == 0 {
			return fmt.Errorf("there is no job of run %.80q", filter.Run)
		}
		return err
	}
	var jobs []client.JobStatus
	for _, id := range ids {
		jobs = append(jobs, client.JobStatus{ID: id})
	}
	return printOutcomes(ctx, jobs, func(ctx context.Context, id string) (*client.JobStatus, error) {
		task, err := pool.Job(ctx, id)
		if errors.Is(err, wire.NotFound) { // its owner has yet to report it
			return &client.JobStatus{ID: id}, nil
		} else if err != nil {
			return nil, err
		}
		return &task.JobStatus, nil
	})
}

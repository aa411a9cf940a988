package main

import (
	"context"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

// printRecorded prints a pool's record of a job, or with no id, of all.
func printRecorded(ctx context.Context, pool *api.Client, args []string, asJSON bool) error {
	if len(args) > 0 {
		task, err := pool.Job(ctx, args[0])
		if err != nil {
			return err
		}
		return show(asJSON, task, func(task *state.Task) error { return printJob(&task.JobStatus) })
	}
	tasks, err := pool.Jobs(ctx)
	if err != nil {
		return err
	}
	return show(asJSON, tasks, printTasks)
}

func printTasks(tasks []state.Task) error {
	var jobs []client.JobStatus
	for _, task := range tasks {
		jobs = append(jobs, task.JobStatus)
	}
	return printJobs(jobs)
}

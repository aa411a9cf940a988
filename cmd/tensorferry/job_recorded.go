package main

import (
	"context"
	"fmt"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/coordinator"
)

// printRecorded prints a pool's record of a job, or with no id, of all.
func printRecorded(ctx context.Context, state, id string, asJSON bool) error {
	answer, err := coordinator.Ask(ctx, state, coordinator.Request{Jobs: &id}, coordinatorGrace)
	switch {
	case err != nil:
		return err
	case id != "" && len(answer.Tasks) == 0:
		return fmt.Errorf("the pool has no record of job %.80q", id)
	case id != "" && asJSON:
		return printJSON(answer.Tasks[0])
	case id != "":
		return printJob(&answer.Tasks[0].JobStatus)
	case asJSON:
		return printJSON(answer.Tasks)
	}
	var jobs []client.JobStatus
	for _, task := range answer.Tasks {
		jobs = append(jobs, task.JobStatus)
	}
	return printJobs(jobs)
}

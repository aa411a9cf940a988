package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/api"
)

func jobCancelCommand() *cobra.Command {
	var c connection
	var filter client.JobFilter
	var how client.Cancellation
	cmd := &cobra.Command{
		Use:   "cancel [ID]",
		Short: "Stop a job, or all of a run, after the current step, and print how each ended",
		Args:  cobra.MaximumNArgs(1),
		PreRunE: func(_ *cobra.Command, args []string) error {
			filter.ID = strings.Join(args, "")
			if (len(args) == 0) == (filter.Run == "") {
				return usagef("give either a job's id or --run")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			return c.withJobs(cmd, &filter, func(ctx context.Context, conn *client.Client) error {
				jobs, incomplete := client.CancelJobs(ctx, conn, filter, how)
				if incomplete == nil && len(jobs) == 0 {
					incomplete = checkRunExists(ctx, conn, filter)
				}
				return errors.Join(printOutcomes(ctx, jobs, conn.JobStatus), incomplete)
			})
		},
	}
	c.addOptionalFlags(cmd, jobWorker)
	cmd.Flags().StringVar(&filter.Run, "run", "", "cancel the jobs of this `RUN`"+runScope)
	cmd.Flags().StringVar(&how.Reason, "reason", "", "the `TEXT` that each job's status gives as the reason")
	cmd.Flags().BoolVar(&how.Force, "force", false,
		"end it at once; a supervised runner that does not let go of it is killed")
	addPoolVariant(cmd, &c, func(ctx context.Context, pool *api.Client, _ []string) error {
		filter.Worker = c.worker
		return cancelInPool(ctx, pool, filter, how)
	})
	return cmd
}

// checkRunExists keeps a mistyped run from passing for one that has been stopped.
func checkRunExists(ctx context.Context, conn *client.Client, filter client.JobFilter) error {
	jobs, err := client.FindJobs(ctx, conn, filter)
	if err == nil && len(jobs) == 0 {
		return fmt.Errorf("there is no job of run %.80q", filter.Run)
	}
	return err
}

// printOutcomes waits until some jobs have ended, and prints how each did.
func printOutcomes(
	ctx context.Context, jobs []client.JobStatus, ask func(context.Context, string) (*client.JobStatus, error),
) error {
	for {
		jobs = slices.DeleteFunc(jobs, func(j client.JobStatus) bool {
			if j.Over() {
				fmt.Println(printable(j.ID + " " + j.State))
			}
			return j.Over()
		})
		if len(jobs) == 0 {
			return nil
		}
		time.Sleep(jobPoll)
		for i := range jobs {
			status, err := ask(ctx, jobs[i].ID)
			if errors.Is(err, context.DeadlineExceeded) {
				return fmt.Errorf("%w: job %s has been asked to stop, and is still running; --force ends it at once",
					ctx.Err(), jobs[i].ID)
			} else if err != nil {
				return err
			}
			jobs[i] = *status
		}
	}
}

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const jobPoll = 50 * time.Millisecond

func jobCommand() *cobra.Command {
	return group("job", "Send work to whichever worker has the right labels", jobSubmitCommand(), jobStatusCommand(),
		jobLogsCommand(), jobCancelCommand())
}

// jobWorker ends the help of a job command's --worker.
const jobWorker = "to connect to (default: the job's owner, or any on this host)"

// withJob is with, through the owner of a job if that is on this host.
func (c *connection) withJob(cmd *cobra.Command, id string, work func(context.Context, *client.Client) error) error {
	address, err := wire.ParseAddress(id)
	if err != nil {
		return usagef("%.80q is not a job's id, which has the form WORKER/NAME", id)
	} else if c.worker == "" {
		dir, err := rundir.Open("")
		if err != nil {
			return err
		}
		defer dir.Close()
		if _, here := dir.Holder(address.Worker); !here {
			c.worker = survey.InPool(cmd.Context(), dir, address.Worker)
		}
	}
	c.worker = cmp.Or(c.worker, address.Worker)
	return c.with(cmd, work)
}

func jobStatusCommand() *cobra.Command {
	var c connection
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status [ID]",
		Short: "Show a job, or list the latest of a worker or a pool",
		Args:  cobra.MaximumNArgs(1),
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		id := strings.Join(args, "")
		switch {
		case len(args) > 0:
			return c.withJob(cmd, id, func(ctx context.Context, conn *client.Client) error {
				status, err := conn.JobStatus(ctx, id)
				if err != nil {
					return err
				}
				return show(asJSON, status, printJob)
			})
		case c.worker == "":
			return usagef("give a job's id, --worker, --state or --pool")
		}
		return c.with(cmd, func(ctx context.Context, conn *client.Client) error {
			jobs, err := conn.Jobs(ctx, c.worker)
			if err != nil {
				return err
			}
			return show(asJSON, jobs, printJobs)
		})
	}
	c.addOptionalFlags(cmd, jobWorker)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	addPoolVariant(cmd, &c, func(ctx context.Context, pool *api.Client, args []string) error {
		return printRecorded(ctx, pool, args, asJSON)
	})
	cmd.MarkFlagsMutuallyExclusive("worker", "state", "pool")
	return cmd
}

func printJob(j *client.JobStatus) error {
	t := newTable()
	t.row("job\t%s, %s", j.ID, j.State)
	t.row("for\t%s, with %v", target(j), label.Selector{Sets: j.Labels, Exclude: j.Exclude})
	if j.Worker != "" {
		t.row("attempt\t%d, on worker %s", j.Attempt, strings.TrimSuffix(j.Worker+", by "+j.Runner, ", by "))
	}
	t.row("age\t%s", jobAge(j))
	t.field("progress", fraction(j.Progress))
	t.field("step", fraction(j.Step))
	t.field("reason", j.Reason)
	t.field("result", j.Result)
	return t.Flush()
}

func printJobs(jobs []client.JobStatus) error {
	t := newTable()
	t.row("JOB\tSTATE\tFOR\tWORKER\tATTEMPT\tAGE\tPROGRESS")
	for _, j := range jobs {
		t.row("%s\t%s\t%s\t%s\t%d\t%s\t%s",
			j.ID, j.State, target(&j), cmp.Or(j.Worker, "-"), j.Attempt, jobAge(&j), cmp.Or(fraction(j.Progress), "-"))
	}
	return t.Flush()
}

func target(j *client.JobStatus) string {
	if j.Graph != "" {
		return "graph " + j.Graph
	}
	return "channel " + j.Channel
}

// jobAge stops at the job's end.
func jobAge(j *client.JobStatus) string {
	return termtext.Age(max(cmp.Or(j.Ended, time.Now()).Sub(j.Submitted).Seconds(), 0))
}

func fraction(p wire.JobProgress) string {
	if p.Total > 0 {
		return strings.TrimSpace(fmt.Sprintf("%s %d/%d", p.Name, p.Done, p.Total))
	} else if p.Done > 0 {
		return strings.TrimSpace(fmt.Sprintf("%s %d", p.Name, p.Done))
	}
	return p.Name
}

func printLines(to io.Writer, lines []client.LogLine) {
	for _, line := range lines {
		_, _ = fmt.Fprintln(to, printable(line.Text))
	}
}

func jobLogsCommand() *cobra.Command {
	var c connection
	var follow bool
	cmd := &cobra.Command{
		Use:   "logs ID",
		Short: "Print the lines that a job's runner has logged",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if follow && !cmd.Flags().Changed("timeout") {
				c.timeout = 0
			}
			return c.withJob(cmd, args[0], func(ctx context.Context, conn *client.Client) error {
				var seen, dropped int
				for ; ; time.Sleep(jobPoll) {
					status, lines, err := conn.JobLogs(ctx, args[0], seen)
					if err != nil {
						return err
					}
					if missing := status.LogLines - seen - len(lines) + status.DroppedLines - dropped; missing > 0 {
						fmt.Fprintf(os.Stderr, "tensorferry: %s not kept\n",
							termtext.Count(missing, "line was", "lines were"))
					}
					printLines(os.Stdout, lines)
					seen, dropped = status.LogLines, status.DroppedLines
					if !follow || status.Over() {
						return nil
					}
				}
			})
		},
	}
	c.addOptionalFlags(cmd, jobWorker)
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the job ends")
	return cmd
}

func jobCancelCommand() *cobra.Command {
	var c connection
	var force bool
	cmd := &cobra.Command{
		Use:   "cancel ID",
		Short: "Stop a job after its current step, and print how it ended",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return c.withJob(cmd, args[0], func(ctx context.Context, conn *client.Client) error {
				status, err := conn.CancelJob(ctx, args[0], force)
				for err == nil && !status.Over() {
					time.Sleep(jobPoll)
					status, err = conn.JobStatus(ctx, args[0])
					if errors.Is(err, context.DeadlineExceeded) {
						return fmt.Errorf("%w: the job has been asked to stop, and is still running; "+
							"--force ends it at once", ctx.Err())
					}
				}
				if err == nil {
					fmt.Println(printable(status.ID + " " + status.State))
				}
				return err
			})
		},
	}
	c.addOptionalFlags(cmd, jobWorker)
	cmd.Flags().BoolVar(&force, "force", false,
		"end it at once; a supervised runner that does not let go of it is killed")
	return cmd
}

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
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

// runScope ends the help of --run.
const runScope = ": those that --worker owns, or else those of every worker of this host and its pool"

// withJobs is with, through a worker that can reach the chosen jobs. It narrows a run to --worker, if that is given.
func (c *connection) withJobs(
	cmd *cobra.Command, filter *client.JobFilter, work func(context.Context, *client.Client) error,
) error {
	if filter.Run == "" {
		return c.withJob(cmd, filter.ID, work)
	}
	if err := wire.CheckName("run", filter.Run); err != nil {
		return usage(err)
	}
	filter.Worker = c.worker
	if c.worker == "" {
		dir, err := rundir.Open("")
		if err != nil {
			return err
		}
		defer dir.Close()
		for _, w := range survey.All(cmd.Context(), dir) {
			if w.Serving() && (c.worker == "" || w.Pool != nil) {
				c.worker = w.Name
			}
		}
	}
	if c.worker == "" {
		return errors.New("no worker is running on this host")
	}
	return c.with(cmd, work)
}

func jobStatusCommand() *cobra.Command {
	var c connection
	var asJSON bool
	var run string
	cmd := &cobra.Command{
		Use:   "status [ID]",
		Short: "Show a job, or list those of a run, a worker or a pool",
		Args:  cobra.MaximumNArgs(1),
	}
	cmd.PreRunE = func(_ *cobra.Command, args []string) error {
		if len(args) > 0 && run != "" {
			return usagef("give either a job's id or --run")
		}
		return nil
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		id := strings.Join(args, "")
		switch {
		case run != "":
			filter := client.JobFilter{Run: run}
			return c.withJobs(cmd, &filter, func(ctx context.Context, conn *client.Client) error {
				jobs, err := client.FindJobs(ctx, conn, filter)
				if jobs == nil {
					return err
				}
				return errors.Join(show(asJSON, jobs, printJobs), err)
			})
		case len(args) > 0:
			return c.withJob(cmd, id, func(ctx context.Context, conn *client.Client) error {
				status, err := conn.JobStatus(ctx, id)
				if err != nil {
					return err
				}
				return show(asJSON, status, printJob)
			})
		case c.worker == "":
			return usagef("give a job's id, --run, --worker, --state or --pool")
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
	cmd.Flags().StringVar(&run, "run", "", "list the jobs of this `RUN`"+runScope)
	addPoolVariant(cmd, &c, func(ctx context.Context, pool *api.Client, args []string) error {
		return printRecorded(ctx, pool, args, run, asJSON)
	})
	cmd.MarkFlagsMutuallyExclusive("worker", "state", "pool")
	return cmd
}

func printJob(j *client.JobStatus) error {
	t := newTable()
	t.row("job\t%s, %s", j.ID, j.State)
	t.field("run", j.Run)
	t.row("for\t%s, with %v", target(j), label.Selector{Sets: j.Labels, Exclude: j.Exclude})
	t.field("weights", strings.Join(j.Weights, ", "))
	t.field("secrets", strings.Join(j.SecretNames, ", "))
	if j.Worker != "" {
		t.row("attempt\t%d, on worker %s", j.Attempt, strings.TrimSuffix(j.Worker+", by "+j.Runner, ", by "))
	}
	t.row("age\t%s", jobAge(j))
	t.field("progress", fraction(j.Progress))
	t.field("step", fraction(j.Step))
	t.field("reason", j.Reason)
	t.field("result", j.Result)
	if err := t.Flush(); err != nil || len(j.History) == 0 {
		return err
	}
	return printHistory(j)
}

func printHistory(j *client.JobStatus) error {
	fmt.Println()
	if j.DroppedSteps > 0 {
		fmt.Println(termtext.Count(j.DroppedSteps, "earlier step was", "earlier steps were"), "not kept")
	}
	t := newTable()
	t.row("STEP\tATTEMPT\tWORKER\tBEGAN\tTOOK\tOUTCOME")
	for _, step := range j.History {
		took := max(cmp.Or(step.Ended, time.Now()).Sub(step.Began), 0).Round(time.Millisecond)
		outcome := cmp.Or(step.Outcome, "-")
		if step.Reason != "" {
			outcome += ": " + step.Reason
		}
		t.row("%s\t%d\t%s\t%s\t%v\t%s",
			step.Name, step.Attempt, step.Worker, step.Began.Local().Format(time.TimeOnly), took, outcome)
	}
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

// logFormat says which lines of a job's log are printed, and how.
type logFormat struct {
	step, stream string
	asJSON       bool
}

func (f *logFormat) print(lines []client.LogLine) error {
	lines = slices.DeleteFunc(lines, func(line client.LogLine) bool {
		return f.step != "" && line.Step != f.step || f.stream != "" && line.Stream != f.stream
	})
	if !f.asJSON {
		printLines(os.Stdout, lines)
		return nil
	}
	encoder := json.NewEncoder(os.Stdout)
	for _, line := range lines {
		if err := encoder.Encode(line); err != nil {
			return err
		}
	}
	return nil
}

// logPrinter prints a job's log bit by bit, and says how many lines are missing.
type logPrinter struct {
	logFormat
	seen, dropped int
}

func (p *logPrinter) printNews(status *client.JobStatus, lines []client.LogLine) error {
	if missing := status.LogLines - p.seen - len(lines) + status.DroppedLines - p.dropped; missing > 0 {
		fmt.Fprintf(os.Stderr, "tensorferry: %s not kept\n", termtext.Count(missing, "line was", "lines were"))
	}
	p.seen, p.dropped = status.LogLines, status.DroppedLines
	return p.print(lines)
}

func jobLogsCommand() *cobra.Command {
	var c connection
	var follow bool
	var format logPrinter
	cmd := &cobra.Command{
		Use:   "logs ID",
		Short: "Print the lines that a job's runner has logged",
		Args:  cobra.ExactArgs(1),
		PreRunE: func(*cobra.Command, []string) error {
			if !slices.Contains([]string{"", wire.Stdout, wire.Stderr}, format.stream) {
				return usagef("--stream must be stdout or stderr")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if follow && !cmd.Flags().Changed("timeout") {
				c.timeout = 0
			}
			return c.withJob(cmd, args[0], func(ctx context.Context, conn *client.Client) error {
				for ; ; time.Sleep(jobPoll) {
					status, lines, err := conn.JobLogs(ctx, args[0], format.seen)
					if err == nil {
						err = format.printNews(status, lines)
					}
					if err != nil || !follow || status.Over() {
						return err
					}
				}
			})
		},
	}
	c.addOptionalFlags(cmd, jobWorker)
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the job ends")
	cmd.Flags().StringVar(&format.step, "step", "", "print only the lines of this `STEP`")
	cmd.Flags().StringVar(&format.stream, "stream", "", "print only the lines of this `STREAM`: stdout or stderr")
	cmd.Flags().BoolVar(&format.asJSON, "json", false, "print each line as JSON, with its step, stream and time")
	addPoolVariant(cmd, &c, func(ctx context.Context, pool *api.Client, args []string) error {
		return printPoolLog(ctx, pool, args[0], follow, &format)
	})
	cmd.MarkFlagsMutuallyExclusive("worker", "state", "pool")
	return cmd
}

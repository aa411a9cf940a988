package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/atomicfile"
	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/wire"
)

type jobSubmit struct {
	connection
	job            client.Job
	labels, others []string
	metadata       metadataFlag
	output         string
	wait           bool
}

func jobSubmitCommand() *cobra.Command {
	s := jobSubmit{job: client.Job{Keep: 10 * time.Minute}}
	cmd := &cobra.Command{
		Use:   "submit FILE --worker NAME (--channel CHANNEL | --graph GRAPH) [--label L]...",
		Short: "Submit a safetensors, npy or npz file as a job, and print its id",
		Long: `Submit a safetensors, npy or npz file as a job, and print its id.

It returns once a worker has taken the job, which goes on without it. With -o or
--wait, it stays until the job ends and prints its log lines to standard error.
If the command gives up or is interrupted before that, the job is cancelled.`,
		Example: "  tensorferry job submit in.safetensors --worker a --channel embed --label gpu=h100 -o out.safetensors",
		Args:    cobra.ExactArgs(1),
		RunE:    func(cmd *cobra.Command, args []string) error { return s.run(cmd, args[0]) },
	}
	s.addFlags(cmd)
	flags := cmd.Flags()
	flags.StringVar(&s.job.Channel, "channel", "", "the `CHANNEL` whose runners or consumers should take it")
	flags.StringVar(&s.job.Graph, "graph", "", "the `GRAPH` that should")
	flags.StringArrayVar(&s.labels, "label", nil, "a `LABEL` that the taker must have; may be repeated")
	flags.StringArrayVar(&s.others, "or", nil, "another set of `LABELS` that will do, with commas; may be repeated")
	flags.StringArrayVar(&s.job.Exclude, "exclude", nil, "a `LABEL` that it must not have; may be repeated")
	s.metadata.add(cmd)
	flags.IntVar(&s.job.Attempts, "attempts", 3, "how often it may be begun, if its runner or worker dies")
	flags.BoolVar(&s.job.NoWait, "no-queue", false, "fail if all that match are full")
	flags.Var((*durationFlag)(&s.job.Timeout), "deadline", "how long the whole job may take, even after the command has returned")
	flags.Var((*durationFlag)(&s.job.Keep), "keep", "without -o or --wait: how long the result stays under its key")
	flags.BoolVar(&s.wait, "wait", false, "wait until the job has ended")
	flags.StringVarP(&s.output, "output", "o", "", "wait, and write the result to this `FILE`")
	cmd.MarkFlagsOneRequired("channel", "graph")
	cmd.MarkFlagsMutuallyExclusive("channel", "graph")
	cmd.MarkFlagsMutuallyExclusive("keep", "wait")
	cmd.MarkFlagsMutuallyExclusive("keep", "output")
	return cmd
}

func splitLabels(texts ...string) (labels []string) {
	for _, text := range texts {
		for label := range strings.SplitSeq(text, ",") {
			labels = append(labels, strings.TrimSpace(label))
		}
	}
	return labels
}

func (s *jobSubmit) check(cmd *cobra.Command) error {
	if len(s.labels) > 0 {
		s.job.Labels = append(s.job.Labels, splitLabels(s.labels...))
	}
	for _, set := range s.others {
		s.job.Labels = append(s.job.Labels, splitLabels(set))
	}
	s.job.Exclude = splitLabels(s.job.Exclude...)
	if s.job.Attempts < 1 || s.job.Keep == 0 {
		return errors.New("--attempts and --keep must be more than zero")
	} else if cmd.Flags().Changed("output") && (s.output == "" || isStdout(s.output)) {
		return errors.New("-o needs a file, since standard output takes the job's id")
	} else if s.wait = s.wait || s.output != ""; s.wait {
		s.job.Keep = 0
	}
	err := checkOutputName(s.output)
	if err != nil {
		return err
	}
	if s.job.Patience = startGrace; s.timeout > 0 {
		s.job.Patience = min(startGrace, s.timeout/2)
	}
	return router.Check(&wire.Demand{Channel: s.job.Channel, Graph: s.job.Graph, Labels: s.job.Labels, Exclude: s.job.Exclude})
}

func (s *jobSubmit) run(cmd *cobra.Command, path string) error {
	if err := s.check(cmd); err != nil {
		return usage(err)
	}
	file, err := s.openFile(cmd.Context(), path)
	if err != nil {
		return s.explain(cmd, err)
	}
	defer func() { _ = file.Close() }()
	s.job.Tensors, s.job.Metadata = file.Tensors, s.metadata.with(file)
	var out *atomicfile.File
	if s.output != "" {
		if out, err = atomicfile.Create(s.output); err != nil {
			return err
		}
		defer out.Discard()
	}
	return s.with(cmd, func(ctx context.Context, conn *client.Client) error {
		result, err := s.follow(ctx, conn)
		if result != nil {
			defer func() { _ = result.Close() }()
		}
		if err != nil || out == nil {
			return err
		} else if result == nil {
			return fmt.Errorf("the job has completed without a result, so %s is not written", s.output)
		}
		return writeTensors(cmd.Context(), out, s.output, result.Tensors(), result.Metadata())
	})
}

// follow returns when the job has ended or, unless the command waits, has been taken.
func (s *jobSubmit) follow(ctx context.Context, conn *client.Client) (*client.Pass, error) {
	watching, enough := context.WithCancel(ctx)
	defer enough()
	var latest *client.JobStatus
	s.job.Watch = func(status *client.JobStatus, lines []client.LogLine) {
		if latest = status; s.wait {
			printLines(os.Stderr, lines)
		} else if status.State != wire.JobPending {
			enough()
		}
	}
	run, err := conn.SubmitJob(ctx, s.job)
	if err != nil {
		return nil, err
	}
	fmt.Println(printable(run.ID))
	result, err := run.Wait(watching)
	switch {
	case !s.wait && latest != nil && latest.State != wire.JobPending:
		if latest.State == wire.JobQueued && strings.Contains(latest.Reason, "consumer") {
			fmt.Fprintln(os.Stderr, "tensorferry: the channel has no runner, so", printable(latest.Reason))
		}
		return result, latest.Err()
	case err == nil || ctx.Err() == nil || latest.Over():
		return result, err
	}
	parting, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if status, _ := conn.JobStatus(parting, run.ID); status != nil && status.Reason != "" {
		err = fmt.Errorf("%w: %s", err, status.Reason)
	}
	if status, _ := conn.CancelJob(parting, run.ID, false); status != nil && status.Over() {
		return nil, fmt.Errorf("%w; it is %s now", err, status.State)
	}
	return nil, fmt.Errorf("%w; it has been asked to stop", err)
}

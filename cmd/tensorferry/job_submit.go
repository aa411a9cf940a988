package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/submit"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/tensorfile"
	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/pool/api"
	"github.com/tensorferry/tensorferry/internal/wire"
)

type jobSubmit struct {
	connection
	job            submit.Job
	labels, others []string
	metadata       metadataFlag
	secrets        secretFlags
	output         string
}

func jobSubmitCommand() *cobra.Command {
	s := jobSubmit{job: submit.Job{
		Job:      client.Job{Keep: 10 * time.Minute},
		OnSubmit: func(id string) { fmt.Println(printable(id)) },
		OnLog:    func(lines []client.LogLine) { printLines(os.Stderr, lines) },
	}}
	cmd := &cobra.Command{
		Use:   "submit FILE (--worker NAME | --pool URL) (--channel CHANNEL | --graph GRAPH) [--label L]...",
		Short: "Submit a safetensors, npy or npz file as a job, and print its id",
		Long: `Submit a safetensors, npy or npz file as a job, and print its id.

It returns once a worker has taken the job, which goes on without it. With -o or
--wait, it stays until the job ends and prints its log lines to standard error.
If the command gives up or is interrupted before that, the job is cancelled.`,
		Example: "  tensorferry job submit in.safetensors --worker a --channel embed --label gpu=h100 " +
			"-o out.safetensors",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return s.run(cmd, args[0], &s.connection, func() error { return s.submitHere(cmd) })
		},
	}
	s.addOptionalFlags(cmd, "that owns the job; through a coordinator, it may be left out")
	addPoolVariant(cmd, &s.connection, func(_ context.Context, pool *api.Client, args []string) error {
		return s.run(cmd, args[0], new(connection), func() error {
			return s.noteWait(s.job.SubmitToPool(cmd.Context(), pool, s.worker, s.timeout))
		})
	})
	cmd.MarkFlagsOneRequired("worker", "state", "pool")
	flags := cmd.Flags()
	flags.StringVar(&s.job.Channel, "channel", "", "the `CHANNEL` whose runners or consumers should take it")
	flags.StringVar(&s.job.Graph, "graph", "", "the `GRAPH` that should")
	flags.StringArrayVar(&s.labels, "label", nil, "a `LABEL` that the taker must have; may be repeated")
	flags.StringArrayVar(&s.others, "or", nil, "another set of `LABELS` that will do, with commas; may be repeated")
	flags.StringArrayVar(&s.job.Exclude, "exclude", nil, "a `LABEL` that it must not have; may be repeated")
	flags.StringArrayVar(&s.job.Weights, "weights", nil,
		"the `HASH` of weights that its worker must get first; may be repeated")
	flags.StringVar(&s.job.Run, "run", "", "the id of a `RUN`, whose jobs are listed and cancelled together")
	s.secrets.add(cmd)
	s.metadata = addMetadataFlag(cmd)
	addTraceparentFlag(cmd, &s.job.Traceparent, "the job")
	flags.IntVar(&s.job.Attempts, "attempts", 3, "how often it may be begun, if its runner or worker dies")
	flags.BoolVar(&s.job.NoWait, "no-queue", false, "fail if all that match are full")
	flags.Var((*durationFlag)(&s.job.Timeout), "deadline",
		"how long the whole job may take, even after the command has returned")
	flags.Var((*durationFlag)(&s.job.Keep), "keep", "without -o or --wait: how long the result stays under its key")
	flags.BoolVar(&s.job.Wait, "wait", false, "wait until the job has ended")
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

// complete checks the flags, and fills the job in from them.
func (s *jobSubmit) complete(cmd *cobra.Command) error {
	job := &s.job
	if len(s.labels) > 0 {
		job.Labels = append(job.Labels, splitLabels(s.labels...))
	}
	for _, set := range s.others {
		job.Labels = append(job.Labels, splitLabels(set))
	}
	job.Exclude = splitLabels(job.Exclude...)
	if job.Attempts < 1 || job.Keep == 0 {
		return errors.New("--attempts and --keep must be more than zero")
	} else if cmd.Flags().Changed("output") && (s.output == "" || tensorfile.IsStdout(s.output)) {
		return errors.New("-o needs a file, since standard output takes the job's id")
	}
	job.Wait = job.Wait || s.output != ""
	if job.Wait {
		job.Keep = 0
	}
	job.Patience = survey.StartGrace
	if s.timeout > 0 {
		job.Patience = min(survey.StartGrace, s.timeout/2)
	}
	secrets, err := s.secrets.read()
	if err != nil {
		return err
	}
	job.Secrets = secrets
	order := wire.Job{Run: job.Run, Secrets: wire.SecretsOf(secrets), Demand: wire.Demand{
		Channel: job.Channel, Graph: job.Graph, Labels: job.Labels, Exclude: job.Exclude, Weights: job.Weights,
	}}
	return cmp.Or(tensorfile.CheckName(s.output), router.CheckOrder(&order))
}

// run opens the input, which must fit the local worker if there is one, and the output. It then calls submit.
func (s *jobSubmit) run(cmd *cobra.Command, path string, local *connection, submit func() error) error {
	if err := s.complete(cmd); err != nil {
		return usage(err)
	}
	file, err := local.openFile(cmd.Context(), path)
	if err != nil {
		return s.explain(cmd, err)
	}
	defer func() { _ = file.Close() }()
	s.job.Tensors, s.job.Metadata = file.Tensors, s.metadata.with(file)
	if s.output != "" {
		s.job.Output, err = tensorfile.Create(cmd.Context(), s.output)
		if err != nil {
			return s.explain(cmd, err)
		}
		defer s.job.Output.Discard()
	}
	return submit()
}

func (s *jobSubmit) submitHere(cmd *cobra.Command) error {
	return s.with(cmd, func(ctx context.Context, conn *client.Client) error {
		return s.noteWait(s.job.Submit(ctx, cmd.Context(), conn))
	})
}

// noteWait says if the command leaves a job that no runner will take.
func (s *jobSubmit) noteWait(status *client.JobStatus, err error) error {
	if err == nil && !s.job.Wait && status != nil && status.WaitsFor == wire.WaitsForConsumer {
		fmt.Fprintln(os.Stderr, "tensorferry: the channel has no runner, so", printable(status.Reason))
	}
	return err
}

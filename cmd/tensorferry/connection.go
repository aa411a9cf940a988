package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/tensorfile"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// connection holds the flags of a command that talks to a worker.
type connection struct {
	worker  string
	timeout time.Duration
	start   bool // the worker is the default one, and is started if need be
}

func (c *connection) addTimeout(cmd *cobra.Command) {
	c.timeout = 30 * time.Second
	cmd.Flags().Var((*durationFlag)(&c.timeout), "timeout", "how long to wait; 0 waits for ever")
}

func (c *connection) addFlags(cmd *cobra.Command) {
	c.addOptionalFlags(cmd, "to connect to")
	_ = cmd.MarkFlagRequired("worker")
}

// addOptionalFlags is addFlags for a command that can do without --worker.
func (c *connection) addOptionalFlags(cmd *cobra.Command, purpose string) {
	cmd.Flags().Var((*workerFlag)(&c.worker), "worker", "the `NAME` of the worker "+purpose)
	c.addTimeout(cmd)
}

// addDefaultingFlags is addFlags for a command that otherwise uses $TENSORFERRY_WORKER, or else the default worker.
func (c *connection) addDefaultingFlags(cmd *cobra.Command) {
	c.addOptionalFlags(cmd, "to connect to (default: $TENSORFERRY_WORKER, or else the default worker)")
	cmd.PreRun = func(*cobra.Command, []string) {
		named := cmp.Or(c.worker, os.Getenv("TENSORFERRY_WORKER"))
		c.start = named == ""
		c.worker = cmp.Or(named, wire.DefaultWorker)
	}
}

// bounded returns the command's context, limited by --timeout.
func (c *connection) bounded(cmd *cobra.Command) (context.Context, context.CancelFunc) {
	if c.timeout == 0 {
		return context.WithCancel(cmd.Context())
	}
	return context.WithTimeout(cmd.Context(), c.timeout)
}

// dial waits a moment for the worker to appear, and then for as long as it boots.
func (c *connection) dial(ctx context.Context, cmd *cobra.Command) (*client.Client, error) {
	dialer := client.Dialer{Name: "tensorferry " + cmd.Name(), Wait: survey.StartGrace}
	if c.start {
		dialer.Program = "/proc/self/exe"
		return dialer.Dial(ctx, "")
	}
	for {
		conn, err := dialer.Dial(ctx, c.worker)
		if ctx.Err() != nil || !errors.Is(err, client.ErrUnavailable) {
			return conn, err
		}
	}
}

// with runs work on a connection, within --timeout.
func (c *connection) with(cmd *cobra.Command, work func(context.Context, *client.Client) error) error {
	ctx, cancel := c.bounded(cmd)
	defer cancel()
	conn, err := c.dial(ctx, cmd)
	if err == nil {
		defer func() { _ = conn.Close() }()
		err = work(ctx, conn)
	}
	return c.explain(cmd, err)
}

// explain words the end of a context for someone at a terminal.
func (c *connection) explain(cmd *cobra.Command, err error) error {
	why := fmt.Sprintf("timed out after %v", c.timeout)
	if cmd.Context().Err() != nil {
		why = "interrupted"
	}
	for _, ended := range []error{context.DeadlineExceeded, context.Canceled} {
		if errors.Is(err, ended) {
			return reword(err, func(line string) string { return strings.ReplaceAll(line, ended.Error(), why) })
		}
	}
	return err
}

// awaitWorkers gives the workers of some addresses a moment to start. One that
// does not is reported by the request that needs it, for which time is left.
// In a pool, the worker itself waits for the news of a peer.
func (c *connection) awaitWorkers(ctx context.Context, conn *client.Client, addresses ...wire.Address) {
	if !slices.ContainsFunc(addresses, func(a wire.Address) bool { return a.Worker != c.worker }) {
		return
	} else if status, err := conn.Status(ctx); err == nil && status.Pool != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, survey.Grace(ctx))
	defer cancel()
	seen := map[string]bool{c.worker: true}
	for _, address := range addresses {
		if !seen[address.Worker] {
			seen[address.Worker] = true
			if probe, err := (client.Dialer{Name: "probe", Wait: survey.StartGrace}).Dial(ctx,
				address.Worker); err == nil {
				_ = probe.Close()
			}
		}
	}
}

// openFile opens a file of tensors, which may be a pipe that never ends.
func (c *connection) openFile(ctx context.Context, path string) (*tensor.File, error) {
	admit := func(size int64) error { return c.checkFits(ctx, size) }
	return tensorfile.Interruptible(ctx, func() (*tensor.File, error) { return tensor.OpenIf(path, admit) })
}

// checkFits fails if the worker says that it can never take so many bytes, which
// saves unpacking them. Any other trouble is left for the send to report.
func (c *connection) checkFits(ctx context.Context, size int64) error {
	if c.worker == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, survey.StartGrace)
	defer cancel()
	conn, err := client.Dialer{Name: "probe"}.Dial(ctx, c.worker)
	if err != nil {
		return nil //nolint:nilerr // the send reports it
	}
	defer func() { _ = conn.Close() }()
	status, err := conn.Status(ctx)
	if err != nil || size <= status.Arena.LimitBytes {
		return nil //nolint:nilerr // the send reports it
	}
	room, err := conn.Reserve(ctx, tensor.Tensor{DType: tensor.U8, Shape: []int64{size}}) // it may spill
	if err == nil {
		room.Abort()
	}
	if errors.Is(err, client.ErrTooLarge) {
		return err
	}
	return nil
}

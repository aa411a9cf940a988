package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// durationFlag is a duration that is not negative.
type durationFlag time.Duration

func (d *durationFlag) Type() string { return "DURATION" }

func (d *durationFlag) String() string {
	if *d == 0 {
		return "0"
	}
	return time.Duration(*d).String()
}

func (d *durationFlag) Set(text string) error {
	value, err := units.ParseDuration(text)
	*d = durationFlag(value)
	return err
}

// workerFlag is the name of a worker.
type workerFlag string

func (w *workerFlag) Type() string   { return "NAME" }
func (w *workerFlag) String() string { return string(*w) }

func (w *workerFlag) Set(text string) error {
	*w = workerFlag(text)
	return wire.CheckWorkerName(text)
}

// metadataFlag is entries to add to a file's metadata.
type metadataFlag map[string]string

func (m *metadataFlag) add(cmd *cobra.Command) {
	*m = make(metadataFlag)
	cmd.Flags().Var(m, "metadata", "a `NAME=VALUE` to add to the file's metadata")
}

func (m *metadataFlag) Type() string   { return "NAME=VALUE" }
func (m *metadataFlag) String() string { return "" }

func (m *metadataFlag) Set(pair string) error {
	name, value, ok := strings.Cut(pair, "=")
	if !ok {
		return errors.New("it is not of the form NAME=VALUE")
	}
	(*m)[name] = value
	return nil
}

func (m *metadataFlag) with(file *tensor.File) map[string]string {
	all := make(map[string]string)
	maps.Copy(all, file.Metadata)
	maps.Copy(all, *m)
	return all
}

// startGrace is how long a command waits for a worker that is not there yet, as
// when a script has only just started it in the background.
const startGrace = 2 * time.Second

// connection holds the flags of a command that talks to a worker.
type connection struct {
	worker  string
	timeout time.Duration
}

func (c *connection) addTimeout(cmd *cobra.Command) {
	c.timeout = 30 * time.Second
	cmd.Flags().Var((*durationFlag)(&c.timeout), "timeout", "how long to wait; 0 waits for ever")
}

func (c *connection) addFlags(cmd *cobra.Command) {
	cmd.Flags().Var((*workerFlag)(&c.worker), "worker", "the `NAME` of the worker to connect to")
	_ = cmd.MarkFlagRequired("worker")
	c.addTimeout(cmd)
}

// bounded returns the command's context, limited by --timeout.
func (c *connection) bounded(cmd *cobra.Command) (context.Context, context.CancelFunc) {
	if c.timeout == 0 {
		return context.WithCancel(cmd.Context())
	}
	return context.WithTimeout(cmd.Context(), c.timeout)
}

func (c *connection) dial(ctx context.Context, cmd *cobra.Command) (*client.Client, error) {
	return dialWhenBooted(ctx, "tensorferry "+cmd.Name(), c.worker)
}

// dialWhenBooted waits a moment for a worker to appear, and then for as long as it boots.
func dialWhenBooted(ctx context.Context, name, worker string) (*client.Client, error) {
	for {
		conn, err := client.Dialer{Name: name, Wait: startGrace}.Dial(ctx, worker)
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
			lines := errorLines(err)
			for i, line := range lines {
				lines[i] = strings.ReplaceAll(line, ended.Error(), why)
			}
			return errorOfLines(lines)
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
	grace := startGrace
	if deadline, ok := ctx.Deadline(); ok {
		grace = min(grace, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	seen := map[string]bool{c.worker: true}
	for _, address := range addresses {
		if !seen[address.Worker] {
			seen[address.Worker] = true
			if probe, err := (client.Dialer{Name: "probe", Wait: startGrace}).Dial(ctx, address.Worker); err == nil {
				_ = probe.Close()
			}
		}
	}
}

// interruptible makes a call that a pipe can block for ever. If ctx ends first,
// the call is left behind for the process's exit to end.
func interruptible[T any](ctx context.Context, call func() (T, error)) (zero T, _ error) {
	if err := ctx.Err(); err != nil {
		return zero, err
	}
	var result T
	ended := make(chan error, 1)
	go func() {
		var err error
		result, err = call()
		ended <- err
	}()
	select {
	case err := <-ended:
		return result, err
	case <-ctx.Done():
		return zero, ctx.Err()
	}
}

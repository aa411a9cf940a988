//go:build cgo

package client_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// interrupter makes contexts that end at about the moment when a call is answered.
type interrupter struct {
	delay time.Duration
	calls int // whose context had ended when they returned
}

func (i *interrupter) more() bool { return i.calls < either(300, 20_000) }

// run makes one call. The delay shrinks when the call wins, and grows when the context does.
func (i *interrupter) run(t *testing.T, call func(context.Context) error) error {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	cancelled := make(chan struct{})
	go func(at time.Time) {
		defer close(cancelled)
		for time.Now().Before(at) && ctx.Err() == nil {
			runtime.Gosched()
		}
		cancel()
	}(time.Now().Add(rand.N(2*i.delay + 1)))
	err := call(ctx)
	if ctx.Err() != nil {
		i.calls++
	}
	cancel()
	<-cancelled
	if err == nil {
		i.delay -= i.delay / 8
	} else {
		i.delay = min(i.delay+i.delay/8+time.Microsecond, 10*time.Millisecond)
	}
	return err
}

// until repeats a call until it is not interrupted.
func (i *interrupter) until(t *testing.T, call func(context.Context) error) {
	t.Helper()
	for {
		err := i.run(t, call)
		if !errors.Is(err, context.Canceled) {
			require.NoError(t, err)
			return
		}
	}
}

func TestInterruptedCallsLoseNothing(t *testing.T) {
	t.Parallel()
	for name, round := range map[string]func(*testing.T, *interrupter, *client.Client, int){
		"Recv": func(t *testing.T, i *interrupter, c *client.Client, number int) {
			receipt := c.Start(t.Context(), message("a/in", number, 8))
			var pass *client.Pass
			i.until(t, func(ctx context.Context) (err error) { pass, err = c.Recv(ctx, "in"); return err })
			require.False(t, pass.Redelivered())
			checkAndClose(t, pass, number)
			require.NoError(t, receipt.Done(t.Context()))
		},
		"RecvMany": func(t *testing.T, i *interrupter, c *client.Client, number int) {
			send(t, c, message("a/in", number, 8), message("a/in", number+1, 8))
			var passes []*client.Pass
			i.until(t, func(ctx context.Context) (err error) { passes, err = c.RecvMany(ctx, "in", 5); return err })
			require.Len(t, passes, 2)
			checkAndClose(t, passes[0], number)
			checkAndClose(t, passes[1], number+1)
		},
		"Await": func(t *testing.T, i *interrupter, c *client.Client, number int) {
			c.Start(t.Context(), keyed("k", number, 8))
			var pass *client.Pass
			i.until(t, func(ctx context.Context) (err error) { pass, err = c.Await(ctx, "a/k"); return err })
			checkAndClose(t, pass, number)
			require.NoError(t, c.Drop(t.Context(), "a/k"))
		},
		"Send": func(t *testing.T, i *interrupter, c *client.Client, number int) {
			m := message("a/in", number, 8+number%2*mib)
			err := i.run(t, func(ctx context.Context) error { return c.Send(ctx, m) })
			failure, _ := errors.AsType[*client.SendError](err)
			arrived, purgeErr := c.Purge(t.Context(), "a/in")
			require.NoError(t, purgeErr)
			if failure == nil || failure.Outcomes[0].Result != client.Unknown {
				require.Equal(t, err == nil, arrived == 1, "the send said %v", err)
			}
		},
		"SubmitJob": func(t *testing.T, i *interrupter, c *client.Client, number int) {
			var run *client.JobRun
			job := echoJob(number)
			i.until(t, func(ctx context.Context) (err error) { run, err = c.SubmitJob(ctx, job); return err })
			result, err := run.Wait(t.Context())
			require.NoError(t, err)
			checkAndClose(t, result, number)
		},
		"Wait": func(t *testing.T, i *interrupter, c *client.Client, number int) {
			awaitResult(t, i, startJob(t, c, echoJob(number)), number)
		},
		"Wait for a detached job": func(t *testing.T, i *interrupter, c *client.Client, number int) {
			job := echoJob(number)
			job.Keep = time.Hour
			run := startJob(t, c, job)
			awaitResult(t, i, run, number)
			require.NoError(t, c.Drop(t.Context(), "a/job/"+run.ID))
		},
		"Submit and Next": func(t *testing.T, i *interrupter, c *client.Client, _ int) {
			var chunks []int
			err := i.run(t, func(ctx context.Context) error {
				inputs := []tensor.Tensor{numbers("x", nil, 0)}
				s, err := c.Submit(ctx, client.Request{Graph: "streaming", Inputs: inputs, Params: []byte("3")})
				if err != nil {
					return err
				}
				defer s.Close()
				for {
					output, err := s.Next()
					if err == io.EOF {
						return nil
					} else if err != nil {
						return err
					}
					chunks = append(chunks, int(output.Loops[0]))
					output.Release()
				}
			})
			require.True(t, slices.Equal([]int{0, 1, 2}[:len(chunks)], chunks), "got %v", chunks)
			if len(chunks) < 3 {
				require.ErrorIs(t, err, context.Canceled)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			a := startWorker(t)
			serveChunks(t, a)
			serveEcho(t, a)
			c, i := a.dial("caller"), new(interrupter)
			for number := 0; i.more(); number++ {
				round(t, i, c, number)
			}
			awaitEmpty(a)
		})
	}
}

func awaitResult(t *testing.T, i *interrupter, run *client.JobRun, number int) {
	t.Helper()
	var result *client.Pass
	i.until(t, func(ctx context.Context) (err error) { result, err = run.Wait(ctx); return err })
	checkAndClose(t, result, number)
}

func TestReceivesThatTimeOutLoseAndReorderNothing(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *testWorker) {
		writer, reader, ctx := from.dial("writer"), to.dial("reader"), soon(t)
		count := either(300, 1200)
		sent := background(t, func() (err error) {
			for i := 0; i < count && err == nil; i++ {
				err = writer.Send(ctx, message(to.at("x"), i, 64))
			}
			return err
		})
		for next, try := 0, 0; next < count; try++ {
			require.NoError(t, ctx.Err())
			p, err := reader.Recv(within(t, time.Duration(try%40)*10*time.Microsecond), "x")
			if err != nil {
				require.ErrorIs(t, err, context.DeadlineExceeded)
				continue
			}
			require.NoError(t, expect(t, next, p, nil).Close())
			next++
		}
		require.NoError(t, sent())
	})
}

func TestADialThatRunsOutOfTimeSaysThatNoWorkerRuns(t *testing.T) {
	t.Parallel()
	dialer := client.Dialer{Dir: t.TempDir(), Wait: waitLimit}
	for _, limit := range []time.Duration{0, moment} {
		_, err := dialer.Dial(within(t, limit), "nobody")
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorIs(t, err, client.ErrUnreachable)
	}
}

package e2e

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
			job := work(number, "")
			i.until(t, func(ctx context.Context) (err error) { run, err = c.SubmitJob(ctx, job); return err })
			result, err := run.Wait(t.Context())
			require.NoError(t, err)
			checkAndClose(t, result, number)
		},
		"Wait": func(t *testing.T, i *interrupter, c *client.Client, number int) {
			awaitResult(t, i, startJob(t, c, work(number, "")), number)
		},
		"Wait for a detached job": func(t *testing.T, i *interrupter, c *client.Client, number int) {
			job := work(number, "")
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
			a := newHost(t).worker("a")
			serveChunks(t, a, 8)
			serveWith(t, a, echo)
			c, i := a.dial("caller"), new(interrupter)
			for number := 0; i.more(); number++ {
				round(t, i, c, number)
			}
			awaitEmpty(a)
		})
	}
}

func echo(_ context.Context, job *client.Assignment) error {
	job.SetResult(job.Input.Tensors(), job.Input.Metadata())
	return nil
}

func checkAndClose(t *testing.T, pass *client.Pass, number int) {
	t.Helper()
	require.Equal(t, number, numberOf(pass))
	require.NoError(t, verify(pass))
	require.NoError(t, pass.Close())
}

func awaitResult(t *testing.T, i *interrupter, run *client.JobRun, number int) {
	t.Helper()
	var result *client.Pass
	i.until(t, func(ctx context.Context) (err error) { result, err = run.Wait(ctx); return err })
	checkAndClose(t, result, number)
}

func TestAPanicPutsAPassBack(t *testing.T) {
	t.Parallel()
	for name, handle := range map[string]func(*client.Client, *client.Pass){
		"Close of the pass": func(_ *client.Client, p *client.Pass) {
			defer p.Close() //nolint:errcheck // as users write it
			panic("as asked")
		},
		"Close in a function": func(_ *client.Client, p *client.Pass) {
			defer func() { _ = p.Close() }()
			panic("as asked")
		},
		"CloseAll": func(_ *client.Client, p *client.Pass) {
			defer func() { _ = client.CloseAll([]*client.Pass{p}) }()
			panic("as asked")
		},
		"Close of the client": func(c *client.Client, _ *client.Pass) {
			defer func() { _ = c.Close() }()
			panic("as asked")
		},
	} {
		t.Run(name, func(t *testing.T) {
			a := newHost(t).worker("a")
			c, other := a.dial("consumer"), a.dial("other")
			receipt := submit(t, other, message("a/in", 1, 8))
			pass := receive(t, c, "in", 1)
			require.Panics(t, func() { handle(c, pass) })
			a.awaitPutBack(1)
			again := receive(t, other, "in", 1)
			require.True(t, again.Redelivered())
			require.NoError(t, again.Close())
			require.NoError(t, receipt.Done(soon(t)))
		})
	}
}

// awaitPutBack waits until no consumer has a pass of the worker's one channel, and checks how many wait there.
func (w *worker) awaitPutBack(depth int) {
	w.t.Helper()
	waiting := 0
	w.await("has had its passes ended", func(s *client.Status) bool {
		if len(s.Channels) == 0 {
			return true
		}
		waiting = s.Channels[0].Depth
		return s.Channels[0].Unfinished == 0
	})
	require.Equal(w.t, depth, waiting)
}

func TestPassesThatWereNeverTouchedGoBackAsNew(t *testing.T) {
	t.Parallel()
	for name, leave := range map[string]func(*client.Client, []*client.Pass){
		"return": func(c *client.Client, _ []*client.Pass) { _ = c.Close() },
		"collection": func(c *client.Client, _ []*client.Pass) {
			runtime.GC()
			_ = c.Close()
		},
		"panic": func(_ *client.Client, passes []*client.Pass) {
			defer func() { _ = recover() }()
			defer func() { _ = client.CloseAll(passes) }()
			panic("as asked")
		},
	} {
		t.Run(name, func(t *testing.T) {
			a := newHost(t).worker("a")
			c, other := a.dial("consumer"), a.dial("other")
			sendEach(t, other, 10, func(i int) client.Message { return message("a/in", i, 8) })
			passes, err := c.RecvMany(soon(t), "in", 10)
			require.NoError(t, err)
			require.Len(t, passes, 10)
			for number, pass := range passes[:3] {
				checkAndClose(t, pass, number)
			}
			leave(c, passes)
			a.awaitPutBack(7)
			for number := 3; number < 10; number++ {
				require.False(t, receive(t, other, "in", number).Redelivered())
				require.NoError(t, passes[number].Release())
			}
		})
	}
}

func TestAPanicInAWatcherLosesNoOutcome(t *testing.T) {
	a := newHost(t).worker("a")
	serveWith(t, a, echo)
	job, panicked := work(1, ""), false
	job.Watch = func(status *client.JobStatus, _ []client.LogLine) {
		if status.Over() && !panicked {
			panicked = true
			panic("as asked")
		}
	}
	run := startJob(t, a.dial("submitter"), job)
	require.Panics(t, func() { _, _ = run.Wait(soon(t)) })
	result, err := run.Wait(within(t, 5*time.Second))
	require.NoError(t, err)
	checkAndClose(t, result, 1)
	awaitEmpty(a)
}

func TestAPanicInSteeringLosesNoTurn(t *testing.T) {
	a := newHost(t).worker("a")
	serveChunks(t, a, 8)
	turns := 0
	steer := func(after string) (client.Walk, error) {
		turns++
		if turns == 1 {
			panic("as asked")
		} else if after == "" {
			return client.Walk{Name: "only"}, nil
		}
		return client.Walk{}, nil
	}
	s, err := a.dial("client").Submit(within(t, 10*time.Second), client.Request{
		Graph: "streaming", Inputs: []tensor.Tensor{numbers("x", nil, 0)}, Params: []byte("2"),
		Steer: map[string]func(string) (client.Walk, error){"main": steer},
	})
	require.NoError(t, err)
	require.Panics(t, func() { _, _ = s.Next() })
	got, err := collect(s, -1)
	require.NoError(t, err)
	require.Len(t, got["chunk"], 2)
}

func TestAJobThatNeverReachedItsRunnerLosesNoAttempt(t *testing.T) {
	t.Parallel()
	for _, way := range []string{"context", "Close"} {
		t.Run(way, func(t *testing.T) {
			a := newHost(t).worker("a")
			owner, c := a.dial("owner"), a.dial("runner")
			ctx, stop := context.WithCancel(soon(t))
			defer stop()
			begun := make(chan struct{}, 2)
			block := func(ctx context.Context, _ *client.Assignment) error {
				begun <- struct{}{}
				<-ctx.Done()
				return ctx.Err()
			}
			served := background(t, func() error {
				return c.ServeJobs(ctx, client.JobRunner{Channel: "work", Concurrency: 2, Handle: block})
			})
			a.await("has the runner", func(s *client.Status) bool { return len(s.Runners) == 1 })
			job := work(1, "")
			job.Attempts = 1
			first := startJob(t, owner, job)
			<-begun

			// The worker gives the runner a second job before it reads that the runner has stopped.
			a.pause()
			var second *client.JobRun
			submitted := background(t, func() (err error) { second, err = owner.SubmitJob(soon(t), job); return err })
			time.Sleep(moment)
			if way == "Close" {
				require.NoError(t, c.Close())
			} else {
				stop()
			}
			require.Error(t, served())
			a.resume()
			require.NoError(t, submitted())

			_, err := first.Wait(soon(t))
			require.ErrorIs(t, err, client.ErrLost, "an attempt that had begun counts")
			serveWith(t, a, echo)
			_, err = second.Wait(soon(t))
			require.NoError(t, err)
		})
	}
}

func TestCallsKeepTheirDeadlinesAgainstAStoppedWorker(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	c := a.dial("caller")
	a.pause()
	defer a.resume()
	dial := func(ctx context.Context, wait time.Duration) error {
		_, err := client.Dialer{Dir: h.dir, Wait: wait}.Dial(ctx, "a")
		return err
	}
	submitJob := func(ctx context.Context, timeout time.Duration) error {
		job := work(1, "")
		job.Timeout, job.NoWait = timeout, true
		_, err := c.SubmitJob(ctx, job)
		return err
	}
	long, short := within(t, 10*time.Second), within(t, moment)
	byContext := []func() error{
		background(t, func() error { return dial(short, waitLimit) }),
		background(t, func() error { return submitJob(short, 0) }),
	}
	byWait := background(t, func() error { return dial(long, moment) })
	byTimeout := background(t, func() error { return submitJob(long, moment) })
	for _, wait := range byContext {
		assert.ErrorIs(t, wait(), context.DeadlineExceeded)
	}
	assert.ErrorIs(t, byWait(), client.ErrUnavailable)
	assert.ErrorIs(t, byTimeout(), client.ErrExpired)
	assert.NoError(t, long.Err())
}

//go:build cgo

package client_test

import (
	"io"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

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
			a := startWorker(t)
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
func (w *testWorker) awaitPutBack(depth int) {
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
			a := startWorker(t)
			c, other := a.dial("consumer"), a.dial("other")
			for number := range 10 {
				send(t, other, message("a/in", number, 8))
			}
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
	a := startWorker(t)
	serveEcho(t, a)
	job, panicked := echoJob(1), false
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
	a := startWorker(t)
	serveChunks(t, a)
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
	defer s.Close()
	require.Panics(t, func() { _, _ = s.Next() })
	for range 2 {
		output, err := s.Next()
		require.NoError(t, err)
		require.Equal(t, "chunk", output.Name)
		output.Release()
	}
	_, err = s.Next()
	require.ErrorIs(t, err, io.EOF)
}

//go:build cgo

package client_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/worker"
)

// waitLimit bounds every wait. It is generous, since no test is about speed.
const waitLimit = 30 * time.Second

// moment is how long a test watches for something that must not happen.
const moment = 200 * time.Millisecond

// eventually polls until check returns true. Otherwise it fails, with what
// check saw last.
func eventually(t *testing.T, what string, check func() (ok bool, saw any)) {
	t.Helper()
	for deadline := time.Now().Add(waitLimit); ; time.Sleep(5 * time.Millisecond) {
		ok, saw := check()
		if ok {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s; last saw %+v", what, saw)
		}
	}
}

// within returns a context that ends after d, or with the test.
func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func soon(t *testing.T) context.Context { return within(t, waitLimit) }

// background runs a call on a goroutine. The function it returns waits for it.
func background(t *testing.T, call func() error) (wait func() error) {
	ended := make(chan error, 1)
	go func() { ended <- call() }()
	return func() error {
		t.Helper()
		select {
		case err := <-ended:
			return err
		case <-time.After(2 * waitLimit):
			t.Fatal("a call does not return")
			return nil
		}
	}
}

// testWorker is a worker in the test's own process, with an arena of one 8 MiB segment.
type testWorker struct {
	t         *testing.T
	dir, name string
	observer  *client.Client
}

// startWorker starts the worker "a" in a new runtime directory, and makes the test parallel.
func startWorker(t *testing.T) *testWorker {
	t.Parallel()
	return startWorkerIn(t, t.TempDir(), "a")
}

func startWorkerIn(t *testing.T, dir, name string) *testWorker {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	running, err := worker.Start(worker.Config{
		Name: name, Dir: dir, Device: "cpu", Arena: 8 * mib, Log: slog.New(slog.NewTextHandler(log, nil)),
	})
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, running.Close())
		assert.NoError(t, log.Close())
		text, err := os.ReadFile(log.Name())
		assert.NoError(t, err)
		assert.NotContains(t, string(text), "dropped a client", "our client must never break the protocol")
		if t.Failed() {
			t.Logf("worker %s:\n%s", name, text)
		}
	})
	w := &testWorker{t: t, dir: dir, name: name}
	w.observer = w.dial("observer")
	return w
}

// onBothPaths runs a test with the consumer's worker being the producer's, and
// again with it being a peer. The producer's is named a.
func onBothPaths(t *testing.T, test func(t *testing.T, from, to *testWorker)) {
	t.Parallel()
	t.Run("one worker", func(t *testing.T) {
		a := startWorker(t)
		test(t, a, a)
		awaitEmpty(a)
	})
	t.Run("through a peer", func(t *testing.T) {
		a := startWorker(t)
		b := startWorkerIn(t, a.dir, "b")
		test(t, a, b)
		awaitEmpty(a, b)
	})
}

func (w *testWorker) at(name string) string { return w.name + "/" + name }

// dial connects a client, which is closed with the test.
func (w *testWorker) dial(name string) *client.Client {
	w.t.Helper()
	c, err := client.Dialer{Dir: w.dir, Name: name, Wait: waitLimit}.Dial(soon(w.t), w.name)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { _ = c.Close() })
	_, err = c.Status(soon(w.t)) // from now on, status counts it
	require.NoError(w.t, err)
	return c
}

func (w *testWorker) status() *client.Status {
	w.t.Helper()
	status, err := w.observer.Status(soon(w.t))
	require.NoError(w.t, err)
	return status
}

func (w *testWorker) await(what string, check func(*client.Status) bool) {
	w.t.Helper()
	eventually(w.t, "worker "+w.name+" "+what, func() (bool, any) {
		status := w.status()
		return check(status), status
	})
}

func (w *testWorker) awaitUsed(bytes int64) {
	w.t.Helper()
	w.await(fmt.Sprintf("uses %d bytes", bytes), func(s *client.Status) bool { return s.Arena.UsedBytes == bytes })
}

// staysAt checks that the used bytes reach a figure, and do not leave it.
func (w *testWorker) staysAt(bytes int64) {
	w.t.Helper()
	w.awaitUsed(bytes)
	time.Sleep(moment)
	require.Equal(w.t, bytes, w.status().Arena.UsedBytes)
}

func (w *testWorker) awaitWaitingSends(count int) {
	w.t.Helper()
	w.await(fmt.Sprintf("has %d waiting sends", count), func(s *client.Status) bool { return s.WaitingSends == count })
}

// awaitEmpty waits until the workers keep nothing for anyone.
func awaitEmpty(workers ...*testWorker) {
	for _, w := range workers {
		w.t.Helper()
		w.await("is empty", func(s *client.Status) bool {
			return s.Arena.UsedBytes == 0 && s.Arena.SpilledBytes == 0 && s.Tensors == 0 && s.WaitingSends == 0 &&
				len(s.Holders) == 0 && len(s.Channels) == 0 && len(s.Keys) == 0
		})
	}
}

// churn overwrites all of the arena that is free, so that a view whose hold
// has gone too early changes.
func (w *testWorker) churn() {
	w.t.Helper()
	c := w.dial("churn")
	for c.TrySend(soon(w.t), message(w.at("churn"), 0xC0FFEE, 256*kib)) == nil {
	}
	_, err := c.Purge(soon(w.t), w.at("churn"))
	require.NoError(w.t, err)
	require.NoError(w.t, c.Close())
}

package e2e

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// loads each bring a worker up to n of something, use every one, and take them away again.
var loads = []struct {
	what  string
	usual int
	run   func(t *testing.T, a *worker, n int)
}{
	{"tensors in a pass", 25_000, func(t *testing.T, a *worker, n int) {
		c, m := a.dial("load"), message("a/x", 1, slices.Repeat([]int{8}, n)...)
		for i := range 10 {
			m.Tensors[0].Name = fmt.Sprint("first", i) // so that no layout is cached
			send(t, c, m)
			p, err := c.Recv(soon(t), "x")
			require.NoError(t, err)
			require.NoError(t, p.Close())
		}
	}},
	{"channels", 6000, func(t *testing.T, a *worker, n int) {
		c := a.dial("load")
		sendEach(t, c, n, func(i int) client.Message { return message(fmt.Sprint("a/c", i), i, 8) })
		a.status()
		atOnce(t, n, func(i int) error { return closed(c.Recv(t.Context(), fmt.Sprint("c", i))) })
	}},
	{"keys", 25_000, func(t *testing.T, a *worker, n int) {
		c := a.dial("load")
		sendEach(t, c, n, func(i int) client.Message { return keyed(fmt.Sprint("k", i), i, 8) })
		a.status()
		atOnce(t, n, func(i int) error {
			key := fmt.Sprint("a/k", i)
			return errors.Join(closed(c.Fetch(t.Context(), key)), c.Drop(t.Context(), key))
		})
	}},
	{"queued passes", 50_000, func(t *testing.T, a *worker, n int) {
		c := a.dial("load")
		sendEach(t, c, n, func(i int) client.Message { return message(fmt.Sprint("a/c", i%4), i, 8) })
		a.status()
		for left := n; left > 0; {
			for i := range 4 {
				passes, err := c.RecvMany(soon(t), fmt.Sprint("c", i), 500)
				require.NoError(t, err)
				require.NoError(t, client.CloseAll(passes))
				left -= len(passes)
			}
		}
	}},
	{"connections", 400, func(t *testing.T, a *worker, n int) {
		needFiles(t, 16_000)
		clients := make([]*client.Client, n)
		atOnce(t, n, func(i int) (err error) {
			clients[i], err = (client.Dialer{Dir: a.host.dir}).Dial(t.Context(), "a")
			if err != nil {
				return err
			}
			return clients[i].Send(t.Context(), message("a/x", i, 8))
		})
		a.status()
		atOnce(t, n, func(i int) error { return errors.Join(closed(clients[i].Recv(t.Context(), "x")), clients[i].Close()) })
	}},
	{"graph nodes", 400, func(t *testing.T, a *worker, n int) {
		c, runner := a.dial("load"), client.Runner{Graph: "g", Nodes: make(map[string]client.Node)}
		for i := range n {
			runner.Nodes[fmt.Sprint("n", i)] = client.Node{Handle: func(_ context.Context, batch []*client.Task) error {
				for _, task := range batch {
					x, _ := task.Input("x")
					task.Output("x", numbers("", nil, valuesOf(x)[0]+1))
				}
				return nil
			}}
		}
		require.NoError(t, c.Deploy(soon(t), chainGraph("g", n)))
		ctx, cancel := context.WithCancel(t.Context())
		serving := a.dial("runner")
		served := background(t, func() error { return serving.Serve(ctx, runner) })
		a.await("has the runner", func(s *client.Status) bool { return len(s.Graphs[0].Missing) == 0 })
		atOnce(t, 16, func(int) error {
			s, err := c.Submit(t.Context(), client.Request{Graph: "g", Inputs: []tensor.Tensor{numbers("x", nil, 0)}})
			if err != nil {
				return err
			}
			got, err := collect(s, -1)
			assert.Equal(t, []int64{int64(n)}, got["x"])
			return err
		})
		cancel()
		_ = served()
	}},
	{"jobs", 6000, func(t *testing.T, a *worker, n int) {
		c, job := a.dial("load"), work(0, "")
		job.Patience = time.Hour
		runs := make([]*client.JobRun, n)
		atOnce(t, n, func(i int) (err error) { runs[i], err = c.SubmitJob(t.Context(), job); return err })
		a.jobRunner("work 64")
		for _, run := range runs {
			_, err := outcome(t.Context(), run, job)
			require.NoError(t, err)
		}
	}},
}

// atOnce makes n calls, 256 at a time.
func atOnce(t *testing.T, n int, call func(i int) error) {
	failures := make([]error, 256)
	var all sync.WaitGroup
	for g := range failures {
		all.Go(func() {
			for i := g; i < n && failures[g] == nil; i += len(failures) {
				failures[g] = call(i)
			}
		})
	}
	all.Wait()
	require.NoError(t, cmp.Or(failures...))
}

func closed(p *client.Pass, err error) error {
	if err != nil {
		return err
	}
	return errors.Join(verify(p), p.Close())
}

func cpuTime(t *testing.T, pid int) time.Duration {
	var used unix.Timespec
	require.NoError(t, unix.ClockGettime(int32(^pid<<3|2), &used)) // as clock_getcpuclockid gives it
	return time.Duration(used.Nano())
}

// It prints the table of docs/reference/limits.md. A cost that is quadratic would grow a hundredfold.
func TestCostsGrowLinearly(t *testing.T) {
	if !*thorough {
		t.Skip("it needs -thorough")
	}
	t.Setenv("TENSORFERRY_SPIN", "0s") // polling takes whatever time is idle
	plain, err := plainBinary()
	require.NoError(t, err)
	for _, load := range loads {
		t.Run(load.what, func(t *testing.T) {
			var cpu [2]time.Duration
			var peak [2]float64
			for i, n := range []int{load.usual, 10 * load.usual} {
				h := newSerialHost(t)
				h.binary = plain
				a := h.worker("a", "--arena", "256MiB", "--segment", "8MiB")
				idleCPU, idlePeak := cpuTime(t, a.pid()), a.peakBytes()
				load.run(t, a, n)
				cpu[i], peak[i] = cpuTime(t, a.pid())-idleCPU, float64(a.peakBytes()-idlePeak)/mib
				awaitEmpty(a)
				a.kill()
			}
			fmt.Printf("| %s | %d | %.2f s | %.2f s | %.1f | %.0f MiB | %.0f MiB | %.1f |\n", load.what, load.usual,
				cpu[0].Seconds(), cpu[1].Seconds(), float64(cpu[1])/float64(cpu[0]), peak[0], peak[1], peak[1]/peak[0])
			assert.Less(t, cpu[1], 25*cpu[0])
			assert.Less(t, peak[1], 25*peak[0])
		})
	}
}

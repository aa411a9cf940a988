package e2e

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func (g *counting) succeeds(c *client.Client, x int64) {
	g.t.Helper()
	s, err := count(soon(g.t), c, x, "")
	require.NoError(g.t, err)
	got, err := collect(s, -1)
	require.NoError(g.t, err)
	require.Equal(g.t, counted(x), got)
}

func TestTenThousandRequestsLeaveNothing(t *testing.T) {
	g := newCounting(plainHost(t))
	requests := int64(scaled(10_000))
	var next, cancelled atomic.Int64
	var running sync.WaitGroup
	for _, c := range []*client.Client{g.a.dial("one"), g.c.dial("other")} {
		for range 150 {
			running.Go(func() {
				for x := next.Add(1); x <= requests; x = next.Add(1) {
					cancelAfter := -1
					if x%5 == 0 {
						cancelAfter = rand.IntN(len(counted(x)["n"]) + 1)
					}
					s, err := count(t.Context(), c, x, "")
					if !assert.NoError(t, err) {
						return
					}
					if got, err := collect(s, cancelAfter); cancelAfter >= 0 && errors.Is(err, client.ErrCancelled) {
						cancelled.Add(1)
					} else if !assert.NoError(t, err) || !assert.Equal(t, counted(x), got) {
						return
					}
				}
			})
		}
	}
	running.Wait()
	t.Logf("%d of the %d cancels came before the end", cancelled.Load(), requests/5)
	require.Positive(t, cancelled.Load()) // how many do depends on the machine's speed
	awaitNoRequests(g.a, g.b, g.c)
	for name, p := range g.runners {
		eventually(t, name+" was told that all its requests are gone", func() (bool, any) {
			log := p.stdout.String()
			return strings.LastIndex(log, "idle") > strings.LastIndex(log, "busy"), nil
		})
	}
	require.Positive(t, g.a.status().Graphs[0].Speculated)
}

func TestAFailedRequestNamesItsCauseAndSparesTheOthers(t *testing.T) {
	g := newCounting(newHost(t))
	c := g.c.dial("client")
	for params, cause := range map[string]string{
		"fail": `node "count" on worker "a" failed the request: as asked`, "misspell": `it has no output "m"`,
		"flood": `the outputs of node "count" on worker "a" could not be staged: the send needs 16 MiB`,
		"wait":  "deadline exceeded",
	} {
		ctx := soon(t)
		if params == "wait" {
			ctx = within(t, moment)
		}
		s, err := count(ctx, c, 1, params)
		require.NoError(t, err)
		_, err = collect(s, -1)
		require.ErrorContains(t, err, cause)
		awaitNoRequests(g.a, g.b, g.c)
	}
	_, err := c.Submit(soon(t), client.Request{Graph: "counting"})
	require.ErrorContains(t, err, `the request has no input "x"`)
	_, err = c.Submit(soon(t), client.Request{Graph: "other"})
	require.ErrorIs(t, err, client.ErrNotFound)

	doomed := g.c.dial("doomed")
	waiting, err := count(soon(t), doomed, 1, "wait")
	require.NoError(t, err)
	eventually(t, "the stall explains itself", func() (bool, any) {
		list := g.run("graph list")
		return strings.Contains(list, waiting.ID) && strings.Contains(list, `was put off by its runner`) && strings.Contains(list, `lacks input "n", from node "count"`), list
	})
	require.Contains(t, g.run("status --worker c"), `its stream has 0 of the 3 items`)
	g.succeeds(c, 3)
	require.NoError(t, doomed.Close())
	awaitNoRequests(g.a, g.b, g.c)
}

func TestADeadRunnerOrWorkerFailsOnlyItsRequests(t *testing.T) {
	g := newCounting(newHost(t))
	c := g.c.dial("client")
	stuck := func() (*client.Submission, func() error) {
		s, err := count(soon(t), c, 1, "wait")
		require.NoError(t, err)
		return s, background(t, func() error { _, err := collect(s, -1); return err })
	}
	_, onA := stuck()
	spared, onB := stuck()
	g.a.await("has a request", func(s *client.Status) bool { return s.Graphs[0].Handles == 1 })
	g.runners["seed,count@a"].kill()
	require.ErrorContains(t, onA(), `on worker "a", client e2e.test`)
	g.succeeds(c, 2)

	g.startRunner("a", "seed,count")
	g.run("graph deploy graph.yaml --wait --worker c")
	g.c.await("has one request", func(s *client.Status) bool { return s.Graphs[0].Active == 1 })
	_, onA = stuck()
	g.a.kill()
	require.ErrorContains(t, onA(), `worker "a" was lost`)
	g.succeeds(c, 3)
	spared.Cancel()
	require.ErrorIs(t, onB(), client.ErrCancelled)
	awaitNoRequests(g.b, g.c)

	g.a = g.worker("a")
	g.a.await("has the graph again", func(s *client.Status) bool { return len(s.Graphs) == 1 })
}

func TestADrainLetsRequestsFinish(t *testing.T) {
	g := newCounting(newHost(t))
	c := g.c.dial("client")
	g.runners["seed,count@a"].pause()
	s, err := count(soon(t), c, 1, "")
	require.NoError(t, err)
	g.a.await("has the request", func(s *client.Status) bool { return s.Graphs[0].Handles == 1 })
	g.a.signal(syscall.SIGTERM)
	g.c.await("knows of the drain", func(s *client.Status) bool { return len(s.Graphs[0].Missing) == 1 })
	g.succeeds(c, 2)
	g.succeeds(c, 3)
	g.runners["seed,count@a"].resume()
	got, err := collect(s, -1)
	require.NoError(t, err)
	require.Equal(t, counted(1), got)
	g.a.exits(0)
}

func TestAGoClientSteers(t *testing.T) {
	g := newCounting(newHost(t))
	walks := []client.Walk{{Name: "begin"}, {Name: "count", Inputs: []tensor.Tensor{numbers("n", nil, 14)}}, {}}
	s, err := g.b.dial("client").Submit(context.Background(), client.Request{
		Graph: "counting", Inputs: []tensor.Tensor{numbers("x", nil, 1)}, Timings: true,
		Steer: map[string]func(string) (client.Walk, error){"counter": func(string) (next client.Walk, _ error) {
			next, walks = walks[0], walks[1:]
			return next, nil
		}},
	})
	require.NoError(t, err)
	got, err := collect(s, -1)
	require.NoError(t, err)
	require.Equal(t, [][]int64{{15, 16}, {1016}}, [][]int64{got["n"], got["end"]})
	require.Len(t, s.Timings, 4)
}

func (h *host) writeInput(name string, x int64) {
	var file bytes.Buffer
	require.NoError(h.t, tensor.WriteSafetensors(&file, []tensor.Tensor{numbers("x", nil, x)}, nil))
	h.write(name, file.Bytes())
}

func (h *host) requireCounted(name string) {
	file, err := tensor.Open(h.path(name))
	require.NoError(h.t, err)
	defer func() { _ = file.Close() }()
	got := make(map[string][]int64)
	for _, t := range file.Tensors {
		got[t.Name] = valuesOf(t)
	}
	require.Equal(h.t, map[string][]int64{"n.0": {7}, "n.1": {8}, "end": {6008}, "total.0": {15, 16, -15, -16}}, got)
}

func TestGraphRun(t *testing.T) {
	h := newHost(t)
	h.writeGraph()
	h.writeInput("in", 6)
	require.Contains(t, h.run("graph check graph.yaml"), "4 nodes in 3 walks, on 3 workers")
	require.Contains(t, h.run("graph draw graph.yaml"), "flowchart TD")
	temporary := []string{"TMPDIR=" + t.TempDir()}
	require.Regexp(t, `count +[23] `, h.startWith(temporary, "graph run graph.yaml --input in -o out --timings").exits(0).stdout.String())
	h.requireCounted("out")
	h.startWith(temporary, "graph run graph.yaml --input in -o bad --params fail").exits(1).complains("as asked")

	h.write("graph.yaml", []byte(strings.ReplaceAll(countingGraph, "[RUNNER]", "exit 3")))
	h.startWith(temporary, "graph run graph.yaml --input in -o bad").exits(1).complains("the runner of", "exit status 3")
	h.write("graph.yaml", []byte(strings.ReplaceAll(countingGraph, "8MiB", "lots")))
	h.start("graph check graph.yaml").exits(1).complains(`graph.yaml:17: arena`)
	h.write("graph.yaml", []byte(strings.ReplaceAll(countingGraph, "n: last", "n: lats")))
	h.start("graph check graph.yaml").exits(1).complains(`graph.yaml:11: unknown destination "lats"`)
	require.Equal(t, []string{"graph.yaml", "in", "out"}, list(t, h.folder))
	require.Empty(t, list(t, strings.TrimPrefix(temporary[0], "TMPDIR=")))
}

func TestGraphDeployRunsNoCommandAndNamesWhatIsMissing(t *testing.T) {
	h := newHost(t)
	h.write("graph.yaml", []byte(strings.ReplaceAll(countingGraph, "[RUNNER]", "touch ran")))
	h.writeInput("in", 6)
	h.worker("b")
	h.worker("c")
	deployed := h.run("graph deploy graph.yaml")
	require.Contains(t, deployed, `worker "a" is not running`)
	require.Contains(t, deployed, `node "last" has no runner on worker "c"`)
	h.start("graph submit counting --input in -o out --timeout 200ms").exits(1).complains(`node "last" has no runner`)

	submit := h.start("graph submit counting --input in -o out")
	runners := []*process{h.startRunner("b", "seed,count,sum"), h.startRunner("c", "")}
	submit.exits(0)
	h.requireCounted("out")
	h.startRunner("c", "last").exits(1).complains("already")
	h.writeGraph()
	h.start("graph deploy graph.yaml").exits(1).complains("remove it first")

	h.run("graph remove counting")
	for _, p := range runners {
		p.exits(0)
	}
	require.Equal(t, "no graph is deployed\n", h.run("graph list"))
	require.NotContains(t, list(t, h.folder), "ran")
}

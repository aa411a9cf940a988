package e2e

import (
	"context"
	bin "encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// countingGraph counts from x until it reaches a multiple of 8, and sums windows of the counts on a group.
const countingGraph = `
name: counting
inputs: [x]
admission: {active: 256}
walks:
  begin: [{node: seed, inputs: [x], outputs: {n: persist, key: persist}}]
  count:
    - loop: up
      max: 100
      body: [{node: count, speculate: true, inputs: [n, key], outputs: {n: [count, sum.window, client]}}]
      final: {n: last}
    - {node: last, inputs: [n, key], outputs: {end: client}}
  sum: [{node: sum, inputs: [window], outputs: {total: client}}]
partitions: {counter: [begin, count], summer: [sum]}
streams: {sum.window: {sliding: [3, 2]}}
sharded: {total: 1}
workers: {a: &small {arena: 8MiB}, b: *small, c: *small}
placement:
  - {nodes: [seed, count], workers: [a, b], command: [RUNNER]}
  - {nodes: [last], workers: [c], command: [RUNNER]}
  - {nodes: [sum], workers: [b, c], group: 2, command: [RUNNER]}
`

func numbers(name string, shape []int64, values ...int64) tensor.Tensor {
	data, _ := bin.Append(nil, bin.LittleEndian, values)
	return tensor.Tensor{Name: name, DType: tensor.I64, Shape: shape, Data: data}
}

func valuesOf(t tensor.Tensor) []int64 {
	values := make([]int64, len(t.Data)/8)
	_, _ = bin.Decode(t.Data, bin.LittleEndian, values)
	return values
}

// counted is what countingGraph gives for x.
func counted(x int64) map[string][]int64 {
	want := make(map[string][]int64)
	for n := x + 1; len(want["n"]) == 0 || (n-1)%8 != 0; n++ {
		want["n"], want["end"] = append(want["n"], n), []int64{n + 1000*x}
	}
	for window := want["n"]; ; window = window[2:] {
		var total int64
		for _, n := range window[:min(3, len(window))] {
			total += n
		}
		want["total"] = append(want["total"], total, total+1, -total, -total-1)
		if len(window) < 3 {
			return want
		}
	}
}

// serveNodes is a runner of countingGraph. Parameters make it misbehave. It says
// when it was told that all the requests that it saw are gone.
func serveNodes() int {
	c, err := client.Dialer{Wait: waitLimit}.Dial(context.Background(), os.Getenv("TENSORFERRY_WORKER"))
	live, seen := make(map[string]bool), 0
	each := func(do func(task *client.Task, in func(string) int64)) client.Node {
		return client.Node{Handle: func(_ context.Context, batch []*client.Task) error {
			for _, task := range batch {
				if task.Failed {
					continue
				} else if !live[task.Request] {
					live[task.Request] = true
					seen++
					if len(live) == 1 {
						fmt.Println("busy")
					}
				}
				do(task, func(name string) int64 { t, _ := task.Input(name); return valuesOf(t)[0] })
			}
			return nil
		}}
	}
	runner := client.Runner{Nodes: map[string]client.Node{
		"seed": each(func(task *client.Task, in func(string) int64) {
			x, _ := task.Input("x")
			task.Output("n", x) // a view of the arena, which the runner must keep beyond this step
			task.Output("key", numbers("", nil, 1000*in("x")))
		}),
		"count": each(func(task *client.Task, in func(string) int64) {
			n := in("n") + 1
			task.Output("n", numbers("", nil, n))
			switch string(task.Params) {
			case "fail":
				task.Fail(errors.New("as asked"))
			case "misspell":
				task.Output("m")
			case "wait":
				task.NotYet()
			case "flood":
				task.Output("n", numbers("", []int64{2 * mib}, make([]int64, 2*mib)...))
			}
			if n%8 == 0 {
				task.Stop("up")
			}
		}),
		"last": each(func(task *client.Task, in func(string) int64) {
			task.Output("end", numbers("", nil, in("n")+in("key")))
		}),
		"sum": each(func(task *client.Task, _ func(string) int64) {
			total := int64(task.Rank)
			window, _ := task.Input("window")
			for _, n := range valuesOf(window) {
				total += n
			}
			task.Output("total", numbers("", []int64{2, 1}, total, -total))
		}),
	}}
	gone := make(map[string]bool)
	runner.Gone = func(request string) {
		if gone[request] {
			panic("told twice that " + request + " is gone")
		}
		gone[request] = true
		delete(live, request)
		if len(live) == 0 {
			fmt.Println("idle after", seen)
		}
	}
	if err == nil {
		err = c.Serve(context.Background(), runner)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

func (h *host) writeGraph() {
	self, err := os.Executable()
	require.NoError(h.t, err)
	h.write("graph.yaml", []byte(strings.ReplaceAll(countingGraph, "RUNNER", strconv.Quote(self))))
}

func (h *host) startRunner(worker, nodes string) *process {
	self, err := os.Executable()
	require.NoError(h.t, err)
	cmd := h.program(self)
	cmd.Env = append(cmd.Env, "TENSORFERRY_GRAPH=counting", "TENSORFERRY_WORKER="+worker, "TENSORFERRY_NODES="+nodes)
	return launch(h.t, cmd)
}

// counting is countingGraph, deployed and ready.
type counting struct {
	*host
	a, b, c *worker
	runners map[string]*process // by NODES@WORKER
}

func newCounting(h *host) *counting {
	g := &counting{host: h, a: h.worker("a"), b: h.worker("b"), c: h.worker("c"), runners: make(map[string]*process)}
	h.writeGraph()
	for _, name := range []string{"seed,count@a", "seed,count@b", "last@c", "sum@b", "sum@c"} {
		nodes, worker, _ := strings.Cut(name, "@")
		g.runners[name] = h.startRunner(worker, nodes)
	}
	h.run("graph deploy graph.yaml --wait")
	for _, w := range []*worker{g.b, g.c} {
		w.await("knows every runner", func(s *client.Status) bool { return len(s.Graphs) == 1 && len(s.Graphs[0].Missing) == 0 })
	}
	return g
}

func count(ctx context.Context, c *client.Client, x int64, params string) (*client.Submission, error) {
	return c.Submit(ctx, client.Request{Graph: "counting", Inputs: []tensor.Tensor{numbers("x", nil, x)}, Params: []byte(params)})
}

// collect reads a request to its end. It cancels it after the given number of outputs.
func collect(s *client.Submission, cancelAfter int) (map[string][]int64, error) {
	defer s.Close()
	got := make(map[string][]int64)
	for n := 0; ; n++ {
		if n == cancelAfter {
			s.Cancel()
		}
		output, err := s.Next()
		if err == io.EOF {
			return got, nil
		} else if err != nil {
			return got, err
		}
		got[output.Name] = append(got[output.Name], valuesOf(output.Tensors[0])...)
		output.Release()
	}
}

func awaitNoRequests(workers ...*worker) {
	for _, w := range workers {
		w.await("has no request", func(s *client.Status) bool {
			g := s.Graphs[0]
			return g.Active+g.Queued+g.Handles+g.ParkedPlans == 0
		})
	}
	awaitEmpty(workers...)
}

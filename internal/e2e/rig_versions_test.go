package e2e

import (
	"context"
	"fmt"
	"sync"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

// writeVersion writes a version of the graph "g", a chain of nodes, as the file vN. Its walk is
// named after the version, which each node appends to its input as a digit.
func (h *host) writeVersion(version int, placement string, nodes ...string) {
	text := fmt.Sprintf("name: g\ninputs: [x]\nplacement: %s\nwalks:\n  %d:\n", placement, version)
	for i, node := range nodes {
		text += fmt.Sprintf("    - {node: %s, inputs: [x], outputs: {x: %s}}\n", node, append(nodes[i+1:len(nodes):len(nodes)], "client")[0])
	}
	h.write(fmt.Sprint("v", version), []byte(text))
}

// stamper is a runner of "g", in the test's own process.
type stamper struct {
	ended func() error

	mu   sync.Mutex
	seen []string // the requests of its steps, in order
	live map[string]bool
}

// stamp starts a stamper. It holds the requests whose parameters are "hold" until hold is closed, unless that is nil.
func (w *worker) stamp(hold chan struct{}, nodes ...string) *stamper {
	s, c := &stamper{live: make(map[string]bool)}, w.dial("runner")
	runner := client.Runner{Graph: "g", Nodes: make(map[string]client.Node), Gone: func(request string) {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.live, request)
	}}
	for _, node := range nodes {
		runner.Nodes[node] = client.Node{Handle: func(ctx context.Context, batch []*client.Task) error {
			for _, task := range batch {
				s.mu.Lock()
				s.seen, s.live[task.Request] = append(s.seen, task.Request), true
				s.mu.Unlock()
				if hold != nil && string(task.Params) == "hold" {
					select {
					case <-hold:
					case <-ctx.Done():
					}
				}
				x, _ := task.Input("x")
				task.Output("x", numbers("", nil, 10*valuesOf(x)[0]+int64(task.Walk[0]-'0')))
			}
			return nil
		}}
	}
	s.ended = background(w.t, func() error { return c.Serve(w.t.Context(), runner) })
	return s
}

func (s *stamper) report() (seen []string, live int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.seen, len(s.live)
}

func askForStamps(ctx context.Context, c *client.Client, params string) (*client.Submission, error) {
	return c.Submit(ctx, client.Request{Graph: "g", Inputs: []tensor.Tensor{numbers("x", nil, 0)}, Params: []byte(params)})
}

// stamps submits a request. The function that it returns waits for the digits.
func (w *worker) stamps(params string) func() int64 {
	w.t.Helper()
	s, err := askForStamps(soon(w.t), w.dial("client"), params)
	require.NoError(w.t, err)
	return func() int64 {
		w.t.Helper()
		got, err := collect(s, -1)
		require.NoError(w.t, err)
		return got["x"][0]
	}
}

func (w *worker) awaitGraphReady() {
	w.t.Helper()
	w.await("has a graph that lacks nothing", func(s *client.Status) bool { return len(s.Graphs) == 1 && len(s.Graphs[0].Missing) == 0 })
}

package e2e

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

const usageGraph = `
name: g
inputs: [x]
walks:
  w:
    - loop: l
      max: 9
      body: [{node: step, speculate: true, inputs: [x], outputs: {x: [step, client]}}]
      final: {x: last}
    - {node: last, inputs: [x], outputs: {seen: client}}
placement: [{nodes: [step], workers: [a]}, {nodes: [last], workers: [b]}]
`

func TestGoRunnersCountTokensAndPassResourcesOn(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	c := b.dial("client")
	require.NoError(t, c.Deploy(soon(t), []byte(usageGraph)))
	serve := func(c *client.Client, node string, each func(*client.Task)) {
		handle := func(_ context.Context, batch []*client.Task) error {
			for _, task := range batch {
				each(task)
			}
			return nil
		}
		background(t, func() error {
			return c.Serve(t.Context(), client.Runner{Graph: "g", Nodes: map[string]client.Node{node: {Handle: handle}}})
		})
	}
	serve(a.dial("step"), "step", func(task *client.Task) {
		task.Attach("kv", fmt.Append(nil, string(task.Resources["kv"]), task.Loops[0]))
		task.Output("x", numbers("x", []int64{2}, 1, 2))
		if string(task.Params) == "flood" {
			task.Attach("big", make([]byte, 70_000))
		} else if task.Loops[0] == 3 {
			task.Stop("l")
		}
	})
	serve(b.dial("last"), "last", func(task *client.Task) {
		task.Attach("binary", append([]byte{0xFF}, task.Resources["kv"]...))
		task.Attach("kv", nil)
	})

	request := client.Request{Graph: "g", Inputs: []tensor.Tensor{numbers("x", nil, 1)}, Params: []byte("flood")}
	s, err := c.Submit(soon(t), request)
	require.NoError(t, err)
	_, err = collect(s, -1)
	require.ErrorContains(t, err, "the limits are 256 and 65536")

	request.Params = nil
	s, err = c.Submit(soon(t), request)
	require.NoError(t, err)
	_, err = collect(s, -1)
	require.NoError(t, err)
	require.Equal(t, []client.TokenCount{{Output: "step.x", Tokens: 8}}, s.Usage.Tokens)
	require.Equal(t, []client.Resource{{Name: "binary", Value: []byte("\xff0123")}}, s.Usage.Resources)

	h.writeInput("in", 1)
	require.Contains(t, h.run("graph submit g --worker a --input in -o out --usage"),
		`output step.x has had 8 tokens; resource "binary" has 5 bytes: "\xff0123"`)
}

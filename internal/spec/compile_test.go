package spec

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const valid = `name: g
inputs: [x, style]
walks:
  first:
    - node: encode
      inputs: [x]
      outputs: {h: persist}
  second:
    - loop: outer
      max: 2
      body:
        - loop: inner
          max: 3
          body:
            - node: step
              inputs: [h, style]
              outputs: {h: step, token: speak.tokens}
          final: {h: check}
          accumulate: {token: client}
        - node: check
          inputs: [h]
          outputs: {ok: nowhere}
      final: {ok: client}
  third:
    - {node: speak, inputs: [tokens], outputs: {audio: client}}
partitions:
  p: [first, second]
  q: [third]
streams:
  speak.tokens: {context: [4, 1]}
sharded: {h: 1}
placement:
  - {nodes: [encode, step, check], workers: [a, b, c, d], group: 2, command: run it}
  - {nodes: [speak], workers: [e], command: [run, it]}
  - {nodes: [encode], walks: [first], workers: [e]}
`

func TestCompilingKeepsTheStructure(t *testing.T) {
	source := []byte(valid)
	g, err := Compile("g.yaml", source)
	require.NoError(t, err)
	require.Equal(t, valid, string(source))

	step := g.Nodes[1]
	require.Equal(t, []string{"outer", "inner"}, []string{step.Loop.Chain[0].Name, step.Loop.Chain[1].Name})
	var slots []string
	for _, s := range slices.Concat(step.Inputs[0].Slots, step.Inputs[1].Slots) {
		slots = append(slots, fmt.Sprint(s.Input.Name, " ", len(s.Loop.Chain), " ", s.Back, " ", s.Held))
	}
	require.Equal(t, []string{"h 2 true false", "h 0 false true", "style 0 false true"}, slots)
	require.True(t, step.Loop.Outputs[1].Accumulates)
	require.Equal(t, []Axis{2, 2}, []Axis{step.Outputs[0].Axis, step.Loop.Outputs[0].Axis})
	require.Equal(t, []Cut{{4, 3}, {5, 4}}, []Cut{g.Streams[0].First, g.Nodes[3].Inputs[0].Stream.Rest})
	require.Equal(t, [][]WorkerID{{0, 1}, {2, 3}}, step.Stage.Replicas)
	require.Same(t, g.Stages[2], g.Nodes[0].Stage, "an entry for one walk beats one for all")
	require.Equal(t, [][]string{{"sh", "-c", "run it"}, {"run", "it"}}, [][]string{g.Stages[0].Command, g.Stages[1].Command})

	for _, line := range []string{
		`    subgraph w1l1 ["loop outer, up to 2 times"]`, `n1["step<br>on a + b or c + d"]`, `n1 -.->|"h, sharded"| n1`,
		`n1 ==>|"token"| n3`, `n0 -.->|"h, persisted"| n1`, `n1 -->|"token, accumulated"| client`, `request -->|"x"| n0`,
	} {
		require.Contains(t, g.Mermaid(), line+"\n")
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	for _, c := range [][3]string{
		{"name: g", "version: 2\nname: g\nnovelty: 1", "1: the file has format version 2, and this tensorferry reads version 1"},
		{"name: g", "", `2: the file has no "name"`},
		{"name: g", "name: a/b", `1: the graph's name "a/b" must be`},
		{"sharded:", "shards:", `31: a graph file has no key "shards"; did you mean "sharded"?`},
		{"node: check", "node: client", `20: "client" is a destination`},
		{"node: check", "node: step", `20: walk "second" has a node or a loop named "step" already`},
		{"max: 3", "max: 0", "13: max must be a whole number from 1"},
		{"          max: 3\n", "", `12: loop "inner" needs "max"`},
		{"{h: check}", "{h: chekc}", `18: unknown destination "chekc"; did you mean "check"?`},
		{"{h: check}", "{h: check.g}", `18: node "check" has no input "g"`},
		{"{h: check}", "{g: check}", `18: no member of the loop has an output "g"`},
		{"{token: client}", "{h: client}", "19: loop \"inner\" has an output \"h\" already"},
		{"{h: step,", "{h: [step, check],", `17: the edge to "check" leaves loop "inner"`},
		{"{h: step,", "{h: persist,", `17: "h" cannot be persisted from inside loop "inner"`},
		{"{h: step,", "{h: [step, step],", `16: input "h" of node "step" would get two values at once`},
		{"{h: persist}", "{h: step}", `7: node "step" is not in walk "first"`},
		{"{h: persist}", "{h: encode.x}", "7: node \"encode\" does not come after this one"},
		{"{h: persist}", "{h: }", `16: nothing gives input "h" of node "step" its first value`},
		{"{ok: nowhere}", "{ok: speak.tokens}", `22: walk "second" feeds stream "speak.tokens" twice`},
		{"token: speak.tokens", "token: ", `30: nothing feeds stream "speak.tokens"`},
		{"second]\n  q: [third]", "second, third]", "29: stream \"speak.tokens\" must join two partitions"},
		{"  q: [third]\n", "", `24: walk "third" is in no partition`},
		{"q: [third]", "q: [third, first]", `28: walk "first" is in partition "p" already`},
		{"[4, 1]}", "[4, 5]}", "30: the context must be a whole number from 0 to 4"},
		{"[4, 1]}", "[4, 1], fixed: 2}", "30: stream \"speak.tokens\" needs one of"},
		{"[4, 1]}", "[4, 1], endless: true}", "25: stream \"speak.tokens\" is endless"},
		{"{h: 1}", "{x: 1}", "31: \"x\" is an input of the request"},
		{"group: 2", "group: 3", "33: 4 workers do not divide into groups of 3"},
		{"[a, b, c, d]", "[a, b, c, a]", `33: worker "a" is listed twice`},
		{"nodes: [speak]", "nodes: [speak, step]", `34: node "step" is placed already, on line 33`},
		{", check], workers", "], workers", `20: node "check" of walk "second" has no placement`},
		{"walks: [first]", "walks: [third]", "35: this entry places no node"},
	} {
		require.Contains(t, valid, c[0])
		_, err := Compile("g.yaml", []byte(strings.Replace(valid, c[0], c[1], 1)))
		require.ErrorContains(t, err, "g.yaml:"+c[2])
	}
}

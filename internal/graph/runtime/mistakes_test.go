package runtime

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestStoppingALoopThatTheGraphLacksFailsTheRequest(t *testing.T) {
	for _, speculate := range []bool{false, true} {
		s := newScript(t, fmt.Sprintf(decoder, speculate))
		s.twist = func(duty wire.Duty, _ call, a *answer) {
			if duty.Node == "decode" {
				a.stops = []string{"tokns"}
			}
		}
		require.Equal(t, `node "decode" stopped "tokns", which is no loop of graph "g"`, s.fails("b"))
	}
}

func TestANodeMayStopALoopOfAnotherWalk(t *testing.T) {
	s := newScript(t, `
walks:
  first: [{node: n, inputs: [x], outputs: {y: client}}]
  rest: [{loop: l, max: 3, body: [{node: n, inputs: [x], outputs: {y: client}}]}]
placement: [{nodes: [n], workers: [a]}]`)
	s.twist = func(_ wire.Duty, _ call, a *answer) { a.stops = []string{"l"} }
	require.Equal(t, results{"y": {"[] [[101]]", "[0] [[101]]"}}, s.finish("a"))
}

// groupStream has a group feed a stream, by an edge or by a loop's output. It lacks the reader's placement.
const groupStream = `
walks:
  make: [{loop: l, max: 3, body: [{node: maker, speculate: true, inputs: [x], outputs: {x: maker, item: %s}}]%s}]
  use: [{node: user, inputs: [items], outputs: {out: client}}]
partitions: {p: make, q: use}
streams: {user.items: {fixed: 1}}
sharded: {%s}
placement: [{nodes: [maker], workers: [a, b], group: 2}, {nodes: [user], %s}]`

func TestRanksThatGiveAStreamDifferentNumbersOfItemsFailTheRequest(t *testing.T) {
	for feed, edge := range map[string][2]string{"edge": {"user.items", ""}, "loop": {"nowhere", ", accumulate: {item: user.items}"}} {
		for _, sharded := range []string{"", "item: 0"} {
			for _, reader := range []string{"workers: [c]", "workers: [a, b], group: 2", "workers: [b, a], group: 2", "workers: [c, d], group: 2"} {
				for _, counts := range [][2]int{{1, 2}, {2, 1}, {0, 1}, {1, 0}} {
					t.Run(fmt.Sprint(feed, sharded, reader, counts), func(t *testing.T) {
						s := newScript(t, fmt.Sprintf(groupStream, edge[0], edge[1], sharded, reader))
						s.twist = func(duty wire.Duty, c call, a *answer) {
							if duty.Node == "maker" && c.loops[0] == 1 {
								a.outputs[slices.Index(duty.Outputs, "item")] = slices.Repeat([][]int64{{7}}, counts[c.rank])
							}
						}
						o := s.submit("a", wire.Submit{})
						s.run()
						require.True(t, o.ended, "the request hangs")
						require.Contains(t, o.failure.Message, `stream "user.items"`)
						s.requireEmpty()
						s.twist = func(wire.Duty, call, *answer) {}
						require.Len(t, s.finish("a")["out"], 4, "the next request runs")
					})
				}
			}
		}
	}
}

func TestADroppedSpeculativeStepFailsNoRequest(t *testing.T) {
	for _, mistake := range []func(duty wire.Duty, a *answer){
		func(_ wire.Duty, a *answer) { a.stops = []string{"no such loop"} },
		func(duty wire.Duty, a *answer) { a.outputs[slices.Index(duty.Outputs, "item")] = nil },
	} {
		s := newScript(t, fmt.Sprintf(groupStream, "user.items", "", "item: 0", "workers: [c]"))
		s.twist = func(duty wire.Duty, c call, a *answer) {
			switch {
			case duty.Node != "maker":
			case c.loops[0] == 0:
				a.stops = []string{"l"}
			case c.rank == 0:
				mistake(duty, a)
			}
		}
		require.Len(t, s.finish("a")["out"], 2)
		require.Contains(t, s.calls, "maker[1]")
	}
}

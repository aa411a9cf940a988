package runtime

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// blockScript has a node attach a new block in each iteration, and remove the one before.
// A node on another worker counts the names that it sees.
func blockScript(t *testing.T, iterations, padding int) (s *script, most *int) {
	s, most = newScript(t, fmt.Sprintf(`
walks:
  w:
    - loop: l
      max: %d
      body:
        - {node: first, inputs: [x], outputs: {y: second}}
        - {node: second, inputs: [y], outputs: {x: first}}
workers: {c}
placement: [{nodes: [first], workers: [a]}, {nodes: [second], workers: [b]}]
`, iterations)), new(int)
	step := 0
	name := func(step int) string { return fmt.Sprint(strings.Repeat("b", padding), step) }
	s.twist = func(duty wire.Duty, c call, a *answer) {
		a.attached = nil
		if duty.Node == "first" {
			step++
			a.attached = []wire.Resource{{Name: name(step), Value: []byte("held")}, {Name: name(step - 1)}}
			return
		}
		held := 0
		for _, value := range c.resources {
			held += min(len(value), 1)
		}
		*most = max(*most, held)
	}
	return s, most
}

func TestRemovedResourcesLeaveRoomForOthers(t *testing.T) {
	s, most := blockScript(t, wire.MaxResources+9, 0)
	o := s.submit("c", wire.Submit{})
	s.run()
	require.Equal(t, []any{true, wire.Error{}}, []any{o.ended, o.failure})
	require.Len(t, o.usage.Resources, 1)
	require.Equal(t, 1, *most)
}

func TestARequestRemembersOnlySoManyRemovedNames(t *testing.T) {
	s, _ := blockScript(t, 30, 60_000/2)
	s.finish("c")
	s, _ = blockScript(t, 40, 60_000/2)
	require.Contains(t, s.fails("c"), "with the names that were removed")

	s, _ = blockScript(t, 30, 0)
	step := 0
	s.twist = func(_ wire.Duty, _ call, a *answer) {
		step++
		a.attached = nil
		for i := range 200 {
			a.attached = append(a.attached, wire.Resource{Name: fmt.Sprint(step, "/", i)})
		}
	}
	require.Contains(t, s.fails("c"), "with the names that were removed")
}

package channel

import (
	"testing"

	"github.com/stretchr/testify/require"
)

type ticket = Ticket[string]

func join(g *Gate[string], name string, bytes int64) *ticket {
	t := &ticket{Value: name, Bytes: bytes, Passes: 1}
	g.Join(t)
	return t
}

// admit takes every ticket that may pass to a stage, and returns their names.
func admit(g *Gate[string], to Stage) (names string) {
	for t := g.Next(); t != nil; t = g.Next() {
		g.Advance(t, to)
		names += t.Value
	}
	return names
}

func TestGateAdmitsInOrderUpToItsLimit(t *testing.T) {
	g := &Gate[string]{Limit: 100}
	a, b, c, d := join(g, "a", 60), join(g, "b", 30), join(g, "c", 500), join(g, "d", 1)
	require.Equal(t, "ab", admit(g, Flowing), "d fits, but would starve c")
	require.EqualValues(t, 90, g.Bytes)
	require.True(t, c.Waiting() && g.Crowded())

	g.Finish(a, 60)
	require.Empty(t, admit(g, Flowing))
	g.Finish(b, 30)
	require.Equal(t, "c", admit(g, Flowing), "one above the limit goes alone")
	g.Finish(c, 500)
	require.Equal(t, "d", admit(g, Flowing))
	g.Finish(d, 1)
	require.True(t, g.Idle())
	require.Zero(t, g.Bytes)
	require.Zero(t, g.Passes)
}

func TestTicketThatLeavesTheLineUnblocksTheNext(t *testing.T) {
	g := &Gate[string]{Limit: 100}
	join(g, "a", 60)
	b := join(g, "b", 60)
	join(g, "c", 10)
	require.Equal(t, "a", admit(g, Flowing))
	g.Finish(b, 60)
	require.Equal(t, "c", admit(g, Flowing))
	require.EqualValues(t, 70, g.Bytes)
}

func TestGateLimitsPassesOfNoBytes(t *testing.T) {
	g := &Gate[string]{Limit: 100}
	batch := &ticket{Value: "a", Passes: MaxUnfinished}
	g.Join(batch)
	join(g, "b", 0)
	require.Equal(t, "a", admit(g, Flowing))
	g.Finish(batch, 0)
	require.Equal(t, "b", admit(g, Flowing))
}

func TestPledgedTicketDoesNotIdleTheChannel(t *testing.T) {
	g := &Gate[string]{Limit: 100}
	join(g, "a", 100)
	require.Equal(t, "a", admit(g, Pledged))
	join(g, "b", 100)
	join(g, "c", 100)
	require.Equal(t, "b", admit(g, Flowing))
}

func TestOnlyAPlacedTicketPassesOneThatWaitsForSpace(t *testing.T) {
	g := &Gate[string]{Limit: 100}
	join(g, "a", 100)
	require.Equal(t, "a", admit(g, Reserving))
	join(g, "b", 100)
	require.Empty(t, admit(g, Reserving))

	// Its bytes may be the very space that the first is waiting for.
	join(g, "c", 100).Placed = true
	join(g, "d", 100).Placed = true
	require.Equal(t, "c", admit(g, Flowing))
}

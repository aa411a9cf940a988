package state

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAPlacementIsStoredOnlyWhileItIsRight(t *testing.T) {
	basis := offering(t, new(State), "a@1=10")
	g := sized(t, "g", 4, 4)
	waiting := offering(t, deploy(t, new(State), g), "a@1=10")
	for what, c := range map[string]struct {
		change func(*State) *State
		holds  bool
	}{
		"another worker joins": {func(s *State) *State { return offering(t, s, "b@2=100") }, true},
		"its worker reports a profile": {func(s *State) *State {
			return apply(t, s, ProfileUpdated{"a", Profile{Host: "1", OfferedBytes: 10 << 30, MemoryUsedBytes: 1}})
		}, true},
		"its worker offers less": {func(s *State) *State { return apply(t, s, ProfileUpdated{"a", Profile{Host: "1"}}) }, false},
		"its worker leaves":      {func(s *State) *State { return apply(t, s, WorkerStateChanged{"a", "a", Left}) }, false},
		"another graph takes the memory": {func(s *State) *State {
			events, err := s.Deploy(sized(t, "h", 4, 4), "", false, epoch)
			require.NoError(t, err)
			return apply(t, s, events...)
		}, false},
	} {
		decide := Deployment(g, "", false, epoch)
		var search Search
		_, err := decide(basis)
		require.ErrorAs(t, err, &search)
		search()
		events, err := decide(c.change(basis))
		if c.holds {
			require.NoError(t, err, what)
			require.Equal(t, "a a", placed(apply(t, basis, events...), "g"), what)
		} else {
			require.ErrorAs(t, err, &search, what)
		}

		sagas, later := new(Sagas), c.change(waiting)
		require.NotEmpty(t, sagas.Next(waiting, []string{"life"}, epoch))
		confirmed := apply(t, later, sagas.Confirm(later, []string{"life"}, epoch)...)
		require.Equal(t, map[bool]string{true: "a a"}[c.holds], placed(confirmed, "g"), what)
	}
	require.Empty(t, new(Sagas).Confirm(waiting, []string{"life"}, epoch), "it places nothing by itself")
}

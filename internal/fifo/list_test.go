package fifo

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestListMatchesASlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var list List[int]
		var nodes [8]Node[int]
		var want []int
		for _, i := range rapid.SliceOf(rapid.IntRange(0, len(nodes)-1)).Draw(t, "nodes") {
			require.Equal(t, slices.Contains(want, i), nodes[i].Listed())
			if nodes[i].Listed() {
				nodes[i].Remove()
				nodes[i].Remove()
				want = slices.DeleteFunc(want, func(j int) bool { return j == i })
			} else if at := rapid.IntRange(0, len(want)).Draw(t, "at"); at == len(want) {
				list.Push(&nodes[i], i)
				want = append(want, i)
			} else {
				nodes[i].Value = i
				list.InsertBefore(&nodes[i], &nodes[want[at]])
				want = slices.Insert(want, at, i)
			}
			var backward []int
			for n := list.Back(); n != nil; n = n.Prev() {
				backward = slices.Insert(backward, 0, n.Value)
			}
			require.Equal(t, len(want), list.Len())
			require.True(t, slices.Equal(want, slices.Collect(list.All())) && slices.Equal(want, backward))
		}
	})
}

func TestAllSurvivesRemovingTheCurrentNode(t *testing.T) {
	var list List[int]
	nodes := make([]Node[int], 3)
	for i := range nodes {
		list.Push(&nodes[i], i)
	}
	seen := 0
	for range list.All() {
		nodes[seen].Remove()
		seen++
	}
	require.Equal(t, 3, seen)
	require.Nil(t, list.Front())
}

func TestNodeIsInOneListAtATime(t *testing.T) {
	var one, other List[int]
	var n Node[int]
	one.Push(&n, 1)
	require.Panics(t, func() { other.Push(&n, 1) })
}

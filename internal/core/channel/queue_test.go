package channel

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestQueueKeepsItsOrderWhateverComesBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var q Queue[int]
		var entries []*Entry[int]
		var waiting, out []int
		take := func(t *rapid.T, from *[]int) *Entry[int] {
			if len(*from) == 0 {
				t.Skip()
			}
			at := rapid.IntRange(0, len(*from)-1).Draw(t, "at")
			e := entries[(*from)[at]]
			*from = slices.Delete(*from, at, at+1)
			return e
		}
		t.Repeat(map[string]func(*rapid.T){
			"push": func(*rapid.T) {
				e := new(Entry[int])
				q.Push(e, len(entries))
				entries, waiting = append(entries, e), append(waiting, e.Value)
			},
			"take": func(t *rapid.T) {
				if e := q.Take(); len(waiting) == 0 {
					require.Nil(t, e)
				} else {
					require.Equal(t, waiting[0], e.Value)
					waiting, out = waiting[1:], append(out, e.Value)
				}
			},
			"put back": func(t *rapid.T) {
				e := take(t, &out)
				require.True(t, q.PutBack(e, false))
				waiting = append(waiting, e.Value)
				slices.Sort(waiting)
			},
			"finish":   func(t *rapid.T) { q.Remove(take(t, &out)) },
			"withdraw": func(t *rapid.T) { q.Remove(take(t, &waiting)) },
			"": func(t *rapid.T) {
				var got []int
				for e := range q.All() {
					got = append(got, e.Value)
				}
				require.True(t, slices.Equal(waiting, got), "%v, not %v", got, waiting)
				require.Equal(t, []int{len(waiting), len(out)}, []int{q.Waiting(), q.Out()})
			},
		})
	})
}

func TestOnlyCountedDeliveriesLeadToFailure(t *testing.T) {
	var q Queue[int]
	q.Push(new(Entry[int]), 0)
	for delivery := 1; delivery <= MaxDeliveries; delivery++ {
		require.True(t, q.PutBack(q.Take(), false))
		e := q.Take()
		require.Equal(t, delivery > 1, e.Redelivered())
		require.Equal(t, delivery < MaxDeliveries, q.PutBack(e, true))
	}
	require.Equal(t, 1, q.Out())
}

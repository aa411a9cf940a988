package bookkeeping_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/bookkeeping"
)

func putEach(s *bookkeeping.Store, h bookkeeping.Holder, count int, generation uint64) (holds []bookkeeping.Hold) {
	for range count {
		holds = append(holds, s.Put(h, time.Time{}, []bookkeeping.Descriptor{{Size: 8, Generation: generation}}))
	}
	return holds
}

func TestAWalkCountsWhatStaysWhileTheRestChanges(t *testing.T) {
	const lasting = 5000
	s := bookkeeping.New()
	holder, closing := s.NewHolder("holder"), s.NewHolder("closing")
	var fleeting []bookkeeping.Hold
	for range lasting {
		putEach(s, holder, 1, 1)
		fleeting = append(fleeting, putEach(s, holder, 2, 2)...)
	}
	putEach(s, closing, lasting, 2)

	pauses := 0
	usage := slices.Collect(s.Walk(1, func() {
		pauses++
		for _, hold := range fleeting {
			s.Release(hold, nil)
		}
		fleeting = putEach(s, holder, 10, 2)
		for u := range s.Walk(0, func() {}) {
			require.Equal(t, u.Tensors, u.Holds, "another walk's bookmark is no hold")
		}
	}))
	require.Greater(t, pauses, 10)
	require.Equal(t, []bookkeeping.Usage{
		{Holder: holder, Name: "holder", Holds: lasting, Tensors: lasting, Bytes: 8 * lasting},
	}, usage)

	s.CloseHolder(holder, nil)
	for range s.Walk(0, func() { s.CloseHolder(closing, nil) }) {
	}
	require.Zero(t, s.Len())
	require.Len(t, s.IDs(putEach(s, s.NewHolder("next"), 1, 1)[0]), 1)
}

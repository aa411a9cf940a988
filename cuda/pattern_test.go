package cuda

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

type dims = []int64

func TestPatternCollapsesDimensions(t *testing.T) {
	for name, c := range map[string]struct {
		shape, strides dims
		want           *Pattern
	}{
		"no strides":     {dims{2, 3}, nil, nil},
		"row-major":      {dims{2, 1, 3}, dims{3, 99, 1}, nil},
		"empty":          {dims{0, 3}, dims{1, 7}, nil},
		"columns":        {dims{4, 5, 3}, dims{50, 10, 1}, &Pattern{6, 120, 386, []Axis{{20, 20}}}},
		"transpose":      {dims{2, 3}, dims{1, 2}, &Pattern{2, 12, 12, []Axis{{3, 4}, {2, 2}}}},
		"broadcast rows": {dims{2, 5, 3}, dims{0, 0, 1}, &Pattern{6, 60, 6, []Axis{{10, 0}}}},
	} {
		got, err := NewPattern(2, c.shape, c.strides)
		require.NoError(t, err, name)
		require.Equal(t, c.want, got, name)
	}
}

func TestPatternRefuses(t *testing.T) {
	for _, c := range []struct {
		shape, strides dims
		cause          string
	}{
		{dims{2}, dims{1, 1}, "lengths differ"},
		{dims{2}, dims{-1}, "out of range"},
		{dims{-2}, dims{1}, "out of range"},
		{dims{2}, dims{math.MaxInt64}, "overflows"},
		{dims{5}, dims{1 << 60}, "overflows"},
		{dims{1 << 32, 1 << 32}, dims{0, 0}, "overflows"},
	} {
		_, err := NewPattern(2, c.shape, c.strides)
		require.ErrorContains(t, err, c.cause)
	}
}

func TestPatternFindsEveryElement(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		shape := rapid.SliceOfN(rapid.Int64Range(1, 3), 1, 5).Draw(t, "shape")
		strides := rapid.SliceOfN(rapid.Int64Range(0, 6), len(shape), len(shape)).Draw(t, "strides")
		offsets := dims{0}
		for k, count := range shape {
			var next dims
			for _, offset := range offsets {
				for i := range count {
					next = append(next, offset+4*i*strides[k])
				}
			}
			offsets = next
		}
		p, err := NewPattern(4, shape, strides)
		require.NoError(t, err)
		for i, want := range offsets {
			at := int64(4 * i)
			if p != nil {
				at = p.Offset(at/p.Run()) + at%p.Run()
			}
			require.Equal(t, want, at)
		}
		if p != nil {
			require.EqualValues(t, 4*len(offsets), p.Size())
			require.Equal(t, offsets[len(offsets)-1]+4, p.Extent())
		}
	})
}

func TestMergeLeavesPatternsApart(t *testing.T) {
	p, err := NewPattern(1, dims{2}, dims{3})
	require.NoError(t, err)
	host := make([]byte, 6)
	require.Len(t, Merge([]Copy{{Host: host[:2]}, {Host: host[2:4], Device: 2, Pattern: p}, {Host: host[4:], Device: 4}}), 3)
}

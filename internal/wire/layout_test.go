package wire

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/parsetest"
	"github.com/tensorferry/tensorferry/tensor"
)

func tableOf(specs ...Spec) (t Table) {
	for _, s := range specs {
		t.AddName(s.Name)
		t.AddSpec(s.DType, s.Shape, s.Flags)
	}
	return t
}

var goodSpecs = []Spec{
	{Name: "matrix", DType: tensor.BF16, Shape: []int64{2, 3}, Size: 12},
	{Name: "empty", DType: tensor.I64, Shape: []int64{0, 9}},
	{Name: "", DType: tensor.BF16, Shape: []int64{}, Size: 2, Flags: Joined},
}

func TestLayoutDescribesItsTable(t *testing.T) {
	table := tableOf(goodSpecs...)
	l, err := ParseLayout(table)
	require.NoError(t, err)
	clear(table.Names)
	clear(table.Specs)
	require.Equal(t, tableOf(goodSpecs...), l.Table, "it keeps a copy")
	for i, spec := range l.Tensors {
		spec.Offset, spec.Span = 0, 0 // another test has those
		require.Equal(t, goodSpecs[i], spec)
	}
	require.Len(t, l.Tensors, len(goodSpecs))
	require.EqualValues(t, 14, l.Bytes)
	for want, spec := range goodSpecs {
		at, ok := l.Find(spec.Name)
		require.True(t, ok && at == want)
	}
	_, ok := l.Find("other")
	require.False(t, ok)
}

func badTables() map[string]Table {
	one := Spec{Name: "a", DType: tensor.U8, Shape: []int64{1}}
	shaped := func(dims ...int64) Table { return tableOf(Spec{DType: tensor.U8, Shape: dims}) }
	good := tableOf(one)
	return map[string]Table{
		"are named":         tableOf(one, one),
		"not valid UTF-8":   tableOf(Spec{Name: "\xc3", DType: tensor.U8}),
		"bytes long":        tableOf(Spec{Name: strings.Repeat("n", MaxTensorName+1), DType: tensor.U8}),
		"has no end":        {Names: []byte("a\xffb"), Specs: good.Specs},
		"fewer specs":       {Names: good.Names},
		"more specs":        {Names: good.Names, Specs: append(tableOf(one).Specs, 0)},
		"cut short":         {Names: good.Names, Specs: good.Specs[:8]},
		"unknown dtype":     tableOf(Spec{DType: 200}),
		"negative":          shaped(-1),
		"overflows":         shaped(math.MaxInt64, 4),
		"rank":              shaped(make([]int64, 255)...),
		"takes its pass":    shaped(MaxBytes + 1),
		"joined to no":      tableOf(one, Spec{Name: "b", DType: tensor.F32, Flags: Joined}),
		"tensors is above ": {Names: []byte(strings.Repeat("\xff", MaxTensors+1))},
	}
}

func TestLayoutRefusesBadTables(t *testing.T) {
	for cause, table := range badTables() {
		_, err := ParseLayout(table)
		require.ErrorContains(t, err, cause)
	}
}

func TestLayoutCacheSharesAndStaysBounded(t *testing.T) {
	var cache LayoutCache
	parse := func(i int) *Layout {
		l, err := cache.Parse(tableOf(Spec{Name: fmt.Sprint(i), DType: tensor.U8}))
		require.NoError(t, err)
		require.Equal(t, fmt.Sprint(i), l.Tensors[0].Name)
		return l
	}
	first, second := parse(0), parse(1)
	require.Same(t, first, parse(0))
	require.Same(t, second, parse(1))
	for i := range 3 * cachedLayouts {
		parse(i)
		require.LessOrEqual(t, len(cache.byHash), cachedLayouts)
	}
}

func TestWithinDoesNotOverflow(t *testing.T) {
	require.True(t, Within(60, 4, 64) && Within(0, 0, 0))
	require.False(t, Within(61, 4, 64) || Within(-1, 1, 64) || Within(math.MaxInt64, 1, 64) || Within(0, 65, 64))
}

func TestAddresses(t *testing.T) {
	address, err := ParseAddress("gpu-0.é/model/in box")
	require.NoError(t, err)
	require.Equal(t, Address{"gpu-0.é", "model/in box"}, address)
	for _, bad := range []string{"", "a", "a/", "/x", "../x", ".a/x", "a b/x", "a/x\n", "a/\xff",
		strings.Repeat("w", MaxWorkerName+1) + "/x", "a/" + strings.Repeat("x", MaxName+1)} {
		_, err := ParseAddress(bad)
		require.ErrorIs(t, err, Invalid, "%q", bad)
	}
}

func FuzzParseLayout(f *testing.F) {
	good := tableOf(goodSpecs...)
	f.Add(good.Names, good.Specs)
	for _, table := range badTables() {
		f.Add(table.Names[:min(len(table.Names), 64)], table.Specs)
	}
	f.Fuzz(func(t *testing.T, names, specs []byte) {
		var l *Layout
		var err error
		parsetest.BoundHeap(t, 32*(len(names)+len(specs)), func() { l, err = ParseLayout(Table{names, specs}) })
		if err != nil {
			require.Contains(t, []Code{Invalid, TooLarge}, AsError(err).Code)
			return
		}
		var total int64
		for want, spec := range l.Tensors {
			at, ok := l.Find(spec.Name)
			require.True(t, ok && at == want)
			total += spec.Size
		}
		require.Equal(t, total, l.Bytes)
		again, err := ParseLayout(tableOf(l.Tensors...))
		require.NoError(t, err)
		require.Equal(t, l.Tensors, again.Tensors)
		require.True(t, 0 <= l.Bytes && l.Bytes <= MaxBytes)
	})
}

package wire

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/tensor"
)

func numberedTable(number, tensors int) (t Table) {
	for i := range tensors {
		t.AddName(fmt.Sprint("request.", i))
		t.AddSpec(tensor.U8, []int64{int64(number)}, 0)
	}
	return t
}

func TestTablesArriveWholeHoweverTheSlotsTurnOver(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var sender, receiver Codec
		sender.BeBrief()
		var buf []byte
		var sent, got []Table
		var reused [3]Table // a sender writes each step's tables over the last
		for range 40 {
			f := &Send{Passes: make([]Pass, rapid.IntRange(1, 3).Draw(t, "passes"))}
			for i := range f.Passes {
				number, tensors := rapid.IntRange(0, tableSlots).Draw(t, "table"), rapid.SampledFrom([]int{1, 20, 21}).Draw(t, "tensors")
				table := numberedTable(number, tensors)
				reused[i] = Table{append(reused[i].Names[:0], table.Names...), append(reused[i].Specs[:0], table.Specs...)}
				f.Passes[i].Table = reused[i]
				sent = append(sent, table)
			}
			buf = sender.Append(nil, f)
			frame, _, err := receiver.Decode(buf)
			require.NoError(t, err)
			for _, p := range frame.(*Send).Passes {
				got = append(got, p.Table.clone())
			}
			clear(buf) // a slot must not point into a frame
		}
		require.Equal(t, sent, got)
	})
}

func TestARepeatedPassTakesFewBytesHoweverManyItsTensors(t *testing.T) {
	var codec Codec
	codec.BeBrief()
	f := &Deliver{ID: 1, Passes: []Delivery{{ID: 2, Table: numberedTable(8, 2048), Places: Places{}.Resize(1)}}}
	require.Greater(t, len(codec.Append(nil, f)), 2048*16)
	require.Less(t, len(codec.Append(nil, f)), 48)
}

func TestBadSlotsAreRefused(t *testing.T) {
	for cause, specs := range map[string][]byte{
		"slot 3, which has no table": {3},
		"slot 16 of the 16":          {tableSlots},
		"above the limit of 131072":  make([]byte, maxKnownTable+9),
	} {
		_, _, err := new(Codec).Decode(Append(nil, &Reserve{Table: Table{Specs: specs}}))
		require.ErrorIs(t, err, Invalid)
		require.ErrorContains(t, err, cause)
	}
}

func TestOnePlacePutsTensorsWhereTheArenaWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var table Table
		var items []arena.Item
		var bytes int64
		for i, size := range rapid.SliceOfN(rapid.SampledFrom([]int64{0, 1, 63, 64, 100}), 0, 8).Draw(t, "sizes") {
			item, flags := arena.Item{Size: size}, Flags(0)
			if bytes > 0 && rapid.Bool().Draw(t, "joined") {
				item.Joined, flags = true, Joined
			}
			items = append(items, item)
			bytes += size
			table.AddName(fmt.Sprint(i))
			table.AddSpec(tensor.U8, []int64{size}, flags)
		}
		layout, err := ParseLayout(table)
		require.NoError(t, err)
		require.Equal(t, arena.Span(items), layout.Span)

		want := make([]arena.Extent, len(items))
		arena.Lay(items, 5, 128, want)
		places := Places{}.Resize(1)
		places.Set(0, 5, 128)
		for i, spec := range layout.Tensors {
			segment, offset := layout.Place(places, i)
			require.Equal(t, want[i], arena.Extent{Segment: segment, Offset: offset, Size: spec.Span})
		}
		if bytes > 0 {
			require.NoError(t, layout.CheckPlaces(places, func(uint32) int64 { return 128 + layout.End }))
			require.ErrorContains(t, layout.CheckPlaces(places, func(uint32) int64 { return 127 + layout.End }), "outside segment 5")
		}
	})
}

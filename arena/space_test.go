package arena

import (
	"maps"
	"math"
	"math/bits"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestLayout(t *testing.T) {
	items := []Item{{10, true}, {0, false}, {20, true}, {64, false}, {1, false}, {0, true}}
	out := slices.Repeat([]Extent{{9, 9, 9}}, len(items))
	Lay(items, 3, 128, out)
	assert.Equal(t, []Extent{{3, 128, 10}, {}, {3, 138, 54}, {3, 192, 64}, {3, 256, 64}, {}}, out)
	assert.EqualValues(t, 192, Span(items))
	assert.Zero(t, Span(nil))
}

func TestSpanSaturates(t *testing.T) {
	for _, sizes := range [][]int64{
		{math.MaxInt64}, {math.MaxInt64 - 10}, {1 << 62, 1 << 62, 1 << 62, 1 << 62}, {-1}, {128, -64},
	} {
		assert.EqualValues(t, math.MaxInt64, Span(sized(sizes...)), "%v", sizes)
	}
	assert.EqualValues(t, 1<<62, Span(sized(1<<62)))
}

func sized(sizes ...int64) []Item {
	items := make([]Item, len(sizes))
	for i, size := range sizes {
		items[i].Size = size
	}
	return items
}

// A model is the allocator written plainly: a flag for each reserved byte.
type model map[uint32][]bool

func (m model) isFree(id uint32, start, end int64) bool {
	return end <= int64(len(m[id])) && !slices.Contains(m[id][start:end], true)
}

func (m model) mark(e Extent, used bool) {
	for i := range e.Size {
		m[e.Segment][e.Offset+i] = used
	}
}

func (m model) firstFit(size int64) (Extent, bool) {
	for _, id := range slices.Sorted(maps.Keys(m)) {
		for offset := int64(0); offset < int64(len(m[id])); offset += Align {
			if m.isFree(id, offset, offset+alignUp(size)) {
				return Extent{Segment: id, Offset: offset}, true
			}
		}
	}
	return Extent{}, false
}

func (m model) place(items []Item) ([]Extent, bool) {
	out := make([]Extent, len(items))
	if at, ok := m.firstFit(Span(items)); ok {
		Lay(items, at.Segment, at.Offset, out)
		for _, e := range out {
			m.mark(e, true)
		}
		return out, true
	}
	last := -1
	for i, item := range items {
		if item.Size == 0 {
			continue
		}
		at, ok := Extent{}, false
		if item.Joined && last >= 0 {
			prev := &out[last]
			at = Extent{Segment: prev.Segment, Offset: prev.Offset + items[last].Size}
			if ok = m.isFree(at.Segment, alignUp(at.Offset), alignUp(at.Offset+item.Size)); ok {
				prev.Size = items[last].Size
			}
		}
		if !ok {
			if at, ok = m.firstFit(item.Size); !ok {
				for _, e := range out {
					m.mark(e, false)
				}
				return nil, false
			}
		}
		at.Size = alignUp(at.Offset+item.Size) - at.Offset
		m.mark(at, true)
		out[i], last = at, i
	}
	return out, true
}

// ranges lists the maximal free ranges of a segment.
func (m model) ranges(id uint32) (list [][2]int64) {
	for i, used := range m[id] {
		switch {
		case used:
		case i > 0 && !m[id][i-1]:
			list[len(list)-1][1]++
		default:
			list = append(list, [2]int64{int64(i), int64(i) + 1})
		}
	}
	return list
}

// walk lists the ranges of a tree in order, and checks its sums.
func walk(t require.TestingT, tree *holes) (list [][2]int64, depth int) {
	var bytes int64
	var visit func(n int32, level int) int64
	visit = func(n int32, level int) int64 {
		if n == 0 {
			return 0
		}
		h := tree.nodes[n]
		best := visit(h.left, level+1)
		list, depth, bytes = append(list, [2]int64{h.start, h.end}), max(depth, level), bytes+h.end-h.start
		if best = max(best, h.usable(), visit(h.right, level+1)); best != h.best {
			require.Equal(t, best, h.best)
		}
		return best
	}
	visit(tree.root, 1)
	require.Equal(t, bytes, tree.bytes)
	return list, depth
}

func drawItems(t *rapid.T, largest int64) []Item {
	return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Item {
		return Item{Size: rapid.Int64Range(0, largest).Draw(t, "size"), Joined: rapid.Bool().Draw(t, "joined")}
	}), 1, 8).Filter(func(items []Item) bool { return Span(items) > 0 }).Draw(t, "items")
}

// drawFree removes from live one extent, or a part of one, and returns it.
func drawFree(t *rapid.T, live *[]Extent) Extent {
	*live = slices.DeleteFunc(*live, func(e Extent) bool { return e.Size == 0 })
	if len(*live) == 0 {
		t.Skip("nothing is reserved")
	}
	i := rapid.IntRange(0, len(*live)-1).Draw(t, "extent")
	e := (*live)[i]
	from, to := int64(0), e.Size
	if rapid.Bool().Draw(t, "part") {
		from = rapid.Int64Range(0, e.Size-1).Draw(t, "from")
		to = rapid.Int64Range(from+1, e.Size).Draw(t, "to")
	}
	*live = slices.Replace(*live, i, i+1, Extent{e.Segment, e.Offset, from}, Extent{e.Segment, e.Offset + to, e.Size - to})
	return Extent{e.Segment, e.Offset + from, to - from}
}

func TestPlacementAndGrowthMatchModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l := limits{capacity: rapid.Int64Range(1024, 6000).Draw(t, "capacity")}
		l.standard = rapid.Int64Range(Align, 1024).Draw(t, "standard")
		l.first = rapid.Int64Range(Align, l.standard).Draw(t, "first")
		var s space
		var live []Extent
		var lastID uint32
		m := model{}

		place := func(t *rapid.T, r *request) bool {
			want, fits := m.place(r.items)
			require.Equal(t, fits, s.place(r))
			if fits {
				require.Equal(t, want, r.out)
				live = append(live, r.out...)
			}
			return fits
		}
		free := func(e Extent) {
			if e.Size > 0 {
				s.find(e.Segment).free.add(e.Offset, e.Offset+e.Size)
				m.mark(e, false)
			}
		}
		draw := func(t *rapid.T) *request {
			items := drawItems(t, rapid.SampledFrom([]int64{100, 400, 2000}).Draw(t, "largest"))
			r := newRequest(items, make([]Extent, len(items)))
			return &r
		}

		t.Repeat(map[string]func(*rapid.T){
			"place": func(t *rapid.T) {
				r, reach := draw(t), l.reach(s)
				if place(t, r) {
					require.True(t, r.footprint().within(reach.now))
				}
			},
			"grow and place": func(t *rapid.T) {
				r, reach := draw(t), l.reach(s)
				p, ok := l.plan(s, r)
				if !ok {
					require.False(t, s.freeBytes() == s.size() && r.span <= l.capacity, "must fit the empty arena")
					return
				}
				require.True(t, r.footprint().within(reach.grown))
				for _, id := range p.retire {
					require.True(t, s.find(id).empty())
					s.remove(id)
					delete(m, id)
				}
				for _, size := range p.add {
					lastID++
					s = append(s, &region{id: lastID, size: size, free: newHoles(size, 1)})
					m[lastID] = make([]bool, size)
				}
				require.LessOrEqual(t, s.size(), l.capacity)
				require.True(t, place(t, r), "must fit after its plan")
			},
			"free": func(t *rapid.T) { free(drawFree(t, &live)) },
			"drain": func(*rapid.T) {
				for _, e := range live {
					free(e)
				}
				live = nil
			},
			"": func(t *rapid.T) {
				for _, r := range s {
					got, _ := walk(t, &r.free)
					require.Equal(t, m.ranges(r.id), got)
				}
			},
		})
	})
}

func TestHolesTakeUnions(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = 1000
		tree, m := newHoles(1, 1), model{1: slices.Repeat([]bool{true}, size)}
		m[1][0] = false
		for range rapid.IntRange(1, 60).Draw(t, "ranges") {
			start := rapid.Int64Range(0, size-1).Draw(t, "start")
			end := min(size, start+rapid.Int64Range(1, 200).Draw(t, "size"))
			require.Equal(t, slices.Contains(m[1][start:end], false), tree.overlaps(start, end))
			tree.add(start, end)
			m.mark(Extent{1, start, end - start}, false)
			got, _ := walk(t, &tree)
			require.Equal(t, m.ranges(1), got)
		}
	})
}

// Every operation makes a fixed number of descents, so depth bounds its work.
func TestDepthIsLogarithmicInHoles(t *testing.T) {
	for _, n := range []int64{1 << 8, 1 << 12, 1 << 17} {
		tree := newHoles(2*n*Align, 1)
		tree.take(tree.firstFit(Align), 2*n*Align)
		for i := range n { // in address order, the worst case for a plain tree
			tree.add(2*i*Align, (2*i+1)*Align)
		}
		for range n / 2 {
			tree.take(tree.firstFit(Align), Align)
		}
		list, depth := walk(t, &tree)
		assert.Len(t, list, int(n/2))
		assert.LessOrEqual(t, depth, 3*bits.Len64(uint64(n)), "%d holes", n/2)
	}
}

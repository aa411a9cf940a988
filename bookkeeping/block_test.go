package bookkeeping

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/tensor"
)

// sizes are the parts of a block of byte tensors without padding.
type sizes []int64

func (s sizes) Len() int     { return len(s) }
func (s sizes) Bytes() int64 { return sum(s) }

func (s sizes) Describe(i int, d *Descriptor) {
	d.DType, d.Shape, d.Size = tensor.U8, s[i:i+1], s[i]
	d.Offset, d.Span = sum(s[:i]), s[i]
}

func sum(values []int64) (total int64) {
	for _, v := range values {
		total += v
	}
	return total
}

// twin is a store, with its holders and holds in the order in which they were made.
type twin struct {
	*Store
	holders []Holder
	holds   []Hold
	freed   map[int64]int // how often each byte has been
}

func (w *twin) free(freed []Freed) {
	for _, f := range freed {
		for at := range f.Span {
			w.freed[f.Offset+at]++
		}
	}
}

func (w *twin) describe(hold Hold) (list []Descriptor, counts []int) {
	var into Descriptors
	w.Describe(w.IDs(hold), &into)
	return into.List, w.Counts(w.IDs(hold), nil)
}

func TestABlockBehavesAsItsTensorsWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		blocks, plain := &twin{Store: New(), freed: map[int64]int{}}, &twin{Store: New(), freed: map[int64]int{}}
		both := func(do func(*twin)) {
			do(blocks)
			do(plain)
		}
		for range 3 {
			both(func(w *twin) { w.holders = append(w.holders, w.NewHolder("x")) })
		}
		now, end := time.Unix(1, 0), int64(0)
		holder := func(t *rapid.T) int { return rapid.IntRange(0, 2).Draw(t, "holder") }
		hold := func(t *rapid.T) int {
			if len(plain.holds) == 0 {
				t.Skip()
			}
			return rapid.IntRange(0, len(plain.holds)-1).Draw(t, "hold")
		}
		t.Repeat(map[string]func(*rapid.T){
			"stamp": func(t *rapid.T) {
				parts, h := sizes(rapid.SliceOfN(rapid.Int64Range(0, 3), 0, 4).Draw(t, "sizes")), holder(t)
				block := Block{parts, "a", uint64(rapid.IntRange(1, 2).Draw(t, "generation")), Location{7, end, parts.Bytes()}}
				descs := make([]Descriptor, len(parts))
				for i, size := range parts {
					descs[i] = Descriptor{DType: tensor.U8, Shape: []int64{size}, Size: size, Owner: "a", Generation: block.Generation, Staged: true}
					if size > 0 {
						descs[i].Location = Location{7, end, size}
					}
					end += size
				}
				blocks.holds = append(blocks.holds, blocks.StampBlock(blocks.holders[h], now, block))
				plain.holds = append(plain.holds, plain.Put(plain.holders[h], now, descs))
			},
			"clone": func(t *rapid.T) {
				h, i := holder(t), hold(t)
				both(func(w *twin) { w.holds = append(w.holds, w.Clone(w.holders[h], now, w.holds[i])) })
			},
			"release": func(t *rapid.T) {
				i := hold(t)
				both(func(w *twin) { w.free(w.Release(w.holds[i], nil)) })
			},
			"release one": func(t *rapid.T) {
				i, position := hold(t), rapid.Uint32Range(0, 4).Draw(t, "position")
				both(func(w *twin) { w.free(w.ReleaseAt(w.holds[i], []uint32{position}, nil)) })
			},
			"describe": func(t *rapid.T) {
				i := hold(t)
				want, wantCounts := plain.describe(plain.holds[i])
				got, counts := blocks.describe(blocks.holds[i])
				require.Equal(t, want, got)
				require.Equal(t, wantCounts, counts)
			},
			"close": func(t *rapid.T) {
				h := holder(t)
				both(func(w *twin) {
					w.free(w.CloseHolder(w.holders[h], nil))
					w.holders[h] = w.NewHolder("x")
				})
			},
			"": func(t *rapid.T) {
				require.Equal(t, plain.freed, blocks.freed)
				require.Equal(t, plain.Len(), blocks.Len())
				for generation := range uint64(3) {
					require.ElementsMatch(t, slices.Collect(plain.Walk(generation, nil)), slices.Collect(blocks.Walk(generation, nil)))
				}
			},
		})
	})
}

func TestABlockIsHeldAndFreedWholeUntilOneTensorIsReleased(t *testing.T) {
	s, now := New(), time.Now()
	h := s.NewHolder("x")
	block := Block{Parts: sizes{1, 2, 3}, Location: Location{1, 64, 6}}
	var freed []Freed
	require.Zero(t, testing.AllocsPerRun(10, func() {
		first := s.StampBlock(h, now, block)
		second := s.Clone(h, now, first)
		freed = s.Release(second, s.Release(first, freed[:0]))
	}))
	require.Equal(t, []Freed{{Location: block.Location, Staged: true}}, freed)

	first := s.StampBlock(h, now, block)
	second := s.Clone(h, now, first)
	at, whole := s.Whole(second)
	require.True(t, whole)
	require.Equal(t, block.Location, at)
	require.Empty(t, s.ReleaseAt(first, []uint32{0, 2}, nil))
	_, whole = s.Whole(second)
	require.False(t, whole)
	require.Equal(t, []Freed{{Location: Location{1, 64, 1}, Staged: true}, {Location: Location{1, 67, 3}, Staged: true}}, s.Release(second, nil))
}

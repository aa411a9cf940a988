package core

import (
	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Space is what some passes ask of the arena, and what they were given. A copy of one must not grow.
type Space struct {
	// Span is how many bytes they take when they lie together.
	Span int64
	// Extents has one extent if they do, and otherwise one for each tensor.
	Extents []arena.Extent

	layouts []*wire.Layout
	tensors int

	// Most spaces are one pass in one range, and then need no memory but this.
	oneLayout [1]*wire.Layout
	oneExtent [1]arena.Extent
}

// Add asks for the room of one more pass.
func (sp *Space) Add(layout *wire.Layout) {
	if sp.layouts == nil {
		sp.layouts = sp.oneLayout[:0]
	}
	sp.layouts = append(sp.layouts, layout)
	sp.Span += layout.Span
	sp.tensors += len(layout.Tensors)
}

// placeTogether records that the passes lie in one range.
func (sp *Space) placeTogether(at arena.Extent) { sp.Extents = append(sp.oneExtent[:0], at) }

// items returns what the arena needs to place each tensor by itself.
func (sp *Space) items() []arena.Item {
	items := make([]arena.Item, 0, sp.tensors)
	for _, layout := range sp.layouts {
		for i := range layout.Tensors {
			t := &layout.Tensors[i]
			items = append(items, arena.Item{Size: t.Size, Joined: t.Flags&wire.Joined != 0})
		}
	}
	return items
}

// perTensor returns the size and the place of each tensor of a reserved space.
func (sp *Space) perTensor() ([]arena.Item, []arena.Extent) {
	items := sp.items()
	if len(sp.Extents) != 1 {
		return items, sp.Extents
	}
	extents := make([]arena.Extent, len(items))
	arena.Lay(items, sp.Extents[0].Segment, sp.Extents[0].Offset, extents)
	return items, extents
}

// eachPass yields the position of each pass of a reserved space, and its extents in the same form.
func (sp *Space) eachPass(yield func(int, []arena.Extent) bool) {
	var one [1]arena.Extent
	var tensors int
	var offset int64
	for i, layout := range sp.layouts {
		own := one[:]
		switch {
		case len(sp.Extents) != 1:
			own = sp.Extents[tensors:][:len(layout.Tensors)]
		case layout.Span == 0:
			own[0] = arena.Extent{}
		default:
			whole := sp.Extents[0]
			own[0] = arena.Extent{Segment: whole.Segment, Offset: whole.Offset + offset, Size: layout.Span}
		}
		if !yield(i, own) {
			return
		}
		tensors += len(layout.Tensors)
		offset += layout.Span
	}
}

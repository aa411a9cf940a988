package bookkeeping

// slab stores values under generation-tagged handles. A handle is a slot's
// index in its low 32 bits and the slot's generation in its high 32. The
// generation is odd while the slot is in use and even while it is free, so 0 is
// no handle. A slot whose generation wraps is never used again.
type slab[H ~uint64, T any] struct {
	slots []slot[T]
	free  []uint32
	live  int
}

type slot[T any] struct {
	generation uint32
	value      T
}

// add takes a slot. Its value is whatever the previous user left. Pointers from
// add, get and at are good until the next add.
func (s *slab[H, T]) add() (H, *T) {
	var index uint32
	if last := len(s.free) - 1; last >= 0 {
		index, s.free = s.free[last], s.free[:last]
	} else {
		index, s.slots = uint32(len(s.slots)), append(s.slots, slot[T]{})
	}
	s.live++
	sl := &s.slots[index]
	sl.generation++
	return H(sl.generation)<<32 | H(index), &sl.value
}

// get returns the value of h, or nil unless h is live.
func (s *slab[H, T]) get(h H) *T {
	index, generation := uint(uint32(h)), uint32(h>>32)
	if index >= uint(len(s.slots)) || s.slots[index].generation != generation || generation&1 == 0 {
		return nil
	}
	return &s.slots[index].value
}

// at returns the value of a handle known to be live.
func (s *slab[H, T]) at(h H) *T { return &s.slots[uint32(h)].value }

// remove makes a live handle stale.
func (s *slab[H, T]) remove(h H) {
	s.live--
	sl := &s.slots[uint32(h)]
	sl.generation++
	if sl.generation != 0 {
		s.free = append(s.free, uint32(h))
	}
}

// all yields every live handle with its value.
func (s *slab[H, T]) all(yield func(H, *T) bool) {
	for index := range s.slots {
		sl := &s.slots[index]
		if sl.generation&1 == 1 && !yield(H(sl.generation)<<32|H(index), &sl.value) {
			return
		}
	}
}

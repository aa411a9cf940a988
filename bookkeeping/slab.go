package bookkeeping

import "math/bits"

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
		index = uint32(len(s.slots))
		s.slots = append(s.slots, slot[T]{})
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

const (
	minListClass = 3
	maxListClass = 16
)

// listPool recycles the id lists of holds. Class c has lists of capacity 1<<c,
// so a short hold never pins a long list. A class keeps at most 1<<maxListClass
// ids' worth, which bounds what a burst leaves behind at about 7 MiB.
type listPool [maxListClass + 1][][]ID

func listClass(n int) int { return bits.Len(uint(max(n, 1<<minListClass) - 1)) }

// get returns a non-nil list of n arbitrary ids.
func (p *listPool) get(n int) []ID {
	class := listClass(n)
	if class > maxListClass {
		return make([]ID, n)
	}
	last := len(p[class]) - 1
	if last < 0 {
		return make([]ID, n, 1<<class)
	}
	list := p[class][last]
	p[class][last] = nil
	p[class] = p[class][:last]
	return list[:n]
}

// put takes back a list that get returned. It ignores nil.
func (p *listPool) put(list []ID) {
	class := listClass(cap(list))
	if list != nil && class <= maxListClass && len(p[class]) < 1<<(maxListClass-class) {
		p[class] = append(p[class], list)
	}
}

package bookkeeping

import (
	"cmp"
	"slices"
	"time"
)

type holderState struct {
	name  string
	first Hold // head of the list of its holds
}

// Usage is what one holder holds.
type Usage struct {
	Holder  Holder
	Name    string
	Holds   int
	Tensors int       // distinct tensors in those holds
	Bytes   int64     // the sum of their sizes, without padding
	Since   time.Time // when its oldest live hold was made
}

// NewHolder returns a holder with no holds. The name only appears in [Usage],
// and need not be unique.
func (s *Store) NewHolder(name string) Holder {
	h, holder := s.holders.add()
	holder.name = name
	return h
}

// Rename changes a holder's name.
func (s *Store) Rename(h Holder, name string) {
	if holder := s.holders.get(h); holder != nil {
		holder.name = name
	}
}

// CloseHolder releases everything h holds and forgets h. It appends to freed
// the tensors that nobody holds any more.
func (s *Store) CloseHolder(h Holder, freed []Freed) []Freed {
	holder := s.holders.get(h)
	if holder == nil {
		return freed
	}
	for holder.first != 0 {
		freed = s.Release(holder.first, freed)
	}
	holder.name = ""
	s.holders.remove(h)
	return freed
}

// Usage lists the holders that have a live hold, most bytes first and then by
// name. A tensor counts once for each holder that has it, so the total can
// exceed the bytes in use. Usage walks every hold: keep it off the hot path.
func (s *Store) Usage() []Usage {
	return slices.SortedFunc(s.Walk(0, nil), func(a, b Usage) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Holder, b.Holder))
	})
}

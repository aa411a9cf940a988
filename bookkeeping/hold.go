package bookkeeping

import (
	"math"
	"time"
)

type holdState struct {
	ids        []ID // 0 at released positions; every other id is live
	left       int  // positions not yet released
	since      time.Time
	persistent bool

	holder     Holder
	prev, next Hold // the holder's other holds

	// A hold on a block has no ids. The holds of one block form a circle.
	block                    blockID
	prevOfBlock, nextOfBlock Hold
}

// Hold gives h a new hold on ids, which may repeat and may be the result of
// [Store.IDs]. It is all or nothing: if h is stale or any id is unknown, it
// holds none and returns 0. An empty list gives a live hold.
func (s *Store) Hold(h Holder, now time.Time, ids []ID) Hold {
	if s.holders.get(h) == nil {
		return 0
	}
	for i, id := range ids {
		count := s.counts.get(id)
		if count == nil || *count == math.MaxUint32 {
			for _, taken := range ids[:i] {
				*s.counts.at(taken)--
			}
			return 0
		}
		*count++
	}
	list := s.lists.get(len(ids))
	copy(list, ids)
	return s.newHold(h, now, list)
}

// Clone gives h a new hold on what is left of another, at the same positions. It
// returns 0 if h or that hold is stale.
func (s *Store) Clone(h Holder, now time.Time, from Hold) Hold {
	state := s.holds.get(from)
	if state == nil || s.holders.get(h) == nil {
		return 0
	}
	if state.block != 0 {
		return s.shareBlock(h, now, from)
	}
	left := state.left
	hold := s.newHold(h, now, s.countAgain(state.ids))
	s.holds.at(hold).left = left
	return hold
}

// countAgain adds one to the count of each id that is not 0, and returns a copy of the list.
func (s *Store) countAgain(ids []ID) []ID {
	list := s.lists.get(len(ids))
	copy(list, ids)
	for _, id := range list {
		if id != 0 {
			*s.counts.at(id)++
		}
	}
	return list
}

// Persist is like [Store.Hold], and also makes Descriptor.Persist true for as
// long as any hold made this way covers the tensor.
func (s *Store) Persist(h Holder, now time.Time, ids []ID) Hold {
	hold := s.Hold(h, now, ids)
	if hold == 0 {
		return 0
	}
	s.holds.at(hold).persistent = true
	for _, id := range ids {
		s.records.at(id).persists++
	}
	return hold
}

// IDs returns the tensors of a hold by position, with 0 at released positions,
// or nil if the hold is stale. The slice is borrowed: do not write to it, and
// do not use it after the store's next change. It splits a [Block], which
// leaves the results of earlier calls valid.
func (s *Store) IDs(hold Hold) []ID {
	state := s.holds.get(hold)
	if state == nil {
		return nil
	}
	if state.block != 0 {
		s.split(state)
	}
	return state.ids[:len(state.ids):len(state.ids)]
}

// Live reports whether hold has been issued and has not ended.
func (s *Store) Live(hold Hold) bool { return s.holds.get(hold) != nil }

// Transfer gives hold to another holder, keeping its age. It reports false, and
// changes nothing, if either is stale.
func (s *Store) Transfer(hold Hold, to Holder) bool {
	state := s.holds.get(hold)
	if state == nil || s.holders.get(to) == nil {
		return false
	}
	s.unlink(state)
	s.link(hold, state, to)
	return true
}

// Release ends hold, releasing whatever is left of it, and appends to freed the
// tensors that nobody holds any more.
func (s *Store) Release(hold Hold, freed []Freed) []Freed {
	state := s.holds.get(hold)
	if state == nil {
		return freed
	}
	if state.block != 0 {
		freed = s.leaveBlock(hold, state, freed)
	} else {
		freed = s.drop(state.ids, state.persistent, freed)
	}
	s.endHold(hold, state)
	return freed
}

// ReleaseAt releases some positions of hold, and appends to freed the tensors
// that nobody holds any more. It skips positions that are out of range or
// already released. If no position is left afterwards, the hold ends.
func (s *Store) ReleaseAt(hold Hold, positions []uint32, freed []Freed) []Freed {
	state := s.holds.get(hold)
	if state == nil {
		return freed
	}
	if state.block != 0 {
		s.split(state)
	}
	for _, position := range positions {
		if i := uint(position); i < uint(len(state.ids)) && state.ids[i] != 0 {
			freed = s.drop(state.ids[i:i+1], state.persistent, freed)
			state.ids[i] = 0
			state.left--
		}
	}
	if state.left == 0 {
		s.endHold(hold, state)
	}
	return freed
}

// drop takes one count from each id that is not 0, and forgets the tensors that
// have none left.
func (s *Store) drop(ids []ID, persistent bool, freed []Freed) []Freed {
	for _, id := range ids {
		if id == 0 {
			continue
		}
		if persistent {
			s.records.at(id).persists--
		}
		count := s.counts.at(id)
		*count--
		if *count != 0 {
			continue
		}
		r := s.records.at(id)
		freed = append(freed, Freed{})
		f := &freed[len(freed)-1]
		f.Generation, f.Location, f.Staged, f.Tag = r.generation, r.location, r.staged, r.tag
		s.records.strings.release(r.owner)
		s.records.strings.release(r.shape)
		s.counts.remove(id)
	}
	return freed
}

// newHold takes over ids, a list from the pool whose tensors are already counted.
func (s *Store) newHold(h Holder, now time.Time, ids []ID) Hold {
	hold, state := s.holds.add()
	state.ids, state.left, state.since = ids, len(ids), now
	s.link(hold, state, h)
	return hold
}

func (s *Store) endHold(hold Hold, state *holdState) {
	s.unlink(state)
	s.lists.put(state.ids)
	*state = holdState{}
	s.holds.remove(hold)
}

func (s *Store) link(hold Hold, state *holdState, h Holder) {
	holder := s.holders.at(h)
	state.holder, state.prev, state.next = h, 0, holder.first
	if holder.first != 0 {
		s.holds.at(holder.first).prev = hold
	}
	holder.first = hold
}

func (s *Store) unlink(state *holdState) {
	if state.prev != 0 {
		s.holds.at(state.prev).next = state.next
	} else {
		s.holders.at(state.holder).first = state.next
	}
	if state.next != 0 {
		s.holds.at(state.next).prev = state.prev
	}
}

package bookkeeping

import (
	"math"
	"slices"
	"time"
)

type holdState struct {
	single     [1]ID // the tensor of a hold that has one position, and so no list
	list       []ID
	since      time.Duration // from the store's epoch
	left       int32         // positions not yet released
	persistent bool

	holder     Holder
	prev, next Hold // the holder's other holds

	// A hold on a block has no ids. The holds of one block form a circle.
	block                    blockID
	prevOfBlock, nextOfBlock Hold
}

// ids returns the hold's tensors, with 0 at released positions. Every other id is live.
func (state *holdState) ids() []ID {
	if state.single[0] != 0 {
		return state.single[:]
	}
	return state.list
}

// Hold gives h a new hold on ids, which may repeat and may be the result of
// [Store.IDs]. It is all or nothing: if h is stale or any id is unknown, it
// holds none and returns 0. An empty list gives a live hold.
func (s *Store) Hold(h Holder, now time.Time, ids []ID) Hold {
	if s.holders.get(h) == nil {
		return 0
	}
	for i, id := range ids {
		if !s.take(id) {
			for _, taken := range ids[:i] {
				s.headers.at(taken).count--
			}
			return 0
		}
	}
	hold, state := s.newHold(h, now)
	copy(s.makeList(state, len(ids)), ids)
	return hold
}

// take adds one to a tensor's count, unless the tensor is unknown or the count would wrap.
func (s *Store) take(id ID) bool {
	head := s.headers.get(id)
	if head == nil || head.count == math.MaxUint32 {
		return false
	}
	head.count++
	return true
}

// Exchange moves a hold that was made on one tensor to id, which may be the same, and
// counts its age from now. That costs less than a new hold and a release. It appends the
// former tensor to freed if nobody holds it any more. It reports false, and changes nothing,
// if id is unknown, or if the hold is stale, persistent, on a [Block] or not on one tensor.
func (s *Store) Exchange(hold Hold, now time.Time, id ID, freed []Freed) ([]Freed, bool) {
	state := s.holds.get(hold)
	if state == nil || state.single[0] == 0 || state.persistent {
		return freed, false
	}
	if id != state.single[0] {
		if !s.take(id) {
			return freed, false
		}
		freed = s.drop(state.single[:], false, freed)
		state.single[0] = id
	}
	state.since = s.sinceEpoch(now)
	return freed, true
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
	hold, clone := s.newHold(h, now)
	s.copyList(clone, s.holds.at(from))
	return hold
}

// copyList gives a hold that has no tensors those that are left of another.
func (s *Store) copyList(to, from *holdState) {
	ids := from.ids()
	copy(s.makeList(to, len(ids)), ids)
	to.left = from.left
	for _, id := range ids {
		if id != 0 {
			s.headers.at(id).count++
		}
	}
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
// do not use it once that hold has been released, even in part, or exchanged.
// Other changes to the store leave it valid. IDs splits a [Block].
func (s *Store) IDs(hold Hold) []ID {
	state := s.holds.get(hold)
	if state == nil {
		return nil
	}
	if state.block != 0 {
		s.split(state)
	}
	return slices.Clip(state.ids())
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
		freed = s.drop(state.ids(), state.persistent, freed)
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
	ids := state.ids()
	for _, position := range positions {
		if i := uint(position); i < uint(len(ids)) && ids[i] != 0 {
			freed = s.drop(ids[i:i+1], state.persistent, freed)
			ids[i] = 0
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
		head := s.headers.at(id)
		head.count--
		if head.count != 0 {
			continue
		}
		r := s.records.at(id)
		freed = append(freed, Freed{})
		f := &freed[len(freed)-1]
		f.Generation, f.Location, f.Staged, f.Tag = r.generation, r.location, r.staged, head.tag
		s.records.strings.release(r.owner)
		s.records.strings.release(r.shape)
		s.headers.remove(id)
	}
	return freed
}

// newHold returns a hold that has no tensors yet.
func (s *Store) newHold(h Holder, now time.Time) (Hold, *holdState) {
	hold, state := s.holds.add()
	state.since = s.sinceEpoch(now)
	s.link(hold, state, h)
	return hold, state
}

// makeList gives a hold n positions, which the caller must fill with ids that it has counted.
func (s *Store) makeList(state *holdState, n int) []ID {
	state.left = int32(n)
	if n == 1 {
		return state.single[:]
	}
	state.list = s.lists.get(n)
	return state.list
}

func (s *Store) endHold(hold Hold, state *holdState) {
	s.unlink(state)
	s.lists.put(state.list)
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

// sinceEpoch keeps a time in a third of the room. The first time that the store is given is its epoch.
func (s *Store) sinceEpoch(now time.Time) time.Duration {
	if s.epoch.IsZero() {
		s.epoch = now
	}
	return now.Sub(s.epoch)
}

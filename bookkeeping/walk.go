package bookkeeping

import "iter"

// walkStride is how many holders, holds and tensors a walk visits between pauses.
const walkStride = 1024

// Walk yields what [Store.Usage] lists, in no order. Unless generation is zero,
// it counts only the tensors of that [Descriptor.Generation], and leaves out the
// holders that have none.
//
// It calls pause, if that is not nil, after each small part of the work. The
// store may change during pause and in the loop's body, so a caller can let go
// of its lock there. A hold that begins, ends or moves meanwhile may or may not
// be counted.
func (s *Store) Walk(generation uint64, pause func()) iter.Seq[Usage] {
	return func(yield func(Usage) bool) {
		w := walk{Store: s, generation: generation, pause: pause, countedFor: make([]uint32, len(s.headers.slots))}
		w.blockCountedFor = make([]uint32, len(s.blocks.slots))
		for h := range s.holders.all {
			u := w.usage(h)
			if u.Holds > 0 && !yield(u) {
				return
			}
			if w.pauseDue(1) {
				pause()
			}
		}
	}
}

type walk struct {
	*Store
	generation      uint64
	pause           func()
	work            int      // since the last pause
	countedFor      []uint32 // by a tensor's slot, one more than the slot of the holder that counted it last
	blockCountedFor []uint32 // likewise
}

// pauseDue adds some work, and reports whether a pause is due.
func (w *walk) pauseDue(work int) bool {
	w.work += work
	if w.pause == nil || w.work < walkStride {
		return false
	}
	w.work = 0
	return true
}

func (w *walk) usage(h Holder) Usage {
	holder := w.holders.at(h)
	u := Usage{Holder: h, Name: holder.name}
	for hold := holder.first; hold != 0; {
		state := w.holds.at(hold)
		ids := state.ids()
		// A hold with neither is the bookmark of another walk.
		if ids != nil && w.countTensors(&u, ids) || state.block != 0 && w.countBlock(&u, state.block) {
			if since := w.epoch.Add(state.since); u.Holds == 0 || since.Before(u.Since) {
				u.Since = since
			}
			u.Holds++
		}
		if w.pauseDue(1 + len(ids)) {
			hold = w.pauseAfter(hold)
		} else {
			hold = state.next
		}
	}
	return u
}

// countTensors adds to a usage, and reports whether the hold belongs to it.
func (w *walk) countTensors(u *Usage, ids []ID) bool {
	counts := w.generation == 0
	for _, id := range ids {
		if id == 0 || w.generation != 0 && w.records.at(id).generation != w.generation {
			continue
		}
		counts = true
		if mark(w.countedFor, uint32(id), u.Holder) {
			u.Tensors++
			u.Bytes += w.records.at(id).size
		}
	}
	return counts
}

func (w *walk) countBlock(u *Usage, id blockID) bool {
	b := w.blocks.at(id)
	if w.generation != 0 && (b.Generation != w.generation || b.Parts.Len() == 0) {
		return false
	}
	if mark(w.blockCountedFor, uint32(id), u.Holder) {
		u.Tensors += b.Parts.Len()
		u.Bytes += b.Parts.Bytes()
	}
	return true
}

// mark reports whether a holder has yet to count a slot, and notes that it has now.
func mark(countedFor []uint32, slot uint32, h Holder) bool {
	if int(slot) >= len(countedFor) || countedFor[slot] == uint32(h)+1 {
		return false
	}
	countedFor[slot] = uint32(h) + 1
	return true
}

// pauseAfter pauses, and returns the hold to go on with. Any hold may end
// meanwhile, so it keeps its place with a bookmark: a hold without a list.
func (w *walk) pauseAfter(hold Hold) Hold {
	bookmark, state := w.holds.add()
	before := w.holds.at(hold)
	*state = holdState{holder: before.holder, prev: hold, next: before.next}
	if before.next != 0 {
		w.holds.at(before.next).prev = bookmark
	}
	before.next = bookmark

	w.pause()

	state = w.holds.get(bookmark)
	if state == nil { // its holder was closed
		return 0
	}
	next := state.next
	w.endHold(bookmark, state)
	return next
}

package bookkeeping

import "time"

// Block is tensors that lie together in one range. Until a call needs one of them by
// its id, the store keeps them as one record, so that holding and freeing them takes
// the same time however many they are. After that they are like any other tensors.
type Block struct {
	Parts      Parts
	Owner      string
	Generation uint64
	Location   // of the whole range
}

// Parts describes the tensors of a block. It must never change, so many blocks can share one.
type Parts interface {
	// Len returns the number of tensors, and Bytes the sum of their sizes.
	Len() int
	Bytes() int64
	// Describe sets a tensor's DType, Shape, Size, Span, and its Offset from the block's start.
	// The spans must cover the block exactly.
	Describe(i int, d *Descriptor)
}

type blockID uint64

// StampBlock adds the tensors of a block as staged, and returns the only hold on them.
// It returns 0 and adds nothing if h is stale.
func (s *Store) StampBlock(h Holder, now time.Time, b Block) Hold {
	if s.holders.get(h) == nil {
		return 0
	}
	id, block := s.blocks.add()
	*block = b
	s.inBlocks += b.Parts.Len()
	hold, state := s.newHold(h, now)
	state.block = id
	state.prevOfBlock, state.nextOfBlock = hold, hold
	return hold
}

// Whole returns where a hold's tensors lie, if they are still one block.
func (s *Store) Whole(hold Hold) (Location, bool) {
	state := s.holds.get(hold)
	if state == nil || state.block == 0 {
		return Location{}, false
	}
	return s.blocks.at(state.block).Location, true
}

// shareBlock gives h a hold on the block of another.
func (s *Store) shareBlock(h Holder, now time.Time, from Hold) Hold {
	hold, state := s.newHold(h, now)
	before := s.holds.at(from)
	state.block = before.block
	state.prevOfBlock, state.nextOfBlock = from, before.nextOfBlock
	s.holds.at(before.nextOfBlock).prevOfBlock = hold
	before.nextOfBlock = hold
	return hold
}

// leaveBlock takes a hold off its block. If that was the last, it appends the block to freed.
func (s *Store) leaveBlock(hold Hold, state *holdState, freed []Freed) []Freed {
	if state.nextOfBlock != hold {
		s.holds.at(state.prevOfBlock).nextOfBlock = state.nextOfBlock
		s.holds.at(state.nextOfBlock).prevOfBlock = state.prevOfBlock
		return freed
	}
	b := s.blocks.at(state.block)
	freed = append(freed, Freed{Generation: b.Generation, Location: b.Location, Staged: true})
	s.forgetBlock(state.block)
	return freed
}

func (s *Store) forgetBlock(id blockID) {
	b := s.blocks.at(id)
	s.inBlocks -= b.Parts.Len()
	*b = Block{}
	s.blocks.remove(id)
}

// split gives each tensor of a hold's block an id, and each hold on that block the list of them.
func (s *Store) split(first *holdState) {
	b := s.blocks.at(first.block)
	ids := s.makeList(first, b.Parts.Len())
	d := &s.part
	*d = Descriptor{Owner: b.Owner, Generation: b.Generation, Staged: true}
	for i := range ids {
		b.Parts.Describe(i, d)
		d.Segment = b.Segment
		d.Offset += b.Offset
		if d.Size == 0 {
			d.Location = Location{}
		}
		ids[i] = s.add(d)
	}
	s.forgetBlock(first.block)
	first.block = 0
	for other := s.holds.at(first.nextOfBlock); other != first; other = s.holds.at(other.nextOfBlock) {
		other.block = 0
		s.copyList(other, first)
	}
}

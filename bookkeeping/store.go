// Package bookkeeping records where tensors are and who holds them. It never
// touches their bytes, does no IO and reads no clock: the caller passes the
// time in, and gets back the list of tensors whose space it may free.
//
// A holder (a connection, a peer, a queue, a key, a request) has holds, and a
// hold is a list of tensors. The store keeps these invariants:
//
//   - A tensor's count is the number of unreleased positions that name it, over
//     all holds. It is forgotten when the count reaches zero, and reported as
//     [Freed] exactly once, by the call that took the last position.
//   - Every hold has exactly one holder, so closing a holder leaves nothing of
//     it behind.
//   - An [ID], [Hold] or [Holder] is never 0 and is never issued twice. One
//     that is stale or made up changes nothing, so a late or repeated release
//     is harmless.
//
// Apart from [Store.Usage] and [Store.Walk], a call takes time in proportion to the
// tensors it names, however many others are live, and a store that has grown to its
// working size does not allocate. Tensors that are stamped as a [Block] count as one.
package bookkeeping

import (
	"time"

	"github.com/tensorferry/tensorferry/tensor"
)

// ID names a tensor in the store that issued it.
type ID uint64

// Hold names one delivery to one holder: a list of tensors, each held once for
// every position at which it appears.
type Hold uint64

// Holder names something that has holds.
type Holder uint64

// Location is a tensor's place in its owner's arena.
type Location struct {
	Segment uint32
	Offset  int64
	Span    int64 // arena bytes that the tensor owns: its size plus padding
}

// Descriptor is what the store knows about one tensor.
type Descriptor struct {
	DType tensor.DType
	Shape []int64
	Size  int64

	// Owner is the worker whose arena has the bytes, and Generation tells which
	// life of that worker.
	Owner      string
	Generation uint64

	Location

	Staged  bool // the bytes are at Location
	Persist bool // a hold made by [Store.Persist] covers the tensor

	// Tag is the caller's own, and comes back in [Freed].
	Tag uint32
}

// Descriptors is a reusable buffer for [Store.Describe]. The zero value is
// ready to use.
type Descriptors struct {
	List []Descriptor
	dims []int64 // backs every Shape in List
}

// Freed reports a tensor, or a whole [Block], whose last hold went. The store has
// already forgotten it.
type Freed struct {
	Generation uint64
	Location
	Staged bool
	Tag    uint32
}

// header is the part of a tensor's state that is read most often.
type header struct {
	count uint32 // unreleased positions that name the tensor
	tag   uint32
}

// Store is a set of reference-counted descriptors. It is not safe for
// concurrent use.
type Store struct {
	// Taking and dropping a hold reads only headers, twelve bytes a tensor. The
	// rest of a descriptor is in records, at the same index.
	headers slab[ID, header]
	records records

	holds   slab[Hold, holdState]
	holders slab[Holder, holderState]
	lists   listPool
	epoch   time.Time

	blocks   slab[blockID, Block]
	inBlocks int        // tensors
	part     Descriptor // scratch for split
}

// New returns an empty store.
func New() *Store {
	return &Store{records: records{strings: interner{index: make(map[string]symbol), entries: make([]interned, 1)}}}
}

// Put adds one new tensor for each descriptor and returns the only hold on
// them; [Store.IDs] gives their ids. The descriptors are copied, and their
// Persist is ignored. Put returns 0 and adds nothing if h is stale.
func (s *Store) Put(h Holder, now time.Time, descs []Descriptor) Hold {
	if s.holders.get(h) == nil {
		return 0
	}
	hold, state := s.newHold(h, now)
	ids := s.makeList(state, len(descs))
	for i := range descs {
		ids[i] = s.add(&descs[i])
	}
	return hold
}

// add adds a tensor whose count is one.
func (s *Store) add(d *Descriptor) ID {
	id, head := s.headers.add()
	head.count, head.tag = 1, d.Tag
	s.records.set(id, d)
	return id
}

// Stamp moves ids[i] to at[i] and marks it staged, skipping unknown ids. It
// leaves holds as they are. There must be a location for every id.
func (s *Store) Stamp(ids []ID, at []Location) {
	for i, id := range ids {
		if s.headers.get(id) != nil {
			r := s.records.at(id)
			r.location, r.staged = at[i], true
		}
	}
}

// Describe replaces into.List with the descriptors of ids, in order. An unknown
// id gives the zero Descriptor. The list and its shapes are copies, good until
// into is next passed to Describe.
func (s *Store) Describe(ids []ID, into *Descriptors) {
	if cap(into.List) < len(ids) {
		into.List = make([]Descriptor, len(ids))
	}
	list, dims := into.List[:len(ids)], into.dims[:0]
	for i, id := range ids {
		head := s.headers.get(id)
		if head == nil {
			list[i] = Descriptor{}
			continue
		}
		list[i].Tag = head.tag
		dims = s.records.describe(id, &list[i], dims)
	}
	into.List, into.dims = list, dims
}

// Count returns how many times a tensor is held: 0 if it is unknown.
func (s *Store) Count(id ID) int {
	if head := s.headers.get(id); head != nil {
		return int(head.count)
	}
	return 0
}

// Counts appends to counts the [Store.Count] of each id.
func (s *Store) Counts(ids []ID, counts []int) []int {
	for _, id := range ids {
		counts = append(counts, s.Count(id))
	}
	return counts
}

// Tag returns the Tag of a tensor's descriptor: 0 if it is unknown.
func (s *Store) Tag(id ID) uint32 {
	if head := s.headers.get(id); head != nil {
		return head.tag
	}
	return 0
}

// Len returns the number of live tensors.
func (s *Store) Len() int { return s.headers.live + s.inBlocks }

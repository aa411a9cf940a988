package bookkeeping

import (
	"math"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/tensor"
)

var epoch = time.Unix(0, 0)

func batch(n int, shape ...int64) []Descriptor {
	descs := make([]Descriptor, n)
	for i := range descs {
		descs[i] = Descriptor{DType: tensor.BF16, Shape: shape, Size: 8192, Owner: "a", Location: Location{Offset: int64(i)}}
	}
	return descs
}

func TestLateReleaseSparesTheSlotsNextUser(t *testing.T) {
	s := New()
	h := s.NewHolder("reader")
	old := s.Put(h, epoch, batch(1))
	oldID := s.IDs(old)[0]
	require.Len(t, s.Release(old, nil), 1)

	next := s.Put(h, epoch, batch(1))
	nextID := s.IDs(next)[0]
	require.Equal(t, uint32(old), uint32(next), "the hold's slot is reused")
	require.Equal(t, uint32(oldID), uint32(nextID), "the tensor's slot is reused")

	require.Empty(t, s.Release(old, nil))
	require.Empty(t, s.ReleaseAt(old, []uint32{0}, nil))
	require.Zero(t, s.Hold(h, epoch, []ID{nextID, oldID}))
	require.Equal(t, []int{0, 1}, s.Counts([]ID{oldID, nextID}, nil))
}

func TestIDsOutlastChangesToOtherHolds(t *testing.T) {
	for _, n := range []int{1, 3} {
		s := New()
		h := s.NewHolder("reader")
		hold := s.Put(h, epoch, batch(n))
		ids := s.IDs(hold)
		want := slices.Clone(ids)
		for range 100 { // the store grows several times, and reuses slots and lists
			other := s.Put(h, epoch, batch(n))
			require.Equal(t, want, s.IDs(s.Hold(h, epoch, ids)))
			clone := s.Clone(h, epoch, hold)
			s.Exchange(clone, epoch, s.IDs(other)[0], nil)
			s.ReleaseAt(clone, []uint32{0}, nil)
			s.Release(other, nil)
			require.Equal(t, want, ids)
		}
	}
}

func TestSlotIsRetiredBeforeItsGenerationRepeats(t *testing.T) {
	var s slab[ID, int]
	first, _ := s.add()
	s.remove(first)
	s.slots[0].generation = math.MaxUint32 - 1

	last, _ := s.add()
	require.Equal(t, ID(math.MaxUint32)<<32, last)
	s.remove(last)

	next, _ := s.add()
	require.Equal(t, uint32(1), uint32(next))
	for _, stale := range []ID{0, first, last} {
		require.Nil(t, s.get(stale))
	}
}

func TestHoldRefusesToWrapACount(t *testing.T) {
	s := New()
	h := s.NewHolder("reader")
	id := s.IDs(s.Put(h, epoch, batch(1)))[0]
	s.headers.at(id).count = math.MaxUint32 - 1
	require.Zero(t, s.Hold(h, epoch, []ID{id, id}))
	require.Equal(t, uint32(math.MaxUint32-1), s.headers.at(id).count)
}

func TestBatchLargerThanAnyPageOrPooledList(t *testing.T) {
	const n = 1<<maxListClass + 1
	s := New()
	hold := s.Put(s.NewHolder("writer"), epoch, batch(n))
	freed := s.Release(hold, nil)
	require.Len(t, freed, n)
	for i, f := range freed {
		if f.Offset != int64(i) {
			t.Fatalf("tensor %d came back with offset %d", i, f.Offset)
		}
	}
}

func TestStringsGoWithTheirLastUser(t *testing.T) {
	s := New()
	h := s.NewHolder("peer")
	for i := range 1000 {
		s.Release(s.Put(h, epoch, []Descriptor{{Owner: strconv.Itoa(i), Shape: []int64{1, 2, 3, 4, int64(i)}}}), nil)
	}
	require.Empty(t, s.records.strings.index)
	require.Equal(t, make([]interned, 3), s.records.strings.entries)
}

func TestBurstLeavesLittlePooled(t *testing.T) {
	s := New()
	h := s.NewHolder("queue")
	ids := slices.Repeat(s.IDs(s.Put(h, epoch, batch(1))), 4<<maxListClass)
	s.Hold(h, epoch, ids)
	for range 1000 {
		s.Hold(h, epoch, ids[:256])
	}
	s.CloseHolder(h, nil)

	kept := 0
	for _, class := range s.lists {
		for _, list := range class[:cap(class)] {
			kept += cap(list)
		}
	}
	for _, slot := range s.holds.slots {
		kept += cap(slot.value.list)
	}
	require.LessOrEqual(t, kept, 1<<maxListClass+1<<minListClass)
}

func TestDescribedShapesDoNotShareCapacity(t *testing.T) {
	s := New()
	ids := s.IDs(s.Put(s.NewHolder("writer"), epoch, batch(2, 5, 6)))
	var into Descriptors
	s.Describe(ids, &into)
	s.Describe(ids, &into)
	_ = append(into.List[0].Shape, 99)
	require.Equal(t, []int64{5, 6}, into.List[1].Shape)
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	s := New()
	descs := append(batch(128, 1, 4096), batch(128, 2, 8, 16, 4, 64)...)
	at := make([]Location, len(descs))
	queue := s.NewHolder("queue")
	var (
		into   Descriptors
		freed  []Freed
		counts []int
	)
	pass := func() {
		reader := s.NewHolder("reader")
		safety := s.Put(queue, epoch, descs)
		s.Stamp(s.IDs(safety), at)
		s.Describe(s.IDs(safety), &into)
		counts = s.Counts(s.IDs(safety), counts[:0])
		s.Transfer(s.Persist(queue, epoch, s.IDs(safety)), reader)
		delivery := s.Hold(reader, epoch, s.IDs(safety))
		freed = s.Release(safety, freed[:0])
		freed = s.ReleaseAt(delivery, []uint32{3, 200}, freed)
		freed = s.CloseHolder(reader, freed)
	}
	require.Zero(t, testing.AllocsPerRun(100, pass))
	require.Len(t, freed, len(descs))
}

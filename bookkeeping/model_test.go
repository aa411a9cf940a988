package bookkeeping

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/tensor"
)

// model is the store written the obvious way. It has no counts: a tensor is
// live while a search of the holds finds it.
type model struct {
	store *Store
	now   time.Time
	into  Descriptors

	tensors map[ID]Descriptor
	holds   map[Hold]*modelHold
	holders map[Holder]string

	// Every handle ever issued, stale ones too.
	allIDs     []ID
	allHolds   []Hold
	allHolders []Holder
}

type modelHold struct {
	holder     Holder
	ids        []ID
	since      time.Time
	persistent bool
}

func TestStoreMatchesModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &model{
			store:   New(),
			tensors: map[ID]Descriptor{},
			holds:   map[Hold]*modelHold{},
			holders: map[Holder]string{},
		}
		m.newHolder(t)
		m.newHolder(t)
		t.Repeat(map[string]func(*rapid.T){
			"newHolder": m.newHolder, "rename": m.rename, "closeHolder": m.closeHolder,
			"put": m.put, "hold": m.hold, "stamp": m.stamp, "transfer": m.transfer, "exchange": m.exchange,
			"release": m.release, "releaseAt": m.releaseAt, "": m.check,
		})
		for _, h := range m.allHolders {
			m.store.CloseHolder(h, nil)
		}
		require.Zero(t, m.store.Len())
		require.Zero(t, m.store.holds.live)
		require.Empty(t, m.store.records.strings.index)
	})
}

// pick draws a handle: mostly a live one, else a stale, zero or made-up one.
func pick[H ~uint64, V any](t *rapid.T, all []H, live map[H]V) H {
	kind := rapid.IntRange(0, 9).Draw(t, "kind")
	switch {
	case kind < 7 && len(live) > 0:
		return rapid.SampledFrom(slices.DeleteFunc(slices.Clone(all), func(h H) bool {
			_, ok := live[h]
			return !ok
		})).Draw(t, "live")
	case kind < 9 && len(all) > 0:
		return rapid.SampledFrom(all).Draw(t, "any")
	}
	return H(rapid.IntRange(0, 4).Draw(t, "generation"))<<32 | H(rapid.IntRange(0, 8).Draw(t, "index"))
}

func issue[H ~uint64](t *rapid.T, all *[]H, h H) {
	require.NotZero(t, h)
	require.NotContains(t, *all, h, "handle issued twice")
	*all = append(*all, h)
}

func (m *model) pickIDs(t *rapid.T) []ID {
	ids := make([]ID, rapid.IntRange(0, 4).Draw(t, "ids"))
	for i := range ids {
		ids[i] = pick(t, m.allIDs, m.tensors)
	}
	return ids
}

func drawLocation(t *rapid.T) Location {
	return Location{rapid.Uint32().Draw(t, "segment"), rapid.Int64().Draw(t, "offset"), rapid.Int64().Draw(t, "span")}
}

var drawDescriptor = rapid.Custom(func(t *rapid.T) Descriptor {
	rank := rapid.IntRange(0, 6).Draw(t, "rank")
	return Descriptor{
		DType:      tensor.DType(rapid.IntRange(1, 22).Draw(t, "dtype")),
		Shape:      append([]int64(nil), rapid.SliceOfN(rapid.SampledFrom([]int64{3, 1 << 40}), rank, rank).Draw(t, "shape")...),
		Size:       rapid.Int64Range(0, 100).Draw(t, "size"),
		Owner:      rapid.SampledFrom([]string{"a", "b", "", "c"}).Draw(t, "owner"),
		Generation: rapid.Uint64().Draw(t, "generation"),
		Location:   drawLocation(t),
		Staged:     rapid.Bool().Draw(t, "staged"),
		Tag:        rapid.Uint32().Draw(t, "tag"),
		Persist:    rapid.Bool().Draw(t, "persist"),
	}
})

func (m *model) newHolder(t *rapid.T) {
	name := rapid.SampledFrom([]string{"x", "y"}).Draw(t, "name")
	h := m.store.NewHolder(name)
	issue(t, &m.allHolders, h)
	m.holders[h] = name
}

func (m *model) rename(t *rapid.T) {
	h := pick(t, m.allHolders, m.holders)
	m.store.Rename(h, "renamed")
	if _, ok := m.holders[h]; ok {
		m.holders[h] = "renamed"
	}
}

func (m *model) closeHolder(t *rapid.T) {
	h := pick(t, m.allHolders, m.holders)
	delete(m.holders, h)
	for hold, state := range m.holds {
		if state.holder == h {
			delete(m.holds, hold)
		}
	}
	m.expectFreed(t, func(freed []Freed) []Freed { return m.store.CloseHolder(h, freed) })
}

func (m *model) put(t *rapid.T) {
	h, descs := pick(t, m.allHolders, m.holders), rapid.SliceOfN(drawDescriptor, 0, 10).Draw(t, "descs")
	hold := m.store.Put(h, m.now, descs)
	if _, ok := m.holders[h]; !ok {
		require.Zero(t, hold)
		return
	}
	issue(t, &m.allHolds, hold)
	ids := slices.Clone(m.store.IDs(hold))
	require.Len(t, ids, len(descs))
	for i, d := range descs {
		issue(t, &m.allIDs, ids[i])
		d.Shape = slices.Clone(d.Shape)
		m.tensors[ids[i]] = d
		clear(descs[i].Shape) // the store must have its own copy
	}
	m.holds[hold] = &modelHold{holder: h, ids: ids, since: m.now}
}

func (m *model) hold(t *rapid.T) {
	h, ids := pick(t, m.allHolders, m.holders), m.pickIDs(t)
	if rapid.Bool().Draw(t, "borrowed") {
		ids = m.store.IDs(pick(t, m.allHolds, m.holds))
	}
	want := &modelHold{holder: h, ids: append([]ID{}, ids...), since: m.now, persistent: rapid.Bool().Draw(t, "persistent")}
	take := m.store.Hold
	if want.persistent {
		take = m.store.Persist
	}
	hold := take(h, m.now, ids)
	_, ok := m.holders[h]
	for _, id := range want.ids {
		_, known := m.tensors[id]
		ok = ok && known
	}
	if !ok {
		require.Zero(t, hold)
		return
	}
	issue(t, &m.allHolds, hold)
	m.holds[hold] = want
}

func (m *model) stamp(t *rapid.T) {
	ids := m.pickIDs(t)
	at := make([]Location, len(ids))
	for i, id := range ids {
		at[i] = drawLocation(t)
		if d, ok := m.tensors[id]; ok {
			d.Location, d.Staged = at[i], true
			m.tensors[id] = d
		}
	}
	m.store.Stamp(ids, at)
}

func (m *model) transfer(t *rapid.T) {
	hold, to := pick(t, m.allHolds, m.holds), pick(t, m.allHolders, m.holders)
	_, ok := m.holders[to]
	if ok = ok && m.holds[hold] != nil; ok {
		m.holds[hold].holder = to
	}
	require.Equal(t, ok, m.store.Transfer(hold, to))
}

func (m *model) exchange(t *rapid.T) {
	hold, id := pick(t, m.allHolds, m.holds), pick(t, m.allIDs, m.tensors)
	state := m.holds[hold]
	_, known := m.tensors[id]
	want := known && state != nil && len(state.ids) == 1 && !state.persistent
	if want {
		state.ids[0], state.since = id, m.now
	}
	m.expectFreed(t, func(freed []Freed) []Freed {
		freed, ok := m.store.Exchange(hold, m.now, id, freed)
		require.Equal(t, want, ok)
		return freed
	})
}

func (m *model) release(t *rapid.T) {
	hold := pick(t, m.allHolds, m.holds)
	delete(m.holds, hold)
	m.expectFreed(t, func(freed []Freed) []Freed { return m.store.Release(hold, freed) })
}

func (m *model) releaseAt(t *rapid.T) {
	hold := pick(t, m.allHolds, m.holds)
	positions := rapid.SliceOfN(rapid.SampledFrom([]uint32{0, 1, 2, 3, 4, 9, 1<<32 - 1}), 0, 6).Draw(t, "positions")
	if state := m.holds[hold]; state != nil {
		for i := range state.ids {
			if slices.Contains(positions, uint32(i)) {
				state.ids[i] = 0
			}
		}
		if !slices.ContainsFunc(state.ids, func(id ID) bool { return id != 0 }) {
			delete(m.holds, hold)
		}
	}
	m.expectFreed(t, func(freed []Freed) []Freed { return m.store.ReleaseAt(hold, positions, freed) })
}

func (m *model) count(id ID) (count int, persist bool) {
	for _, state := range m.holds {
		for _, held := range state.ids {
			if held == id {
				count, persist = count+1, persist || state.persistent
			}
		}
	}
	return count, persist
}

// expectFreed checks that call appends exactly the tensors the model no longer holds.
func (m *model) expectFreed(t *rapid.T, call func([]Freed) []Freed) {
	earlier := Freed{Generation: 12345}
	want := []Freed{earlier}
	for id, d := range m.tensors {
		if count, _ := m.count(id); count == 0 {
			want = append(want, Freed{d.Generation, d.Location, d.Staged, d.Tag})
			delete(m.tensors, id)
		}
	}
	got := call([]Freed{earlier})
	require.Equal(t, earlier, got[0])
	require.ElementsMatch(t, want, got)
}

func (m *model) check(t *rapid.T) {
	m.now = time.Unix(rapid.Int64Range(0, 1000).Draw(t, "now"), 0)
	require.Equal(t, len(m.tensors), m.store.Len())

	descs, counts := []Descriptor{}, []int{-1}
	for _, id := range m.allIDs {
		d := m.tensors[id]
		count, persist := m.count(id)
		d.Persist = persist
		require.Equal(t, d.Tag, m.store.Tag(id))
		descs, counts = append(descs, d), append(counts, count)
	}
	m.store.Describe(m.allIDs, &m.into)
	require.Equal(t, descs, append([]Descriptor{}, m.into.List...))
	require.Equal(t, counts, m.store.Counts(m.allIDs, []int{-1}))

	for _, hold := range m.allHolds {
		var ids []ID
		if state := m.holds[hold]; state != nil {
			ids = state.ids
		}
		require.Equal(t, ids, m.store.IDs(hold))
		require.Equal(t, m.holds[hold] != nil, m.store.Live(hold))
	}
	require.Equal(t, m.usage(), m.store.Usage())
}

func (m *model) usage() (usage []Usage) {
	for h, name := range m.holders {
		var times []time.Time
		held := map[ID]bool{}
		for _, state := range m.holds {
			if state.holder == h {
				times = append(times, state.since)
				for _, id := range state.ids {
					held[id] = true
				}
			}
		}
		if len(times) == 0 {
			continue
		}
		delete(held, 0)
		u := Usage{Holder: h, Name: name, Holds: len(times), Tensors: len(held), Since: slices.MinFunc(times, time.Time.Compare)}
		for id := range held {
			u.Bytes += m.tensors[id].Size
		}
		usage = append(usage, u)
	}
	slices.SortFunc(usage, func(a, b Usage) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Holder, b.Holder))
	})
	return usage
}

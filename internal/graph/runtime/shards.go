package runtime

import (
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// siblings reports whether two letters are parts of one sharded signal.
func siblings(a, b *mail) bool {
	return a.Kind == b.Kind && a.Walk == b.Walk && a.Pass == b.Pass && a.Index == b.Index &&
		a.Loops == b.Loops && a.Count == b.Count && a.Shard.Parts == b.Shard.Parts
}

// complete reports whether a parked part is the first, and all its siblings have come.
func (rt *Runtime) complete(r *request, m *mail) bool {
	if m.Shard.Part != 0 {
		return false
	}
	found := uint32(0)
	for i := range r.parked {
		if siblings(m, &r.parked[i]) {
			found++
		}
	}
	return found >= m.Shard.Parts
}

// join takes the parked siblings of a first part, and lists each tensor's rows in rank order.
func (rt *Runtime) join(r *request, first *mail) bool {
	parts, agree := make([]bookkeeping.Hold, first.Shard.Parts), true
	parts[0] = first.hold
	count := len(rt.store.IDs(first.hold))
	r.parked = slices.DeleteFunc(r.parked, func(m mail) bool {
		if !siblings(first, &m) {
			return false
		}
		parts[m.Shard.Part], agree = m.hold, agree && m.Shard.Shapes == first.Shard.Shapes
		return true
	})
	if !agree || slices.ContainsFunc(parts, func(h bookkeeping.Hold) bool { return h == 0 || len(rt.store.IDs(h)) != count }) {
		rt.fail(r, wire.Errorf(wire.Invalid, "the ranks that make %s gave shards of different shapes or types", rt.describe(&first.Letter)))
		return false
	}
	ids := rt.ids[:0]
	for i := range count {
		for _, part := range parts {
			ids = append(ids, rt.store.IDs(part)[i])
		}
	}
	first.hold, rt.ids = rt.store.Hold(r.holder, rt.now, ids), ids
	for i := range parts {
		rt.release(&parts[i])
	}
	return true
}

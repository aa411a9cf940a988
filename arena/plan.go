package arena

import "slices"

// limits bound the growth of a space.
type limits struct {
	capacity int64 // of all regions together
	standard int64 // the usual size of one
	first    int64 // the size of the first one, which is no more than that
}

// step returns the size of the next region for a space of some size, and a request of some span.
func (l limits) step(size, span int64) int64 {
	return min(max(l.first, size, span), l.standard)
}

// A plan changes a space so that a request fits.
type plan struct {
	retire []uint32 // empty regions to remove first
	add    []int64  // sizes of the regions to append
}

// A footprint sums up the sizes of a request, or bounds what a space can take, so that most
// requests that cannot fit are turned away without a dry run.
type footprint struct {
	total  int64
	widest int64 // of one item
}

func (b footprint) within(bound footprint) bool {
	return b.total <= bound.total && b.widest <= bound.widest
}

func (r *request) footprint() footprint {
	b := footprint{total: r.span}
	for _, item := range r.items {
		b.widest = max(b.widest, item.Size)
	}
	return b
}

// A reach bounds the requests that a space can take, as it is and after growth.
type reach struct {
	now, grown footprint
	canGrow    bool
}

func (l limits) reach(s space) reach {
	now := footprint{total: s.freeBytes(), widest: s.largest()}
	room := l.capacity - s.size()
	spare := room
	for _, r := range s {
		if r.empty() {
			spare += r.size
		}
	}
	grown := footprint{total: now.total + room, widest: max(now.widest, spare)}
	return reach{now: now, grown: grown, canGrow: spare >= Align}
}

// plan finds the growth after which s.place(r) succeeds, and leaves s as it
// was. The plan is empty if the request fits already.
func (l limits) plan(s space, r *request) (plan, bool) {
	if s.firstFit(r.span) != nil {
		return plan{}, true
	}
	if p, ok := l.dryRun(s, r, false); ok {
		return p, true
	}
	return l.dryRun(s, r, true)
}

// dryRun scatters a request, and appends an imaginary region whenever an item
// fits nowhere. First fit reaches a new region only after the older ones, and
// only regions that took no item are retired, so the real placement will repeat
// the dry run.
//
// Regions of the standard size waste their tails. As a last resort, all empty
// regions give way to a single one for whatever the others cannot take.
func (l limits) dryRun(s space, r *request, lastResort bool) (plan, bool) {
	var p plan
	trial := slices.Clone(s)
	room := l.capacity - s.size()
	makeRoom := func(need int64) {
		for _, old := range slices.Backward(s) {
			if room < need && old.empty() && trial.find(old.id) != nil {
				trial.remove(old.id)
				p.retire = append(p.retire, old.id)
				room += old.size
			}
		}
	}
	if lastResort {
		makeRoom(l.capacity)
	}

	n := trial.scatter(r, 0)
	for ; n < len(r.items); n = trial.scatter(r, n) {
		need := alignUp(r.items[n].Size)
		if lastResort {
			need = Span(r.items[n:])
		}
		makeRoom(need)
		if room < need {
			break
		}
		step := l.step(l.capacity-room, r.span)
		added := &region{id: 1, size: min(max(need, step), room)}
		if len(s) > 0 {
			added.id += s[len(s)-1].id
		}
		added.id += uint32(len(p.add))
		added.free = newHoles(added.size, 1)
		trial = append(trial, added)
		p.add = append(p.add, added.size)
		room -= added.size
	}
	trial.undo(r, n)
	return p, n == len(r.items)
}

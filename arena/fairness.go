package arena

import "time"

// firstBlock is how long overtaking is first blocked for a waiter.
const firstBlock = 250 * time.Millisecond

// fairness lets requests overtake the oldest waiter until they are all that
// keeps it waiting, and then blocks them.
//
// To know when that is, it keeps a shadow: the memory as it would be had nobody
// overtaken. The shadow is cloned at the first overtaking, and from then on gets
// every free and every change of segments, but no reservation.
type fairness struct {
	shadow   space
	shadowed bool  // the shadow is in use; otherwise it is only storage
	timeout  alarm // set while overtaking is blocked
	timeouts int   // how often the timeout has passed for this waiter
}

func (f *fairness) blocked() bool { return f.timeout.armed }

func (f *fairness) block() { f.timeout.set(firstBlock << f.timeouts) }

// reset allows overtaking and forgets the overtakers, for a new oldest waiter.
func (f *fairness) reset() {
	f.timeout.stop()
	f.shadowed, f.timeouts = false, 0
}

// expire follows a timeout. The overtakers so far count as rightful holders
// from now on, and later ones get twice as long to leave.
func (f *fairness) expire() {
	f.shadowed = false
	f.timeouts++
}

// overtaking must be called before an overtaker changes memory.
func (f *fairness) overtaking(memory space) {
	if !f.shadowed {
		f.shadow.copyFrom(memory)
		f.shadowed = true
	}
}

func (f *fairness) freed(e Extent) {
	if f.shadowed {
		f.shadow.find(e.Segment).free.add(e.Offset, e.Offset+e.Size)
	}
}

func (f *fairness) attached(r *region) {
	if f.shadowed {
		f.shadow = append(f.shadow, &region{id: r.id, size: r.size, free: newHoles(r.size, 1)})
	}
}

func (f *fairness) retired(id uint32) {
	if f.shadowed {
		f.shadow.remove(id)
	}
}

// starved reports whether w would fit, with growth, had nobody overtaken it.
func (f *fairness) starved(w *waiter, l limits) bool {
	if !f.shadowed || !w.footprint.within(l.reach(f.shadow).grown) {
		return false
	}
	_, ok := l.plan(f.shadow, &w.request)
	return ok
}

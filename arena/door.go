package arena

import "time"

// firstPatience is how long the door first stays shut for a waiter.
const firstPatience = 250 * time.Millisecond

// The door lets requests overtake the oldest waiter until they are all that
// keeps it waiting.
//
// To know when that is, it keeps a shadow: the memory as it would be had nobody
// overtaken. The shadow is cloned at the first overtaking, and from then on gets
// every free and every change of segments, but no reservation.
type door struct {
	shadow   space
	shadowed bool  // the shadow is in use; otherwise it is only storage
	timeout  alarm // set while the door is shut
	timeouts int   // how often it has rung for this waiter
}

func (d *door) shut() bool { return d.timeout.armed }

func (d *door) close() { d.timeout.set(firstPatience << d.timeouts) }

// reset opens the door and forgets the overtakers, for a new oldest waiter.
func (d *door) reset() {
	d.timeout.stop()
	d.shadowed, d.timeouts = false, 0
}

// giveUp follows a timeout. The overtakers so far count as rightful holders
// from now on, and later ones get twice as long to leave.
func (d *door) giveUp() {
	d.shadowed = false
	d.timeouts++
}

// overtaking must be called before an overtaker changes memory.
func (d *door) overtaking(memory space) {
	if !d.shadowed {
		d.shadow.copyFrom(memory)
		d.shadowed = true
	}
}

func (d *door) freed(e Extent) {
	if d.shadowed {
		d.shadow.find(e.Segment).free.add(e.Offset, e.Offset+e.Size)
	}
}

func (d *door) attached(r *region) {
	if d.shadowed {
		d.shadow = append(d.shadow, &region{id: r.id, size: r.size, free: newHoles(r.size, 1)})
	}
}

func (d *door) retired(id uint32) {
	if d.shadowed {
		d.shadow.remove(id)
	}
}

// wronged reports whether w would fit, with growth, had nobody overtaken it.
func (d *door) wronged(w *waiter, l limits) bool {
	if !d.shadowed || !w.bulk.within(l.reach(d.shadow).grown) {
		return false
	}
	_, ok := l.plan(d.shadow, &w.request)
	return ok
}

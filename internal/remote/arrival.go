package remote

import (
	"bytes"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// arrival is a frame that waits for its tensors.
type arrival struct {
	frame           wire.Frame
	pulls           []*pull
	queue           *queue
	since           time.Time
	timer           *time.Timer
	noWait, revoked bool
}

// queue keeps the order of a peer's frames for one channel, or for one request of a graph.
// Only the first that lacks space waits for it, so a later one cannot take what it needs.
type queue struct {
	core.Listed
	link     *link
	key      queueKey
	arrivals []*arrival
	placed   int // of those, how many at the front have their space
	noWait   int // and how many fail rather than wait for it
}

// queueKey is zero for a fetch, which waits for nothing else.
type queueKey struct {
	channel  string
	instance uint64
	request  wire.Handle
}

// take reports whether a frame is one that must wait for tensors, or concerns such a one.
func (l *link) take(frame wire.Frame) (bool, error) {
	switch f := frame.(type) {
	case *wire.Ship:
		return true, l.takeShip(f)
	case *wire.Deliver:
		return true, l.takeFetched(f)
	case *wire.Mail:
		return l.takeMail(f)
	case *wire.Revoke:
		if a := l.shipments[f.Shipment]; a != nil {
			a.revoke(wire.Errorf(wire.Cancelled, "the sender cancelled the pass"))
			return true, nil
		}
	case *wire.Segment, *wire.Retire:
		return true, wire.Errorf(wire.Invalid, "a worker on another host cannot share a segment")
	}
	return false, nil
}

func (l *link) takeShip(f *wire.Ship) error {
	c, id := l.f.c, f.Pass.ID
	if l.shipments[id] != nil {
		return wire.Errorf(wire.Invalid, "shipment %d came twice", id)
	}
	if err := l.peer.CheckShip(f); err != nil {
		return err
	}
	if c.Refusal.Code != "" && f.Job.Job == "" { // a job was admitted when it was offered
		l.peer.Tell(&wire.Release{Delivery: id})
		l.peer.Tell(&wire.Shipped{Shipment: id, Step: wire.Done, Error: c.Refusal})
		return nil
	}
	a := &arrival{frame: f, noWait: f.NoWait}
	l.shipments[id] = a
	if ttl := wire.Duration(f.TTL); ttl > 0 {
		a.timer = c.After(ttl, func() {
			a.revoke(wire.Errorf(wire.Expired,
				"the pass did not reach the arena of worker %q within its ttl of %v", c.Name, ttl))
		})
	}
	return l.enqueue(a, queueKey{channel: f.Channel}, &f.Pass)
}

func (l *link) takeFetched(f *wire.Deliver) error {
	if len(f.Passes) != 1 {
		return wire.Errorf(wire.Invalid, "a fetch was answered with %d passes", len(f.Passes))
	}
	w := l.peer.Forwarded(f.ID)
	if w == nil {
		l.peer.Tell(&wire.Release{Delivery: f.Passes[0].ID})
		return nil
	}
	if w.Answered {
		return wire.Errorf(wire.Invalid, "a fetch was answered twice")
	}
	a, forget := &arrival{frame: f}, w.OnEnd
	w.Answered = true
	w.OnEnd = func() {
		forget()
		a.revoke(wire.Error{})
	}
	return l.enqueue(a, queueKey{}, &f.Passes[0])
}

func (l *link) takeMail(f *wire.Mail) (bool, error) {
	if kept, err := l.f.Mailbox.Defer(l.peer, f); kept {
		return true, err
	}
	key := queueKey{instance: f.Instance, request: f.Letter.Request}
	if len(f.Parcels) == 0 && (l.queues[key] == nil || !l.f.Mailbox.KeepsOrder(f)) {
		return false, nil
	}
	deliveries := make([]*wire.Delivery, len(f.Parcels))
	for i := range f.Parcels {
		deliveries[i] = &f.Parcels[i].Delivery
	}
	return true, l.enqueue(&arrival{frame: f}, key, deliveries...)
}

func (l *link) enqueue(a *arrival, key queueKey, deliveries ...*wire.Delivery) error {
	q := l.queues[key]
	if q == nil {
		q = &queue{link: l, key: key}
		if key != (queueKey{}) {
			l.queues[key] = q
		}
	}
	if a.noWait {
		q.noWait++
	}
	a.queue, a.since = q, l.f.c.Now
	q.arrivals = append(q.arrivals, a)
	l.pending[a] = struct{}{}
	l.f.due.Add(q)
	for _, d := range deliveries {
		d.Metadata = bytes.Clone(d.Metadata)
		d.Traceparent = wire.PeerTraceparent(d.Traceparent)
		p, err := l.pullFor(d)
		if err != nil {
			a.revoke(wire.AsError(err))
			return err
		}
		p.noWait = a.noWait
		p.users++
		p.queues = append(p.queues, q)
		a.pulls = append(a.pulls, p)
	}
	return nil
}

// advance begins the next pulls, and hands on the frames whose tensors have come. It reports
// whether it did anything but find that the same Mail frame must still wait.
func (q *queue) advance() bool {
	f, before := q.link.f, q.placed
	_, waited := f.waitingMail[q]
	delete(f.waitingMail, q)
	for q.placed < len(q.arrivals) && q.arrivals[q.placed].place() {
		q.placed++
	}
	moved := !waited || q.placed != before
	switch waiting := q.arrivals[q.placed:]; {
	case len(waiting) == 0:
	case q.key.instance != 0:
		f.waitingMail[q] = struct{}{}
	case q.noWait > 0 && !waiting[0].noWait:
		why := wire.Errorf(wire.Full,
			"an earlier pass is waiting for room in the arena of worker %q; %s", f.c.Name, f.c.Holders.Top())
		for _, a := range waiting {
			if a.noWait {
				a.revoke(why)
			}
		}
	}
	for q.placed > 0 && !slices.ContainsFunc(q.arrivals[0].pulls, func(p *pull) bool { return !p.ended }) {
		a := q.arrivals[0]
		q.arrivals[0] = nil
		q.arrivals = q.arrivals[1:]
		q.placed--
		if !a.revoked {
			a.handle()
		}
		a.release()
		moved = true
	}
	if len(q.arrivals) == 0 && q.link.queues[q.key] == q {
		delete(q.link.queues, q.key)
	}
	return moved
}

// place begins an arrival's pulls, and reports whether it needs no more space.
func (a *arrival) place() bool {
	if f, ok := a.frame.(*wire.Mail); ok && !a.revoked && !a.mayReserve(f) {
		return false
	}
	return !slices.ContainsFunc(a.pulls, func(p *pull) bool { return !p.begin() })
}

func (a *arrival) mayReserve(f *wire.Mail) bool {
	mailbox := a.queue.link.f.Mailbox
	if !mailbox.Wants(f) {
		a.revoke(wire.Error{})
		return true
	}
	var bytes int64
	begun := true
	for _, p := range a.pulls {
		switch {
		case p.begun && !p.placed && !p.ended: // the frame was let in, and waits for the arena
			return false
		case !p.begun:
			bytes += p.layout.Bytes
			begun = false
		}
	}
	return begun || mailbox.MayReserve(f, bytes, a.queue.placed == 0)
}

// handle takes a frame whose tensors have come, or have failed to.
func (a *arrival) handle() {
	l := a.queue.link
	c, peer := l.f.c, l.peer
	delete(l.pending, a) // it can no longer be revoked
	var failure wire.Error
	held := make([]core.Hold, len(a.pulls))
	for i, p := range a.pulls {
		held[i] = p.held
		if p.failure.Code != "" {
			failure = p.failure
		}
	}
	switch f := a.frame.(type) {
	case *wire.Mail:
		l.f.Mailbox.Pulled(peer, f, held, failure)
	case *wire.Ship:
		pass := a.pulled(&f.Pass, failure)
		if failure.Code != "" {
			peer.Tell(&wire.Shipped{Shipment: f.Pass.ID, Step: wire.Done, Error: failure})
			return
		}
		if f.TTL > 0 { // it has run since the descriptors came
			f.TTL = max(f.TTL-c.Now.Sub(a.since).Microseconds(), 1)
		}
		peer.Receive(f, c.Holds.Copy(c.Holds.Transit, core.Hold{Pass: pass, ID: held[0].ID}), wire.Error{})
	case *wire.Deliver:
		pass := a.pulled(&f.Passes[0], failure)
		w := peer.Forwarded(f.ID)
		if failure.Code != "" {
			w.Fail(failure)
			return
		}
		w.End()
		w.From.Answer(w.ID, core.Hold{Pass: pass, ID: held[0].ID})
	}
}

// pulled returns the pass of an arrival that has one delivery, and records the span of its pull.
func (a *arrival) pulled(d *wire.Delivery, failure wire.Error) *core.Pass {
	pass := &core.Pass{Layout: a.pulls[0].layout, Metadata: d.Metadata, Traceparent: d.Traceparent}
	a.queue.link.peer.RecordPull(pass, a.since, failure)
	return pass
}

// revoke gives an arrival up at once, wherever it stands.
func (a *arrival) revoke(why wire.Error) {
	l := a.queue.link
	if _, pending := l.pending[a]; !pending {
		return
	}
	a.revoked = true
	if f, ok := a.frame.(*wire.Ship); ok {
		l.peer.Tell(&wire.Shipped{Shipment: f.Pass.ID, Step: wire.Done, Error: why})
	}
	a.release()
	l.f.due.Add(a.queue)
}

// release ends an arrival's use of its pulls.
func (a *arrival) release() {
	l := a.queue.link
	if f, ok := a.frame.(*wire.Ship); ok && l.shipments[f.Pass.ID] == a {
		delete(l.shipments, f.Pass.ID)
	}
	delete(l.pending, a)
	core.Stop(a.timer)
	if a.noWait {
		a.noWait = false
		a.queue.noWait--
	}
	for _, p := range a.pulls {
		p.release()
	}
	a.pulls = nil
}

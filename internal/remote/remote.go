// Package remote moves passes between a worker and its peers on other hosts.
//
// Such a peer cannot map this worker's arena, so its tensors are pulled into the arena before the frame
// that describes them is handled. Space is reserved before any byte is asked for: that is the backpressure.
package remote

import (
	"os"
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxInline      = 16 << 10 // bytes of a pass that ride with its descriptors
	maxInlineFrame = 1 << 20
)

// Mailbox takes the Mail frames of graphs, whose tensors need room that the graph's runners need too.
type Mailbox interface {
	// Defer may keep a frame, to give it to the peer's Handle again later.
	Defer(from *core.Peer, f wire.Frame) (kept bool, err error)
	// KeepsOrder reports whether a frame without tensors must wait for the earlier ones of its request.
	KeepsOrder(f *wire.Mail) bool
	// Wants reports whether the frame's request still runs.
	Wants(f *wire.Mail) bool
	// MayReserve reports whether the frame may take its space now. If not, it is asked again.
	// first says that no earlier frame of its request has space.
	MayReserve(f *wire.Mail, bytes int64, first bool) bool
	// Pulled hands over a frame with one hold for each parcel, or with a failure. The caller keeps the holds.
	Pulled(from *core.Peer, f *wire.Mail, parcels []core.Hold, failure wire.Error)
}

// Feature is the part of a worker that is about other hosts.
type Feature struct {
	core.Base
	c           *core.Core
	Mailbox     Mailbox // it must be set before a link is up
	due         core.Worklist[*queue]
	waitingMail map[*queue]struct{} // for MayReserve
	pulledBytes uint64
}

// New makes the feature.
func New(c *core.Core) *Feature { return &Feature{c: c, waitingMail: make(map[*queue]struct{})} }

// link is a peer's core.Remote, and its outbox.
type link struct {
	wire.Outbox
	bulk.Transport
	f       *Feature
	peer    *core.Peer
	inlined int // bytes in the frame that is being built

	queues    map[queueKey]*queue
	pending   map[*arrival]struct{}
	shipments map[uint64]*arrival // those of them that are Ship frames
	pulls     map[uint64]*pull    // by the key of their tensors
}

// Link is core.PeerUp for a peer on another host.
func (f *Feature) Link(hello *wire.PeerHello, out wire.Outbox, transport bulk.Transport) *core.Peer {
	l := &link{
		Outbox: out, Transport: transport, f: f,
		queues: make(map[queueKey]*queue), pending: make(map[*arrival]struct{}),
		shipments: make(map[uint64]*arrival), pulls: make(map[uint64]*pull),
	}
	l.peer = f.c.PeerUp(hello, l, nil, l) // only its frames need this, and none has been handled yet
	return l.peer
}

func linkOf(p *core.Peer) *link {
	if p == nil {
		return nil
	}
	l, _ := p.Remote.(*link)
	return l
}

func (f *Feature) PeerDown(p *core.Peer, why wire.Error) {
	if l := linkOf(p); l != nil {
		for a := range l.pending {
			a.revoke(why)
		}
	}
}

func (f *Feature) Handle(from *core.Endpoint, frame wire.Frame) (bool, error) {
	l := linkOf(from.Peer)
	if l == nil {
		return false, nil
	}
	taken, err := l.take(frame)
	if taken {
		f.c.Holders.Changed(l.peer)
		f.advanceQueues() // so that a frame whose bytes came with it is not overtaken
	}
	return taken, err
}

func (f *Feature) Step() bool {
	if len(f.waitingMail) > 0 {
		for q := range f.waitingMail {
			f.due.Add(q)
		}
	}
	return f.advanceQueues()
}

func (f *Feature) advanceQueues() (moved bool) {
	for f.due.Any() {
		moved = f.due.Pop().advance() || moved
	}
	return moved
}

func (f *Feature) Unfinished() (count int) {
	for p := range f.c.Peers.Linked() {
		if p.Remote != nil {
			count += p.Remote.Pending()
		}
	}
	return count
}

// Describe counts as waiting sends what other hosts have sent, and has no space yet.
func (f *Feature) Describe(status *wire.Status) {
	status.BytesPulled += f.pulledBytes
	step := f.c.InTurns()
	for p := range f.c.Peers.Linked() {
		if l := linkOf(p); l != nil {
			for a := range l.pending {
				if slices.ContainsFunc(a.pulls, func(p *pull) bool { return !p.placed }) {
					status.WaitingSends++
				}
				step()
			}
		}
	}
}

func (l *link) Queue(f wire.Frame, file *os.File) {
	l.inlined = 0
	l.Outbox.Queue(f, file)
}

func (l *link) Adapt(d wire.Delivery, ids []bookkeeping.ID, tensors []bookkeeping.Descriptor) wire.Delivery {
	var size int64
	for i := range tensors {
		size += tensors[i].Size
	}
	d.Places = nil
	if size <= maxInline && l.inlined < maxInlineFrame {
		d.Inline = slices.Concat(l.f.c.Memory.RunsOf(tensors)...)
		l.inlined += len(d.Inline)
	}
	if len(ids) > 0 {
		d.Key = uint64(ids[0])
	}
	return d
}

func (l *link) Pending() int { return len(l.pending) }

func (l *link) Purge(channel string, why wire.Error) (count int) {
	if q := l.queues[queueKey{channel: channel}]; q != nil {
		for _, a := range q.arrivals {
			if !a.revoked {
				a.revoke(why)
				count++
			}
		}
	}
	return count
}

// OpenShipment returns the bytes that were sent to a peer as the given shipment,
// under a hold of their own that lasts until done is called. It takes the lock.
func (f *Feature) OpenShipment(p *core.Peer, shipment uint64) (runs [][]byte, done func(), ok bool) {
	holds := &f.c.Holds
	var held core.Hold
	f.c.Do(func() {
		if shipped := p.Delivered(shipment); shipped.ID != 0 && p.Up() {
			held = holds.Take(holds.Transit, nil, holds.IDs(shipped)) // it fails if the peer has released a part
			runs = f.c.Memory.RunsOf(holds.Describe(holds.IDs(held)))
		}
	})
	return runs, func() { f.c.Do(func() { holds.Release(held) }) }, held.ID != 0
}

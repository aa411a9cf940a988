package core

import (
	"os"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Peer is one link to one life of another worker. It is first dialled, then up,
// then down; what it holds here stays, as orphans, until it is released.
type Peer struct {
	party
	worker     string
	generation uint64
	link       uint64
	up         bool
	departing  bool // it is draining

	legs  fifo.List[*leg]     // not yet shipped to it
	asked map[uint64]*request // forwarded to it, by the id that it sees

	pipe     *os.File // while any copy of it is open, the peer keeps what it lent
	borrowed map[uint32]borrowedSegment
	entries  map[uint64]*entry // its shipments in this worker's channels
	weight   int64             // of those
	census   peerCensus
	farPeer
}

type borrowedSegment struct {
	file *os.File
	size int64
}

// linkID returns the id by which clients know a source; nil is this worker.
func (p *Peer) linkID() uint64 {
	if p == nil {
		return 0
	}
	return p.link
}

// peer returns the named peer, and dials it if it is not linked.
func (c *Core) peer(worker string) *Peer {
	if c.peers[worker] == nil {
		c.peers[worker] = newPeer(worker)
		c.config.Connect(worker)
	}
	return c.peers[worker]
}

func newPeer(worker string) *Peer {
	return &Peer{
		worker:   worker,
		asked:    make(map[uint64]*request),
		borrowed: make(map[uint32]borrowedSegment),
		entries:  make(map[uint64]*entry),
	}
}

// PeerUp adds a link, to a worker that has no other, and takes ownership of the
// pipe that came with its greeting. One to another host has pull in place of that.
// PeerDown and then PeerReleased must follow.
func (c *Core) PeerUp(hello *wire.PeerHello, out Outbox, pipe *os.File, pull Puller) *Peer {
	c.lock()
	defer c.unlock()
	p := c.peers[hello.Name]
	if p == nil {
		p = newPeer(hello.Name)
		c.peers[p.worker] = p
	}
	c.join(&p.party, "worker "+p.worker, out)
	p.generation, p.link, p.pipe = hello.Generation, hello.Link, pipe
	if p.isPeer, p.up, p.far = true, true, pull != nil; p.far {
		p.farPeer = newFarPeer(pull)
	}
	c.links[p.link] = p
	if c.refusal.Code != "" {
		c.tell(&p.party, &wire.Leaving{})
	}
	for l := range p.legs.All() {
		c.agenda.legs.add(l)
	}
	for _, r := range p.asked {
		c.ask(r)
	}
	for _, d := range c.graphs {
		d.link(p)
	}
	c.linkJobs(p)
	return p
}

// Awaits reports whether a link to the worker was asked for and is not yet up.
func (c *Core) Awaits(worker string) bool {
	c.lock()
	defer c.unlock()
	return c.peers[worker] != nil && !c.peers[worker].up
}

// Unreachable fails what waits for a link to a worker, unless one came up.
func (c *Core) Unreachable(worker string, why error) {
	c.lock()
	defer c.unlock()
	if p := c.peers[worker]; p != nil && !p.up {
		c.forsake(p, wire.AsError(why))
	}
}

// forsake fails what has yet to be shipped to a peer or answered by it.
func (c *Core) forsake(p *Peer, why wire.Error) {
	delete(c.peers, p.worker)
	c.forgetCrowding(p)
	c.cachePeerDown(p, why)
	c.unlinkJobs(p, why)
	for l := range p.legs.All() {
		c.failLeg(l, why)
	}
	for _, r := range p.asked {
		c.endRequest(r)
		c.refuse(r.party, r.id, c.suggestKey(why, r.address))
	}
}

// PeerDown ends a link. Passes that were shipped to the peer end as unknown, those
// that had yet to be fail, and its passes that wait here are dropped. Its
// consumers may still be reading this worker's arena, so its holds stay.
func (c *Core) PeerDown(p *Peer, cause error) {
	c.lock()
	defer c.unlock()
	why := wire.Errorf(wire.Lost, "worker %q was lost: %v", p.worker, cause)
	if p.up, p.silent = false, true; !p.departing {
		c.remote.linksLost++
		c.config.Events.Note(wire.KindDiagnosticWarningRaised, events.Because(why, "peer", p.worker))
	}
	c.store.Rename(p.holder, "orphans of "+p.worker)
	c.forsake(p, why)
	c.unlinkGraphs(p, why)
	for _, r := range p.requests {
		c.endRequest(r)
	}
	for _, d := range p.deliveries {
		if d.route != nil {
			d.route.unknown = true
		}
		c.settleShipment(d, why)
	}
	for a := range p.pending {
		c.revoke(a, why)
	}
	if p.far {
		return // what has landed is in this worker's own arena, and can still be delivered
	} else if len(p.entries) > 0 {
		c.config.Log.Warn("dropping the unfinished passes of a lost worker", "peer", p.worker, "passes", len(p.entries))
	}
	for _, e := range p.entries {
		c.withdraw(e, why)
	}
	for s := range c.sessions {
		if _, known := s.sources[p]; known {
			delete(s.sources, p)
			for id := range p.borrowed {
				delete(s.segments, segmentKey{p, id})
			}
			c.tell(&s.party, &wire.SourceGone{ID: p.link})
		}
	}
	for _, segment := range p.borrowed {
		_ = segment.file.Close()
	}
	_ = p.pipe.Close()
	p.borrowed, p.pipe = nil, nil
}

// PeerReleased frees a lost peer's orphans: the pipe that it shared with its
// consumers has reached EOF, so none of them reads on its holds.
func (c *Core) PeerReleased(p *Peer) {
	c.lock()
	defer c.unlock()
	c.releaseAll(&p.party)
	delete(c.links, p.link)
}

// adopt gives a client of a dead peer its own hold on what it is reading.
func (c *Core) adopt(s *Session, f *wire.Adopt) error {
	if f.Generation != c.config.Generation {
		return wire.Errorf(wire.Stale, "the descriptor is from an earlier life of worker %q", c.config.Name)
	}
	if !s.leaving {
		c.quiesce(s, wire.Requeue) // no id that this worker picks can now meet the client's
	}
	if s.deliveries[f.Delivery] != nil {
		return wire.Errorf(wire.Invalid, "delivery id %d is in use", f.Delivery)
	}
	stale := wire.Errorf(wire.Stale, "worker %q no longer holds delivery %d", c.config.Name, f.Shipment)
	p := c.links[f.Source]
	if p == nil || p.deliveries[f.Shipment] == nil {
		return stale
	}
	orphan := p.deliveries[f.Shipment]
	hold, kept := c.holdExcept(s.holder, orphan.hold, f.Released)
	if hold == 0 {
		return stale
	}
	d := &delivery{grip: grip{orphan.pass, hold}, id: f.Delivery, party: &s.party, kept: kept}
	c.setClaim(d.party, &d.claim, claimOf(d.pass))
	s.deliveries[d.id] = d
	return nil
}

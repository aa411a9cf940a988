package core

import (
	"iter"
	"os"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Peers are the other workers that this one has links to.
type Peers struct {
	c      *Core
	byName map[string]*Peer // linked, or being dialled
	byLink map[uint64]*Peer // those for which this worker may hold something
}

// Peer is one link to one life of another worker. It is first dialled, then up,
// then down; what it holds here stays, as orphans, until it is released.
type Peer struct {
	Endpoint
	Worker     string
	Generation uint64
	Remote     Remote // nil on this host

	build     wire.Build
	link      uint64
	up        bool
	departing bool // it is draining

	legs     fifo.List[*leg]     // not yet shipped to it
	forwards map[uint64]*forward // by the id that it sees

	pipe     *os.File // while any copy of it is open, the peer keeps what it lent
	borrowed map[uint32]borrowedSegment
	entries  map[uint64]*Entry // its shipments in this worker's channels
	overhead int64             // of those
	holders  peerHolders
}

type borrowedSegment struct {
	file *os.File
	size int64
}

// Remote is a feature's part of a peer on another host, which can map no memory of this one.
type Remote interface {
	// Adapt replaces the places of a delivery to the peer, which mean nothing there.
	Adapt(d wire.Delivery, ids []bookkeeping.ID, tensors []bookkeeping.Descriptor) wire.Delivery
	// Pending counts the peer's frames whose tensors have yet to come.
	Pending() int
	// Purge fails those of them that are for a channel, and counts them.
	Purge(channel string, why wire.Error) int
}

// Up reports whether frames can be sent to the peer, which may be nil.
func (p *Peer) Up() bool { return p != nil && p.up }

// WasUp reports whether the link was ever made.
func (p *Peer) WasUp() bool { return p.c != nil }

// linkID returns the id by which clients know a source; nil is this worker.
func (p *Peer) linkID() uint64 {
	if p == nil {
		return 0
	}
	return p.link
}

// Find returns the named peer, or nil if it is neither linked nor being dialled.
func (ps *Peers) Find(worker string) *Peer { return ps.byName[worker] }

// Dial returns the named peer, and asks for a link to it if there is none.
func (ps *Peers) Dial(worker string) *Peer {
	if ps.byName[worker] == nil {
		ps.add(worker)
		ps.c.Connect(worker)
	}
	return ps.byName[worker]
}

// Linked yields the peers that are up.
func (ps *Peers) Linked() iter.Seq[*Peer] {
	return func(yield func(*Peer) bool) {
		for _, p := range ps.byName {
			if p.up && !yield(p) {
				return
			}
		}
	}
}

func (ps *Peers) add(worker string) {
	ps.byName[worker] = &Peer{
		Worker:   worker,
		forwards: make(map[uint64]*forward),
		borrowed: make(map[uint32]borrowedSegment),
		entries:  make(map[uint64]*Entry),
	}
}

// PeerUp adds a link, to a worker that has no other, and takes ownership of the pipe that came with
// its greeting. A link to another host has remote in place of that. PeerDown and then PeerReleased must follow.
func (c *Core) PeerUp(hello *wire.PeerHello, out wire.Outbox, pipe *os.File, remote Remote) (p *Peer) {
	c.Do(func() {
		if c.Peers.byName[hello.Name] == nil {
			c.Peers.add(hello.Name)
		}
		p = c.Peers.byName[hello.Name]
		p.Endpoint = newEndpoint(c, "worker "+p.Worker, out)
		p.Peer = p
		p.Brief = hello.Brief && remote == nil
		p.Generation, p.link = hello.Generation, hello.Link
		p.build = hello.Build()
		p.pipe, p.Remote = pipe, remote
		p.up = true
		c.Peers.byLink[p.link] = p
		if c.Refusal.Code != "" {
			p.Tell(&wire.Leaving{})
		}
		for l := range p.legs.All() {
			c.ready.legs.Add(l)
		}
		for _, fw := range p.forwards {
			fw.ask(p)
		}
		for _, f := range c.features {
			f.PeerUp(p)
		}
	})
	return p
}

// Awaits reports whether a link to the worker was asked for and is not yet up.
func (c *Core) Awaits(worker string) (awaits bool) {
	c.Do(func() { awaits = c.Peers.byName[worker] != nil && !c.Peers.byName[worker].up })
	return awaits
}

// Unreachable fails what waits for a link to a worker, unless one came up.
func (c *Core) Unreachable(worker string, why error) {
	c.Do(func() {
		if p := c.Peers.byName[worker]; p != nil && !p.up {
			c.Peers.remove(p, wire.AsError(why))
		}
	})
}

// remove fails what has yet to be shipped to a peer or answered by it.
func (ps *Peers) remove(p *Peer, why wire.Error) {
	delete(ps.byName, p.Worker)
	ps.c.Gates.forgetPeer(p)
	for l := range p.legs.All() {
		l.fail(why)
	}
	for _, fw := range p.forwards {
		fw.Fail(ps.c.Keys.suggest(why, fw.key))
	}
	for _, f := range ps.c.features {
		f.PeerDown(p, why)
	}
}

// PeerDown ends a link. Passes that were shipped to the peer end as unknown, those
// that had yet to be fail, and its passes that wait here are dropped. Its
// consumers may still be reading this worker's arena, so its holds stay.
func (c *Core) PeerDown(p *Peer, cause error) {
	c.Do(func() { p.end(wire.Errorf(wire.Lost, "worker %q was lost: %v", p.Worker, cause)) })
}

func (p *Peer) end(why wire.Error) {
	c := p.c
	p.up, p.silent = false, true
	if !p.departing {
		c.totals.LinksLost++
		c.Events.Note(wire.KindDiagnosticWarningRaised, events.Because(why, "peer", p.Worker))
	}
	c.Holds.Store.Rename(p.holder, "orphans of "+p.Worker)
	c.Peers.remove(p, why)
	for _, w := range p.waits {
		w.End()
	}
	for _, d := range p.deliveries {
		if d.route != nil {
			d.route.unknown = true
			d.settle(why)
		}
	}
	if p.Remote == nil { // what has come from another host is in this worker's own arena, and can still be delivered
		p.dropBorrowed(why)
	}
}

func (p *Peer) dropBorrowed(why wire.Error) {
	if len(p.entries) > 0 {
		p.c.Log.Warn("dropping the unfinished passes of a lost worker", "peer", p.Worker, "passes", len(p.entries))
	}
	for _, e := range p.entries {
		e.Withdraw(why)
	}
	for s := range p.c.sessions {
		if s.sources[p] {
			delete(s.sources, p)
			for id := range p.borrowed {
				delete(s.segments, segmentKey{p, id})
			}
			s.Tell(&wire.SourceGone{ID: p.link})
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
	c.Do(func() {
		p.releaseAll()
		delete(c.Peers.byLink, p.link)
	})
}

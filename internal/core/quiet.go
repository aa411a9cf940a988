package core

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// quietFor is how long the worker may keep back the word that a quiet pass was accepted.
	quietFor = 10 * time.Millisecond
	// hurryFor is how long a cancelled send waits for the words that peers may have kept back.
	hurryFor = 100 * time.Millisecond
)

// keptAnswers lists the sends and shipments that have been accepted, but whose senders do not wait for that.
// Most are done before the timer fires, and then need only that one answer.
type keptAnswers struct {
	c     *Core
	list  fifo.List[quiet]
	timer *time.Timer // nil while it is not running
}

// quiet is a send or a shipment.
type quiet interface {
	// hurry gives the answer that was kept back, and keeps none back from now on.
	hurry()
}

func (ks *keptAnswers) keep(node *fifo.Node[quiet], q quiet) {
	if !node.Listed() {
		ks.list.Push(node, q)
	}
	if ks.timer == nil {
		ks.timer = ks.c.After(quietFor, ks.giveAll)
	}
}

func (ks *keptAnswers) giveAll() {
	ks.timer = nil
	for q := range ks.list.All() {
		q.hurry()
	}
}

func (s *send) hurry() {
	if s == nil || !s.quiet {
		return
	}
	s.quiet = false
	for i := range s.routes {
		if r := &s.routes[i]; r.mayBeKeptByPeer() {
			r.leg.peer.Tell(&wire.Hurry{ID: r.quietAs})
		}
	}
	s.report()
}

// mayBeKeptByPeer reports whether a route's peer may have accepted it without saying so.
func (r *Route) mayBeKeptByPeer() bool { return !r.accepted && r.quietAs != 0 }

// hurryForCancel brings a send's answers up to date, because a pass that has been accepted must not
// be treated as one that has not. It reports whether it had to ask peers. If so, it gives the send up
// later, unless they have accepted it by then.
func (s *send) hurryForCancel() (askedPeers bool) {
	for i := range s.routes {
		askedPeers = askedPeers || s.quiet && s.routes[i].mayBeKeptByPeer()
	}
	if askedPeers {
		s.c.After(hurryFor, func() { s.cancel(true) })
	}
	if askedPeers || s.keptAnswer.Listed() {
		s.hurry()
	}
	return askedPeers
}

func (s *shipment) hurry() {
	s.keptAnswer.Remove()
	s.from.Tell(&wire.Shipped{Shipment: s.id, Step: wire.Accepted})
}

// handleHurry takes a peer's word that someone now waits for a shipment to be accepted.
func (p *Peer) handleHurry(f *wire.Hurry) {
	if e := p.entries[f.ID]; e != nil {
		if s := e.owner.(*shipment); s.keptAnswer.Listed() {
			s.hurry()
		}
	}
}

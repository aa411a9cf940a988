package core

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// quietFor is how long the worker may keep back the word that a quiet pass was accepted.
const quietFor = 10 * time.Millisecond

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
		if r := &s.routes[i]; !r.accepted && r.quietAs != 0 {
			r.leg.peer.Tell(&wire.Hurry{ID: r.quietAs})
		}
	}
	s.report()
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

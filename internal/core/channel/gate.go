package channel

import "github.com/tensorferry/tensorferry/internal/fifo"

// MaxUnfinished is how many passes a gate lets through at a time, however
// small they are.
const MaxUnfinished = 1 << 18

// Stage is how far the send behind a ticket has come.
type Stage uint8

// The stages of a ticket, in order.
const (
	waiting   Stage = iota // in line at this gate
	Pledged                // through this gate, but not yet through the send's others
	Reserving              // through all its gates, and waiting for arena space
	Flowing                // it has its space, so only consumers stand between it and its end
	stages
)

// Ticket is the part of a send that goes to one address.
type Ticket[T any] struct {
	Value  T
	Bytes  int64
	Passes int
	// Overhead is the memory that its passes take outside the arena, until the last is finished.
	Overhead int64
	// Placed says that its bytes were in the arena before it came to the gate.
	Placed bool

	node  fifo.Node[*Ticket[T]]
	stage Stage
}

// Gate limits the unfinished bytes sent to one address. Senders pass in the
// order they came, and one above the limit passes alone.
//
// The limit is for what is on its way to consumers. So when nothing is, the
// gate lets one more through, rather than keep a channel idle for a send that
// is stuck at another gate, or deadlock a send that waits for space with one
// that has it.
type Gate[T any] struct {
	Limit, OverheadLimit int64

	// What is through the gate and unfinished. Only the gate changes these.
	Bytes, Overhead int64
	Passes          int

	line    fifo.List[*Ticket[T]]
	tickets [stages]int
}

// Crowded reports whether a ticket is in line.
func (g *Gate[T]) Crowded() bool { return g.line.Len() > 0 }

// Idle reports whether the gate has no ticket at all.
func (g *Gate[T]) Idle() bool { return g.tickets == [stages]int{} }

// Join puts a ticket in line.
func (g *Gate[T]) Join(t *Ticket[T]) {
	g.line.Push(&t.node, t)
	g.tickets[waiting]++
}

// Waiting reports whether the ticket is in line.
func (t *Ticket[T]) Waiting() bool { return t.node.Listed() }

// Next lets a ticket through, as Pledged, or returns nil if none may pass.
// Advance it, if it can be, before asking again.
func (g *Gate[T]) Next() *Ticket[T] {
	for t := range g.line.All() {
		fits := g.Bytes+t.Bytes <= g.Limit && g.Passes+t.Passes <= MaxUnfinished &&
			g.Overhead+t.Overhead <= g.OverheadLimit
		idle := g.tickets[Flowing] == 0
		if fits && t.node.Prev() == nil || idle && (t.Placed || g.tickets[Reserving] == 0) {
			t.node.Remove()
			g.Bytes += t.Bytes
			g.Passes += t.Passes
			g.Overhead += t.Overhead
			g.Advance(t, Pledged)
			return t
		}
		if !idle {
			break
		}
	}
	return nil
}

// Advance moves a ticket that is through the gate to a later stage.
func (g *Gate[T]) Advance(t *Ticket[T], to Stage) {
	g.tickets[t.stage]--
	g.tickets[to]++
	t.stage = to
}

// Lighten stops counting the bytes of a ticket that is through the gate.
func (g *Gate[T]) Lighten(t *Ticket[T]) {
	g.Bytes -= t.Bytes
	t.Bytes = 0
}

// Finish takes one pass of the given size off a ticket. The ticket leaves the
// gate with its last.
func (g *Gate[T]) Finish(t *Ticket[T], bytes int64) {
	bytes = min(bytes, t.Bytes)
	t.Bytes -= bytes
	t.Passes--
	if t.stage != waiting {
		g.Bytes -= bytes
		g.Passes--
		if t.Passes == 0 {
			g.Overhead -= t.Overhead
		}
	}
	if t.Passes == 0 {
		t.node.Remove()
		g.tickets[t.stage]--
	}
}

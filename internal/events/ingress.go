package events

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxStates      = 4096 // pending
	maxDiagnostics = 2048
)

// Operation is a piece of work that ends in one terminal event. It contains the
// slot for that event, so whoever has an Operation can always end it. The zero
// value has not begun. Once it has, it must not be copied.
type Operation struct {
	id, parent uint64
	pass       Pass
	orphaned   wire.EventKind // ends it if nobody else does
	pool       *slots         // what its slot counts against, if anything
	unreserved bool           // that pool was empty
	ended      bool

	slot     item
	states   *item // pending, a chain of siblings
	progress *item // pending

	// These are the reducer's.
	open    fifo.Node[*Operation]
	latest  occurrence
	seq     uint64         // of latest; zero if there is none
	measure wire.EventKind // of its latest progress,
	done    uint64         // and how far that had come
	over    bool
}

// slots is a limit on applications' operations.
type slots struct{ used, limit int }

// item is an event that waits for the reducer.
type item struct {
	occurrence
	node    fifo.Node[*item]
	op      *Operation
	sibling *item
}

// class indexes counters.
type class uint8

const (
	terminal class = iota
	state
	progress
	diagnostic
	classes
)

var classNames = [classes]wire.Class{wire.ClassTerminal, wire.ClassState, wire.ClassProgress, wire.ClassDiagnostic}

var classOf = func() (table [wire.MaxEventKinds]class) {
	for kind := range wire.NumEventKinds {
		table[kind] = class(max(slices.Index(classNames[:], kind.Info().Class), 0))
	}
	return table
}()

// ingress holds submitted events, each by the rule of its class, in the order
// in which the reducer will take them.
type ingress struct {
	pending  fifo.List[*item]
	sampling fifo.List[*item] // progress that is not yet due
	waiting  [classes]int
	spare    []*item

	submitted, coalesced, lost [classes]uint64
}

func (in *ingress) submit(op *Operation, o occurrence) wire.SubmitResult {
	c := classOf[o.kind]
	in.submitted[c]++
	result := in.place(op, o, c)
	switch result {
	case wire.SubmitAccepted:
		in.waiting[c]++
	case wire.SubmitCoalesced:
		in.coalesced[c]++
	default:
		in.lost[c]++
	}
	return result
}

func (in *ingress) place(op *Operation, o occurrence, c class) wire.SubmitResult {
	switch {
	case c == terminal && (op.ended || op.unreserved || op.id == 0):
		return wire.SubmitTerminalFailed
	case op.ended:
		return wire.SubmitRejectedCancelled
	case c == terminal:
		op.ended = true
		op.slot.op = op
		in.enqueue(&op.slot, o)
	case c == state:
		return in.placeState(op, o)
	case c == diagnostic && in.waiting[c] < maxDiagnostics:
		in.enqueue(in.newItem(op), o)
	case c == diagnostic || op.unreserved || op.id == 0:
		return wire.SubmitDropped
	case op.progress != nil:
		op.progress.occurrence = o
		return wire.SubmitCoalesced
	default:
		op.progress = in.newItem(op)
		op.progress.occurrence = o
		in.sampling.Push(&op.progress.node, op.progress)
	}
	return wire.SubmitAccepted
}

func (in *ingress) placeState(op *Operation, o occurrence) wire.SubmitResult {
	for it := op.states; it != nil; it = it.sibling {
		if it.kind == o.kind {
			it.node.Remove()
			in.enqueue(it, o)
			return wire.SubmitCoalesced
		}
	}
	// The worker's own conditions are as few as their kinds, so load cannot crowd them out.
	if own := op.id == 0 && !o.kind.Info().Application; !own && in.waiting[state] >= maxStates {
		return wire.SubmitRejectedCapacity
	}
	it := in.newItem(op)
	it.sibling, op.states = op.states, it
	in.enqueue(it, o)
	return wire.SubmitAccepted
}

// enqueue puts an event last, behind any progress that its operation gave before it.
func (in *ingress) enqueue(it *item, o occurrence) {
	if earlier := it.op.progress; earlier != nil {
		in.promote(earlier)
	}
	it.occurrence = o
	in.pending.Push(&it.node, it)
}

func (in *ingress) promote(it *item) {
	it.op.progress = nil
	it.node.Remove()
	in.pending.Push(&it.node, it)
}

// sample makes all progress due.
func (in *ingress) sample() {
	for it := range in.sampling.All() {
		in.promote(it)
	}
}

// take removes the oldest pending event. The operation is nil if there is none.
func (in *ingress) take() (*Operation, occurrence) {
	if in.pending.Len() == 0 {
		return nil, occurrence{}
	}
	it := in.pending.Front().Value
	op, o := it.op, it.occurrence
	it.node.Remove()
	in.waiting[classOf[o.kind]]--
	for link := &op.states; *link != nil; link = &(*link).sibling {
		if *link == it {
			*link = it.sibling
			break
		}
	}
	if it != &op.slot && len(in.spare) < maxStates {
		*it = item{}
		in.spare = append(in.spare, it)
	}
	return op, o
}

func (in *ingress) newItem(op *Operation) *item {
	if len(in.spare) == 0 {
		return &item{op: op}
	}
	it := in.spare[len(in.spare)-1]
	in.spare = in.spare[:len(in.spare)-1]
	it.op = op
	return it
}

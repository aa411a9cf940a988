package events

import (
	"cmp"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	replayEvents = 4096
	replayAge    = 300 * time.Second
	maxSnapshot  = 1024 // operations
)

// reducer numbers events, remembers the latest of them, and keeps the state
// that they add up to.
type reducer struct {
	replay       [replayEvents]record // by seq
	oldest, last uint64               // the first is one past the second if none is remembered

	open       fifo.List[*Operation]
	conditions [wire.MaxEventKinds]record

	published [classes]uint64
	rejected  [classes]uint64
	terminals [wire.MaxEventKinds]uint64
}

// reduce publishes an event, unless it is a duplicate, falling progress, or
// comes after its operation's end. It reports whether the worker has repeated a state of
// its own. That is no mistake: what changed may have changed back, or not be in the event.
func (r *reducer) reduce(op *Operation, o occurrence) (repeated bool) {
	c := classOf[o.kind]
	duplicate := c != diagnostic && op.seq != 0 && op.latest.kind == o.kind && op.latest.detail.equal(o.detail)
	falling := c == progress && o.kind == op.measure && o.detail.Progress.Done < op.done
	if duplicate && !op.over && !o.kind.Info().Application {
		return true
	}
	if op.over || duplicate || falling {
		r.rejected[c]++
		return false
	}
	r.published[c]++
	r.last++
	if r.last-r.oldest >= replayEvents {
		r.oldest++
	}
	op.latest, op.seq = o, r.last
	*r.at(r.last) = op.record()
	switch {
	case c == terminal:
		r.terminals[o.kind]++
		r.forget(op)
	case c == progress:
		op.measure, op.done = o.kind, o.detail.Progress.Done
	case c == state && op.id == 0:
		r.conditions[o.kind] = *r.at(r.last)
	}
	return false
}

func (op *Operation) record() record {
	return record{occurrence: op.latest, seq: op.seq, operation: op.id, parent: op.parent, pass: op.pass}
}

// forget frees the slot of an operation that has ended.
func (r *reducer) forget(op *Operation) {
	op.over = true
	op.open.Remove()
	if op.pool != nil {
		op.pool.used--
	}
}

func (r *reducer) at(seq uint64) *record { return &r.replay[seq%replayEvents] }

// expire forgets the events that are too old.
func (r *reducer) expire(now time.Time) {
	for limit := now.Add(-replayAge).UnixNano(); r.oldest <= r.last && r.at(r.oldest).time < limit; r.oldest++ {
		*r.at(r.oldest) = record{}
	}
}

// since appends the events from next on, which must be remembered.
func (r *reducer) since(next uint64, records []record) []record {
	for ; next <= r.last; next++ {
		records = append(records, *r.at(next))
	}
	return records
}

// snapshot takes the state now. The function that it returns puts that into words, and needs no lock.
func (r *reducer) snapshot() func(instance uint64) *wire.Snapshot {
	conditions := slices.DeleteFunc(slices.Clone(r.conditions[:]), func(c record) bool { return c.seq == 0 })
	slices.SortFunc(conditions, func(a, b record) int { return cmp.Compare(a.seq, b.seq) })
	var operations []record
	n := r.open.Front()
	for range min(r.open.Len(), maxSnapshot) {
		if n.Value.seq != 0 {
			operations = append(operations, n.Value.record())
		}
		n = n.Next()
	}
	omitted := r.open.Len() - len(operations)
	return func(instance uint64) *wire.Snapshot {
		return &wire.Snapshot{
			Conditions: render(conditions, instance), Operations: render(operations, instance), Omitted: omitted,
		}
	}
}

func render(records []record, instance uint64) []wire.Event {
	events := make([]wire.Event, len(records))
	for i := range records {
		events[i] = records[i].render(instance)
	}
	return events
}

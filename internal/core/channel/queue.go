// Package channel holds the rules of a channel: the order in which its passes
// reach consumers, and the limit that holds back its senders. It does no IO,
// reads no clock and takes no lock.
package channel

import (
	"iter"

	"github.com/tensorferry/tensorferry/internal/fifo"
)

// MaxDeliveries is how often a pass is delivered before it fails.
const MaxDeliveries = 3

// Entry is a pass's place in a queue. It is waiting, or out with a consumer,
// from Push until Remove.
type Entry[T any] struct {
	Value T
	Bytes int64 // set before Push

	node       fifo.Node[*Entry[T]]
	order      uint64
	deliveries int
}

// Waiting reports whether the entry is in line for a consumer.
func (e *Entry[T]) Waiting() bool { return e.node.Listed() }

// Redelivered reports whether a consumer had the entry before the one that has
// it now, and did not end it.
func (e *Entry[T]) Redelivered() bool { return e.deliveries > 1 }

// Queue is first in, first out; an entry that comes back regains its place.
// The zero value is empty.
type Queue[T any] struct {
	waiting fifo.List[*Entry[T]]
	bytes   int64 // of those
	pushed  uint64
	out     int
	lastPut *Entry[T] // where PutBack starts to look
}

// Waiting returns how many entries are in line.
func (q *Queue[T]) Waiting() int { return q.waiting.Len() }

// WaitingBytes returns the size of the entries that are in line.
func (q *Queue[T]) WaitingBytes() int64 { return q.bytes }

// Out returns how many entries consumers have.
func (q *Queue[T]) Out() int { return q.out }

// All yields the waiting entries in order. The body may remove the current one.
func (q *Queue[T]) All() iter.Seq[*Entry[T]] { return q.waiting.All() }

// Push adds an entry at the back.
func (q *Queue[T]) Push(e *Entry[T], value T) {
	q.pushed++
	e.Value, e.order = value, q.pushed
	q.waiting.Push(&e.node, e)
	q.bytes += e.Bytes
}

// Front returns the first waiting entry, of which there must be one.
func (q *Queue[T]) Front() *Entry[T] { return q.waiting.Front().Value }

// Take hands out the first waiting entry, or nil.
func (q *Queue[T]) Take() *Entry[T] {
	front := q.waiting.Front()
	if front == nil {
		return nil
	}
	q.Remove(front.Value)
	q.out++
	front.Value.deliveries++
	return front.Value
}

// PutBack returns an entry that is out to its place in line. If counted, its
// delivery counts towards MaxDeliveries; at that many, PutBack leaves the entry
// out and reports false.
func (q *Queue[T]) PutBack(e *Entry[T], counted bool) bool {
	if !counted {
		e.deliveries--
	} else if e.deliveries >= MaxDeliveries {
		return false
	}
	// A consumer's entries come back in order, so this search is short.
	next := q.waiting.Front()
	if q.lastPut != nil && q.lastPut.order < e.order {
		next = q.lastPut.node.Next()
	}
	for next != nil && next.Value.order < e.order {
		next = next.Next()
	}
	q.waiting.InsertBefore(&e.node, next)
	q.bytes += e.Bytes
	q.out--
	q.lastPut = e
	return true
}

// Remove ends an entry, waiting or out.
func (q *Queue[T]) Remove(e *Entry[T]) {
	if e.Waiting() {
		q.bytes -= e.Bytes
	} else {
		q.out--
	}
	e.node.Remove()
	if q.lastPut == e {
		q.lastPut = nil
	}
}

// Package fifo is a doubly linked list whose nodes live inside its members, so
// that joining and leaving neither allocate nor search.
package fifo

import "iter"

// Node is a member's place in one list. The zero value is in none.
type Node[T any] struct {
	Value T

	prev, next *Node[T]
	list       *List[T]
}

// Prev returns the node before n, or nil.
func (n *Node[T]) Prev() *Node[T] { return n.prev }

// Next returns the node after n, or nil.
func (n *Node[T]) Next() *Node[T] { return n.next }

// Listed reports whether n is in a list.
func (n *Node[T]) Listed() bool { return n.list != nil }

// Remove takes n out of its list, if it is in one.
func (n *Node[T]) Remove() {
	l := n.list
	if l == nil {
		return
	}
	*l.forward(n.prev), *l.backward(n.next) = n.next, n.prev
	n.prev, n.next, n.list = nil, nil, nil
	l.len--
}

// List is a list of nodes. The zero value is empty; do not copy one in use.
type List[T any] struct {
	front, back *Node[T]
	len         int
}

// Len returns the number of nodes.
func (l *List[T]) Len() int { return l.len }

// Front returns the first node, or nil.
func (l *List[T]) Front() *Node[T] { return l.front }

// Back returns the last node, or nil.
func (l *List[T]) Back() *Node[T] { return l.back }

// Push adds n at the back, holding value.
func (l *List[T]) Push(n *Node[T], value T) {
	n.Value = value
	l.InsertBefore(n, nil)
}

// InsertBefore adds n before next, or at the back if next is nil.
func (l *List[T]) InsertBefore(n, next *Node[T]) {
	if n.list != nil {
		panic("fifo: the node is in a list already")
	}
	n.prev, n.next, n.list = *l.backward(next), next, l
	*l.forward(n.prev), *l.backward(next) = n, n
	l.len++
}

// All yields the values from the front. The body may remove the current node,
// but no other.
func (l *List[T]) All() iter.Seq[T] {
	return func(yield func(T) bool) {
		for n := l.front; n != nil; {
			next := n.next
			if !yield(n.Value) {
				return
			}
			n = next
		}
	}
}

// forward returns the pointer to the node after n, where nil is the list's head.
func (l *List[T]) forward(n *Node[T]) **Node[T] {
	if n == nil {
		return &l.front
	}
	return &n.next
}

func (l *List[T]) backward(n *Node[T]) **Node[T] {
	if n == nil {
		return &l.back
	}
	return &n.prev
}

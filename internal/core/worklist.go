package core

// Listed is embedded by what a Worklist holds.
type Listed bool

func (l *Listed) listed() *Listed { return l }

// Worklist is a queue that has each item at most once. The zero value is empty.
type Worklist[T interface{ listed() *Listed }] struct {
	items []T
	head  int
}

// Add appends an item, unless it is on a list already.
func (w *Worklist[T]) Add(item T) {
	if listed := item.listed(); !*listed {
		*listed = true
		w.items = append(w.items, item)
	}
}

// Any reports whether there is an item.
func (w *Worklist[T]) Any() bool { return len(w.items) > 0 }

// Pop removes the first item, of which there must be one.
func (w *Worklist[T]) Pop() (item T) {
	item, w.items[w.head] = w.items[w.head], item
	w.head++
	if w.head == len(w.items) {
		w.items, w.head = w.items[:0], 0
	}
	*item.listed() = false
	return item
}

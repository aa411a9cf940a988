package core

// agenda lists what a change may have unblocked. Handlers add to it rather than
// call each other, so that a long chain of sends unblocks without recursion.
// Passes reach consumers before senders hear of it.
type agenda struct {
	queues     todo[*queue]
	legs       todo[*leg]
	gates      todo[*gate]
	sends      todo[*send]
	approaches todo[*approach]
}

func (c *Core) catchUp() {
	for a := &c.agenda; ; {
		if l, ok := a.legs.next(); ok {
			c.ship(l)
		} else if q, ok := a.queues.next(); ok {
			c.serve(q)
		} else if g, ok := a.gates.next(); ok {
			c.openGate(g)
		} else if s, ok := a.sends.next(); ok {
			c.advance(s)
		} else if ap, ok := a.approaches.next(); ok {
			c.clear(ap)
		} else {
			return
		}
	}
}

// noted marks something that is on the agenda, so that it is there only once.
type noted bool

func (n *noted) mark() *noted { return n }

type todo[T interface{ mark() *noted }] struct {
	items []T
	head  int
}

func (t *todo[T]) add(item T) {
	if mark := item.mark(); !*mark {
		*mark = true
		t.items = append(t.items, item)
	}
}

func (t *todo[T]) next() (item T, ok bool) {
	if t.head == len(t.items) {
		t.items, t.head = t.items[:0], 0
		return item, false
	}
	item, t.items[t.head] = t.items[t.head], item
	t.head++
	*item.mark() = false
	return item, true
}

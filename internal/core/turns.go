package core

import "runtime"

// Work that grows with the state takes the lock in turns, so that passes move
// between them. Anything may change between two turns.

// turnLength is how many items one turn visits.
const turnLength = 1024

// aside runs f without the lock, which the caller holds.
func (c *Core) aside(f func()) {
	c.unlock()
	defer c.lock()
	f()
}

// giveWay lets those who wait for the lock have it.
func (c *Core) giveWay() { c.aside(runtime.Gosched) }

// inTurns returns a function to call after each item of a walk.
func (c *Core) inTurns() (step func()) {
	items := 0
	return func() {
		items++
		if items%turnLength == 0 {
			c.giveWay()
		}
	}
}

// makeList returns an empty list with room for n items. A long one is made between two turns.
func makeList[T any](c *Core, n int) (list []T) {
	if n <= turnLength {
		return make([]T, 0, n)
	}
	c.aside(func() { list = make([]T, 0, n+turnLength) })
	return list
}

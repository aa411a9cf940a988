package core

import (
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Fork begins the session of a client's forked child, which holds what is left
// of that client's deliveries, under the same ids. It may only release
// them, and is sent nothing. If Fork fails, the caller must Dismiss the parent.
func (c *Core) Fork(parent *Session, f *wire.Fork) (*Session, error) {
	const prefix = "a forked child of "
	child := c.Open(prefix+strings.TrimPrefix(parent.name, prefix), nil, false)
	if err := c.inheritDeliveries(child, parent, f.Last); err != nil {
		c.EOF(child)
		return nil, err
	}
	return child, nil
}

func (c *Core) inheritDeliveries(child, parent *Session, last uint64) error {
	c.lock()
	defer c.unlock()
	child.silent, child.leaving = true, true
	for id, from := range parent.deliveries {
		if id > last || !c.store.Live(from.hold) {
			continue
		}
		if err := c.admitClaim(&child.party, from.claim); err != nil {
			return err
		}
		from.pass.grips++
		held := grip{from.pass, c.store.Clone(child.holder, c.now, from.hold)}
		d := &delivery{grip: held, id: id, party: &child.party, kept: from.kept}
		child.deliveries[id] = d
		c.setClaim(&child.party, &d.claim, from.claim)
	}
	return nil
}

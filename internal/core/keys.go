package core

import (
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// key is a name on this worker. It exists while it is published or waited for.
type key struct {
	name    string
	holder  bookkeeping.Holder
	waiters fifo.List[*request]

	route *route // nil unless it is published
	grip  grip
	since time.Time
	timer *time.Timer
}

func (c *Core) key(name string) *key {
	k := c.keys[name]
	if k == nil {
		k = &key{name: name, holder: c.store.NewHolder("key " + name)}
		c.keys[name] = k
	}
	return k
}

func (c *Core) forgetUnusedKey(k *key) {
	if k.route == nil && k.waiters.Len() == 0 {
		c.store.CloseHolder(k.holder, nil)
		delete(c.keys, k.name)
	}
}

func (c *Core) publish(r *route) {
	if err := c.admitKey(r.to.Name); err != nil {
		c.settle(r, wire.AsError(err))
		return
	}
	k := c.key(r.to.Name)
	if k.route != nil {
		c.vacate(k, wire.Error{})
	}
	k.route, k.grip, k.since, r.key = r, c.holdFor(r, k.holder), c.now, k
	if ttl := wire.Duration(r.pass.ttl); ttl > 0 {
		k.timer = c.after(ttl, func() {
			if k.route == r {
				c.unpublish(k, wire.Errorf(wire.Expired, "the key reached its ttl of %v", ttl))
			}
		})
	}
	for waiter := range k.waiters.All() {
		c.endRequest(waiter)
		c.answerFetch(waiter.party, waiter.id, k, waiter.names)
	}
	if hash, ok := wire.HashOfKey(k.name); ok {
		c.keepWeights(&weights{hash: hash, header: r.leg.send.pulls.header, grip: k.grip, key: k})
	}
	c.accept(r)
}

func (c *Core) unpublish(k *key, failure wire.Error) {
	c.vacate(k, failure)
	c.forgetUnusedKey(k)
}

// vacate ends the key's own hold. Its readers have theirs.
func (c *Core) vacate(k *key, failure wire.Error) {
	if hash, ok := wire.HashOfKey(k.name); ok {
		delete(c.cache.copies, hash)
	}
	stop(k.timer)
	c.release(k.grip, nil)
	c.settle(k.route, failure)
	k.route, k.grip, k.timer = nil, grip{}, nil
}

func (c *Core) noSuchKey(name string) error {
	why := wire.Errorf(wire.NotFound, "worker %q has no key %q", c.config.Name, name)
	return c.suggestKey(why, c.config.Name+"/"+name)
}

func (c *Core) drop(p *party, id uint64, name string) {
	if k := c.keys[name]; k != nil && k.route != nil {
		c.unpublish(k, wire.Error{})
		c.tell(p, &wire.Reply{ID: id})
	} else if hash, ok := wire.HashOfKey(name); ok && c.cache.copies[hash] != nil {
		c.removeWeights(c.cache.copies[hash], wire.Error{})
		c.tell(p, &wire.Reply{ID: id})
	} else {
		c.refuse(p, id, c.noSuchKey(name))
	}
}

func (c *Core) fetch(p *party, f *wire.Fetch, name string) {
	if k := c.keys[name]; k != nil && k.route != nil {
		c.answerFetch(p, f.ID, k, f.Names)
	} else if !f.Wait {
		c.refuse(p, f.ID, c.noSuchKey(name))
	} else if err := c.admitKey(name); err != nil {
		c.refuse(p, f.ID, err)
	} else if r := c.newRequest(p, f.ID, f.Names...); r != nil {
		r.key, r.names, r.address = c.key(name), f.Names, f.Address
		r.key.waiters.Push(&r.node, r)
	}
}

func (c *Core) answerFetch(p *party, id uint64, k *key, names []string) {
	if len(names) == 0 {
		c.answerWithWhole(p, id, k.grip)
		return
	}
	whole, all := k.grip.pass, c.store.IDs(k.grip.hold)
	ids := make([]bookkeeping.ID, len(names))
	var table wire.Table
	for i, name := range names {
		at, ok := whole.layout.Find(name)
		if !ok {
			c.refuse(p, id, wire.Errorf(wire.NotFound, "key %s/%s has no tensor %.200q", c.config.Name, k.name, name))
			return
		}
		ids[i] = all[at]
		table.AddName(name)
		table.AddSpec(whole.layout.Tensors[at].DType, whole.layout.Tensors[at].Shape, 0)
	}
	layout, err := p.layouts.Parse(table)
	part := &pass{layout: layout, metadata: whole.metadata}
	if err == nil {
		err = c.admitClaim(p, claimOf(part))
	}
	if err != nil {
		c.refuse(p, id, err)
		return
	}
	c.answerWith(p, id, grip{part, c.store.Hold(p.holder, c.now, ids)})
}

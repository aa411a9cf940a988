package core

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxListing is about how many bytes of names one answer has. All keys together may not fit a frame.
const maxListing = 16 << 20

// Keys are the names of this worker's published passes.
type Keys struct {
	c      *Core
	byName map[string]*key
}

// key exists while it is published or waited for.
type key struct {
	name    string
	holder  bookkeeping.Holder
	waiters fifo.List[*fetch]

	route    *Route // nil unless it is published
	held     Hold
	since    time.Time
	timer    *time.Timer
	onRemove func()
}

// fetch is a wait for a key to be published.
type fetch struct {
	Wait
	node  fifo.Node[*fetch]
	names []string
}

// Target returns the target of a pass that is published under a name.
func (ks *Keys) Target(name string) Target {
	return Target{
		Lane:        Lane{wire.Address{Worker: ks.c.Name, Name: name}, KeyLane},
		Destination: func(r *Route) { ks.Publish(r, r.TakeTensors(), nil) },
	}
}

func (ks *Keys) open(name string) *key {
	k := ks.byName[name]
	if k == nil {
		k = &key{name: name, holder: ks.c.Holds.Store.NewHolder("key " + name)}
		ks.byName[name] = k
	}
	return k
}

func (ks *Keys) published(name string) *key {
	if k := ks.byName[name]; k != nil && k.route != nil {
		return k
	}
	return nil
}

func (ks *Keys) forgetIfUnused(k *key) {
	if k.route == nil && k.waiters.Len() == 0 {
		ks.c.Holds.Store.CloseHolder(k.holder, nil)
		delete(ks.byName, k.name)
	}
}

// Publish makes a route's pass the value of its key, in place of any other, and reports whether
// it could. It takes over the hold. onRemove, which may be nil, is called when the value goes.
func (ks *Keys) Publish(r *Route, held Hold, onRemove func()) bool {
	c, name := ks.c, r.to.Lane.Name
	if err := ks.admit(name); err != nil {
		c.Holds.Release(held)
		r.Settle(wire.AsError(err))
		return false
	}
	k := ks.open(name)
	if k.route != nil {
		ks.vacate(k, wire.Error{})
	}
	c.Holds.Store.Transfer(held.ID, k.holder)
	k.route, k.held, k.since, k.onRemove = r, held, c.Now, onRemove
	r.OnCancel = func(why wire.Error) { ks.Remove(name, why) }
	if ttl := r.TTL(); ttl > 0 {
		k.timer = c.After(ttl, func() {
			if k.route == r {
				ks.Remove(name, wire.Errorf(wire.Expired, "the key reached its ttl of %v", ttl))
			}
		})
	}
	for w := range k.waiters.All() {
		w.End()
		ks.answer(w.From, w.ID, k, w.names)
	}
	r.Accept()
	return true
}

// Remove ends a key's value, and reports whether it had one. Its publisher is told the failure, if any.
func (ks *Keys) Remove(name string, failure wire.Error) bool {
	k := ks.published(name)
	if k != nil {
		ks.vacate(k, failure)
		ks.forgetIfUnused(k)
	}
	return k != nil
}

// vacate ends the key's own hold. Its readers have theirs.
func (ks *Keys) vacate(k *key, failure wire.Error) {
	if k.onRemove != nil {
		k.onRemove()
	}
	Stop(k.timer)
	ks.c.Holds.Release(k.held)
	k.route.Settle(failure)
	k.route, k.held, k.timer, k.onRemove = nil, Hold{}, nil, nil
}

func (ks *Keys) drop(from *Endpoint, f *wire.Drop, name string) error {
	if ks.Remove(name, wire.Error{}) {
		from.Reply(f.ID, nil)
		return nil
	}
	handled, err := from.offer(f)
	if !handled {
		from.Reply(f.ID, ks.notFound(name))
	}
	return err
}

func (ks *Keys) exists(from *Endpoint, f *wire.Exists, name string) {
	reply := &wire.Reply{ID: f.ID}
	if ks.published(name) != nil {
		reply.Count = 1
	}
	from.Tell(reply)
}

// ListKeys answers a client's request. It takes the lock in turns, and sorts without it.
// A key that is published or removed meanwhile may or may not be listed.
func (c *Core) ListKeys(f *wire.ListKeys) *wire.Reply {
	var names []string
	c.Do(func() {
		names = makeList[string](c, len(c.Keys.byName))
		step := c.InTurns()
		for name, k := range c.Keys.byName {
			if k.route != nil && strings.HasPrefix(name, f.Prefix) && name > f.After {
				names = append(names, name)
			}
			step()
		}
	})
	slices.Sort(names)
	names = slices.Compact(names) // a key that was published again may have been met twice
	body := make([]byte, 0, min(len(names)*(wire.MaxName+1), maxListing+wire.MaxName))
	for len(names) > 0 && len(body) < maxListing {
		body = append(append(body, names[0]...), '\n')
		names = names[1:]
	}
	return &wire.Reply{ID: f.ID, Count: len(names), Body: body}
}

func (ks *Keys) fetch(from *Endpoint, f *wire.Fetch, name string) {
	if k := ks.published(name); k != nil {
		ks.answer(from, f.ID, k, f.Names)
		return
	}
	err := ks.admit(name)
	if !f.Wait {
		err = ks.notFound(name)
	}
	if err != nil {
		from.Reply(f.ID, err)
		return
	}
	w := &fetch{names: f.Names}
	if !from.BeginWait(&w.Wait, f.ID, f.Names...) {
		return
	}
	k := ks.open(name)
	k.waiters.Push(&w.node, w)
	w.OnEnd = func() {
		w.node.Remove()
		ks.forgetIfUnused(k)
	}
	w.OnCancel = func() wire.Error {
		address := ks.c.Name + "/" + name
		return ks.suggest(wire.Errorf(wire.Cancelled, "key %s was not published", address), address)
	}
}

// answer delivers the named tensors of a key, or with no names, all.
func (ks *Keys) answer(to *Endpoint, id uint64, k *key, names []string) {
	if len(names) == 0 {
		to.Answer(id, k.held)
		return
	}
	holds := &ks.c.Holds
	whole, all := k.held.Pass, holds.IDs(k.held)
	ids := make([]bookkeeping.ID, len(names))
	var table wire.Table
	for i, name := range names {
		at, ok := whole.Layout.Find(name)
		if !ok {
			to.Reply(id, wire.Errorf(wire.NotFound, "key %s/%s has no tensor %.200q", ks.c.Name, k.name, name))
			return
		}
		ids[i] = all[at]
		table.AddName(name)
		table.AddSpec(whole.Layout.Tensors[at].DType, whole.Layout.Tensors[at].Shape, 0)
	}
	layout, err := to.layouts.Parse(table)
	if err != nil {
		to.Reply(id, err)
		return
	}
	part := &Pass{Layout: layout, Metadata: whole.Metadata, Traceparent: whole.Traceparent}
	named := holds.Take(holds.Transit, part, ids)
	to.Answer(id, named)
	holds.Release(named)
}

func (ks *Keys) notFound(name string) error {
	return ks.suggest(wire.Errorf(wire.NotFound, "worker %q has no key %q", ks.c.Name, name), ks.c.Name+"/"+name)
}

const didYouMean = "; did you mean "

// suggest adds to the failure of a request for a key the address that was probably meant. A key is published
// by its name and fetched by its address, so someone who confuses the two publishes "a/k" on b, which makes b/a/k.
func (ks *Keys) suggest(why wire.Error, address string) wire.Error {
	if address == "" || why.Code == "" || strings.Contains(why.Message, didYouMean) {
		return why
	}
	own := ks.c.Name + "/"
	candidates := []string{address}
	if name, here := strings.CutPrefix(address, own); here {
		if bare, doubled := strings.CutPrefix(name, own); doubled {
			candidates = append(candidates, bare)
		}
		for worker := range ks.c.Peers.byName {
			candidates = append(candidates, worker+"/"+name)
		}
	}
	for _, name := range candidates {
		if ks.published(name) != nil {
			why.Message += fmt.Sprintf("%s%q?", didYouMean, own+name)
			break
		}
	}
	return why
}

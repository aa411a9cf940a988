package cache

import (
	"bytes"
	"context"
	"slices"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func (f *Feature) handlePeer(p *core.Peer, frame wire.Frame) (bool, error) {
	switch frame := frame.(type) {
	case *wire.CacheCall:
		return true, f.serve(p, frame)
	case *wire.CacheHave:
		f.handleHave(p, frame)
		return true, nil
	case *wire.CacheGrant:
		return true, f.handleGrant(p, frame)
	case *wire.Reply: // the peer could not let a get wait
		r := f.requests[frame.ID]
		if _, asked := r.answeredBy(p); asked {
			r.advance()
			return true, nil
		}
	}
	return false, nil
}

func (f *Feature) PeerUp(p *core.Peer) {
	for _, ca := range f.caches {
		greet(p, ca)
	}
}

func (f *Feature) PeerDown(p *core.Peer, _ wire.Error) {
	for _, ca := range f.caches {
		delete(ca.members, p)
	}
	var waited []*request
	for _, r := range f.requests {
		for i := range r.where {
			if r.where[i] == p {
				r.where[i] = nil
			}
		}
		for i, held := range r.holds {
			if held.ID != 0 && held.Pass.Source == p { // its segments can no longer be handed on
				f.c.Holds.Release(held)
				r.holds[i] = core.Hold{}
			}
		}
		if r.From == &p.Endpoint {
			r.End()
		} else if _, asked := r.answeredBy(p); asked {
			waited = append(waited, r)
		}
	}
	for _, r := range waited {
		r.advance()
	}
	for _, ca := range f.caches {
		ca.survey.answered(p)
	}
}

// serve answers a peer from this worker's own memory and disk.
func (f *Feature) serve(p *core.Peer, call *wire.CacheCall) error {
	if err := checkCall(call); err != nil {
		return err
	}
	ca := f.caches[call.Cache]
	have := &wire.CacheHave{ID: call.ID, Cache: call.Cache, Known: ca != nil}
	switch {
	case ca == nil && call.Verb == wire.CacheGet:
		p.Tell(&wire.CacheGrant{ID: call.ID})
		return nil
	case ca == nil:
	case call.Verb == wire.CacheGet:
		f.begin(&p.Endpoint, ca, call)
		return nil
	case call.Verb == wire.CacheClear && p.Remote == nil:
		have.Cleared = f.clear(ca)
	default:
		ca.members[p] = true
		entries := ca.find(call.Keys)
		f.touchAll(entries)
		have.Present = make([]byte, len(entries))
		for i, e := range entries {
			if e != nil {
				have.Present[i] = 1
			}
		}
	}
	p.Tell(have)
	return nil
}

// answeredBy returns the positions of the keys that a peer was asked about. The request may be nil.
func (r *request) answeredBy(p *core.Peer) (positions []int, asked bool) {
	if r != nil {
		positions, asked = r.asked[p]
		delete(r.asked, p)
	}
	return positions, asked
}

func (f *Feature) handleHave(p *core.Peer, have *wire.CacheHave) {
	if ca := f.caches[have.Cache]; ca != nil {
		delete(ca.members, p)
		if have.Known {
			ca.members[p] = true
		}
		ca.survey.answered(p)
	}
	r := f.requests[have.ID]
	if r == nil || r.holds != nil {
		return
	}
	positions, asked := r.answeredBy(p)
	if !asked {
		return
	}
	r.cleared += min(have.Cleared, 1<<40)
	for n, i := range positions[:min(len(positions), len(have.Present))] {
		if have.Present[n] == 1 && (r.where[i] == nil || p.Remote == nil) {
			r.where[i] = p
		}
	}
	if r.verb != wire.CacheClear && r.isSettled() {
		clear(r.asked)
	}
	r.advance()
}

// isSettled reports whether no other answer could be better: every key is found, and no worker of this host is silent.
func (r *request) isSettled() bool {
	for p := range r.asked {
		if p.Remote == nil {
			return false
		}
	}
	return len(r.asked) == 0 || r.leading(r.cache.find(r.keys)) == len(r.keys)
}

// grant answers a peer's get, and counts the entries that it gave.
func (r *request) grant(holds []core.Hold) (count int) {
	grant := &wire.CacheGrant{ID: r.ID}
	defer r.From.Tell(grant)
	if r.From.Peer.Remote == nil {
		grant.Passes, _ = r.deliver(holds)
		return len(grant.Passes)
	}
	passes := make([]*core.Pass, len(holds))
	for i, held := range holds {
		passes[i] = held.Pass
	}
	layout, count := join(passes, r.most)
	if count == 0 {
		return 0
	}
	store := &r.f.c.Holds
	var ids []bookkeeping.ID
	for _, held := range holds[:count] {
		ids = append(ids, store.IDs(held)...)
	}
	batch := store.Take(store.Transit, &core.Pass{Layout: layout}, ids)
	grant.Passes, _ = r.deliver([]core.Hold{batch})
	store.Release(batch)
	return count * len(grant.Passes)
}

func (f *Feature) handleGrant(p *core.Peer, grant *wire.CacheGrant) error {
	r := f.requests[grant.ID]
	var positions []int
	if r != nil && r.holds != nil {
		positions, _ = r.answeredBy(p)
		defer r.advance()
	}
	for n := range grant.Passes {
		var err error
		switch d := &grant.Passes[n]; {
		case n >= len(positions):
			p.Tell(&wire.Release{Delivery: d.ID})
		case p.Remote == nil:
			r.holds[positions[n]], err = p.Borrow(d)
		case n == 0:
			err = r.pull(p, d, positions)
		default:
			err = wire.Errorf(wire.Invalid, "a get from another host was answered with %d passes", len(grant.Passes))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// pull copies a batch from another host, and keeps its entries even if the request has ended by then.
func (r *request) pull(p *core.Peer, d *wire.Delivery, positions []int) error {
	layout, err := p.Parse(d)
	if err != nil {
		return err
	}
	f, shipment, inline := r.f, d.ID, bytes.Clone(d.Inline)
	read := func(ctx context.Context, runs [][]byte) error {
		if int64(len(inline)) == layout.Bytes {
			bulk.Fill(runs, inline)
			return nil
		}
		return p.Remote.(bulk.Transport).Pull(ctx, shipment, runs, new(bulk.Progress))
	}
	r.fill(layout, read, func(parts []part) {
		p.Tell(&wire.Release{Delivery: shipment})
		for n, one := range slices.Backward(parts[:min(len(parts), len(positions))]) {
			f.pulledBytes += uint64(one.pass.Layout.Bytes)
			r.keep(positions[n], f.insert(r.cache, r.keys[positions[n]], one))
		}
	})
	return nil
}

// fill is Feature.fill for a request, which waits for it.
func (r *request) fill(layout *wire.Layout, read func(context.Context, [][]byte) error, done func([]part)) {
	r.filling++
	r.cache.users++
	r.f.fill(r.cache, layout, read, func(parts []part) {
		done(parts)
		r.filling--
		r.cache.users--
		r.advance()
	})
}

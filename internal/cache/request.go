package cache

import (
	"bytes"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// askTimeout is how long other workers have to say what they have.
	askTimeout = time.Second
	// grantTimeout is how long they have to grant it, which may take a read from their disk.
	grantTimeout = 10 * time.Second
)

// request is a call. If this worker's memory cannot answer it, it first asks the other workers what they
// have. A get then gathers a hold on each entry: from memory, from the disk, or from those workers.
type request struct {
	core.Wait
	f     *Feature
	cache *cache
	verb  wire.CacheVerb
	keys  [][]byte
	most  int64

	id      uint64               // in f.requests, or zero if it does not wait
	asked   map[*core.Peer][]int // the positions of the keys that each has yet to answer for
	timer   *time.Timer          // for those answers
	where   []*core.Peer         // for each key, the best other worker that has it
	cleared int

	holds   []core.Hold // nil until it gathers
	filling int         // batches on their way into the arena
}

func (f *Feature) begin(from *core.Endpoint, ca *cache, call *wire.CacheCall) {
	r := &request{f: f, cache: ca, verb: call.Verb, keys: call.Keys, most: call.Most}
	r.From, r.ID = from, call.ID
	if r.verb == wire.CacheClear {
		r.cleared = f.clear(ca)
	}
	entries := ca.find(r.keys)
	leading := entries[:r.leading(entries)]
	mustAsk := from.Peer == nil && (len(leading) < len(entries) || r.verb == wire.CacheClear) && f.mayHaveMembers(ca)
	mustRead := r.verb == wire.CacheGet && slices.ContainsFunc(leading, func(e *entry) bool { return !e.inMemory() })
	switch {
	case !mustAsk && !mustRead:
		r.answer(entries)
	case !r.beginWait():
	case mustAsk:
		ca.survey.then(r.ask)
	default:
		r.gather()
	}
}

func (r *request) beginWait() bool {
	f, all := r.f, bytes.Join(r.keys, nil) // the keys lie in their frame
	if !r.From.BeginWait(&r.Wait, r.ID, string(all)) {
		return false
	}
	r.keys = slices.Clone(r.keys)
	for i, key := range r.keys {
		r.keys[i], all = all[:len(key)], all[len(key):]
	}
	r.id, r.asked = f.c.NextID(), make(map[*core.Peer][]int)
	f.requests[r.id] = r
	r.cache.users++
	r.OnCancel = func() wire.Error {
		return wire.Errorf(wire.Cancelled, "cache %q was waiting for its disk or another worker", r.cache.status.Name)
	}
	r.OnEnd = func() {
		delete(f.requests, r.id)
		r.cache.users--
		core.Stop(r.timer)
		for _, held := range r.holds {
			f.c.Holds.Release(held)
		}
	}
	return true
}

func (r *request) ended() bool { return r.f.requests[r.id] != r }

// leading counts the leading keys that this worker or another has.
func (r *request) leading(entries []*entry) int {
	for i, e := range entries {
		if e == nil && (r.where == nil || r.where[i] == nil) {
			return i
		}
	}
	return len(entries)
}

// ask asks the cache's other workers about the keys that this one lacks. Only a match or a get leaves the host.
func (r *request) ask() {
	if r.ended() {
		return
	}
	var lacking []int
	for i, e := range r.cache.find(r.keys) {
		if e == nil {
			lacking = append(lacking, i)
		}
	}
	r.where = make([]*core.Peer, len(r.keys))
	verb := wire.CacheMatch
	if r.verb == wire.CacheClear {
		verb = wire.CacheClear
	}
	leavesHost := r.verb == wire.CacheMatch || r.verb == wire.CacheGet
	for p, answers := range r.cache.members {
		if (p.Remote == nil || leavesHost) && (answers || r.verb == wire.CacheClear) {
			r.tell(p, verb, lacking)
		}
	}
	r.await(askTimeout)
}

func (r *request) tell(p *core.Peer, verb wire.CacheVerb, positions []int) {
	call := &wire.CacheCall{ID: r.id, Cache: r.cache.status.Name, Verb: verb, Most: r.f.config.Budget}
	for _, i := range positions {
		call.Keys = append(call.Keys, r.keys[i])
	}
	r.asked[p] = positions
	p.Tell(call)
}

// await goes on without the workers that do not answer in time. Until they have, only a clear asks them.
func (r *request) await(timeout time.Duration) {
	core.Stop(r.timer)
	var timer *time.Timer
	timer = r.f.c.After(timeout, func() {
		if r.timer != timer || r.ended() {
			return
		}
		for p := range r.asked {
			r.cache.members[p] = false
			if r.verb == wire.CacheClear {
				r.Fail(wire.Errorf(wire.Unreachable, "worker %q has not said that it cleared its part", p.Worker))
				return
			}
		}
		clear(r.asked)
		r.advance()
	})
	r.timer = timer
	r.advance()
}

// advance takes the next step, once nothing of this one is outstanding.
func (r *request) advance() {
	switch {
	case r.ended() || len(r.asked) > 0 || r.filling > 0:
	case r.verb == wire.CacheGet && r.holds == nil:
		r.gather()
	default:
		r.answer(r.cache.find(r.keys))
		r.End()
	}
}

func (r *request) gather() {
	entries := r.cache.find(r.keys)
	r.holds = make([]core.Hold, deliverable(entries[:r.leading(entries)]))
	var onDisk []int
	elsewhere := make(map[*core.Peer][]int)
	for i, e := range entries[:len(r.holds)] {
		switch {
		case e == nil:
			elsewhere[r.where[i]] = append(elsewhere[r.where[i]], i)
		case e.inMemory():
			r.keep(i, e)
		default:
			onDisk = append(onDisk, i)
		}
	}
	for p, positions := range elsewhere {
		r.tell(p, wire.CacheGet, positions)
	}
	r.f.disk.read(r, entries, onDisk)
	r.await(grantTimeout)
}

// deliverable counts the leading entries whose descriptions fit one frame. Those of other workers are nil.
func deliverable(entries []*entry) int {
	room := wire.MaxDescription
	for i, e := range entries {
		if e != nil {
			room -= e.held.Pass.Layout.DescriptionSize(nil)
		}
		if room < 0 {
			return i
		}
	}
	return len(entries)
}

// keep holds an entry for the answer, and takes it out of the line for the disk.
func (r *request) keep(position int, e *entry) {
	if holds := &r.f.c.Holds; !r.ended() && e.inMemory() {
		r.holds[position] = holds.Copy(holds.Transit, e.held)
		r.f.touch(e)
	}
}

func (r *request) answer(entries []*entry) {
	reply := &wire.Reply{ID: r.ID, Count: r.cleared}
	switch r.verb {
	case wire.CacheGet:
		r.f.touchAll(entries[:r.answerGet(entries)])
		return
	case wire.CacheMatch:
		reply.Count = r.leading(entries)
		r.f.touchAll(entries[:reply.Count])
		r.cache.status.Misses += uint64(len(entries) - reply.Count)
	case wire.CacheMissing:
		r.f.touchAll(entries)
		reply.Body = make([]byte, len(entries))
		for i, e := range entries {
			if e == nil && (r.where == nil || r.where[i] == nil) {
				reply.Body[i] = 1
			}
		}
	}
	r.From.Tell(reply)
}

// answerGet gives the leading entries that are at hand, and counts them.
func (r *request) answerGet(entries []*entry) (count int) {
	holds := r.holds
	if holds == nil {
		holds = make([]core.Hold, r.leading(entries))
		for i := range holds {
			holds[i] = entries[i].held
		}
	}
	if gap := slices.IndexFunc(holds, func(held core.Hold) bool { return held.ID == 0 }); gap >= 0 {
		holds = holds[:gap]
	}
	if r.From.Peer != nil {
		return r.grant(holds)
	}
	passes, refusal := r.deliver(holds)
	if len(passes) == 0 {
		r.From.Reply(r.ID, refusal)
	} else {
		r.From.Tell(&wire.Deliver{ID: r.ID, Passes: passes})
	}
	r.cache.status.Hits += uint64(len(passes))
	r.cache.status.Misses += uint64(len(entries) - len(passes))
	return len(passes)
}

// deliver delivers as many of the leading holds as one frame and the caller's limit allow.
func (r *request) deliver(holds []core.Hold) (passes []wire.Delivery, refusal error) {
	passes = make([]wire.Delivery, 0, len(holds))
	room := wire.MaxDescription
	for _, held := range holds {
		room -= held.Pass.Layout.DescriptionSize(nil)
		refusal = r.From.Admit(held.Pass.Claim())
		if room < 0 || refusal != nil {
			break
		}
		passes = append(passes, r.From.Deliver(r.ID, held))
	}
	return passes, refusal
}

package core

import (
	"cmp"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Finding out who holds most walks every hold. So it is done in the background,
// in turns, for peers and whenever the state is large.
const (
	censusDelay = 50 * time.Millisecond // from a change until it is counted, at least
	censusRest  = 50                    // times as long as the last count took
	maxRest     = 2 * time.Second

	// Sizes of the state. Up to the first, every question is answered by a new
	// count. Up to the second, it may be counted in one turn.
	smallState = 1 << 12
	largeState = 1 << 15

	maxHolderName = 2 * wire.MaxName
)

// census is the state of the count.
type census struct {
	busy   bool // one is due or under way
	rest   time.Duration
	owed   []*Peer // whose last Holders frame may be out of date
	wanted bool    // this worker's own ranking, for sends that wait

	ranking ranking
	ranked  time.Time
}

// peerCensus is what a worker and one peer have told each other about holders.
type peerCensus struct {
	owed    bool
	toldAny bool
	heard   []wire.Holder
	heardAt time.Time
}

// ranking is those who hold most, and how many others there are.
type ranking struct {
	top    []holder
	others int
}

type holder struct {
	id bookkeeping.Holder // zero for space that has no tensors yet
	wire.HolderStatus
}

func byBytesHeld(a, b wire.HolderStatus) int {
	return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), strings.Compare(a.Name, b.Name))
}

func rank(holders iter.Seq[holder]) (r ranking) {
	for h := range holders {
		at, _ := slices.BinarySearchFunc(r.top, h, func(a, b holder) int {
			return byBytesHeld(a.HolderStatus, b.HolderStatus)
		})
		r.top = slices.Insert(r.top, at, h)
		if len(r.top) > wire.MaxHolders {
			r.top = r.top[:wire.MaxHolders]
			r.others++
		}
	}
	return r
}

// scope says what a count takes in, and whether it may give way.
type scope struct {
	generation uint64 // if not zero, only the tensors in that life of a peer's arena
	leases     bool
	inTurns    bool
}

// holders yields who keeps space from being free.
func (c *Core) holders(of scope) iter.Seq[holder] {
	pause, step := c.giveWay, c.inTurns()
	if !of.inTurns {
		pause, step = nil, func() {}
	}
	return func(yield func(holder) bool) {
		for u := range c.store.Walk(of.generation, pause) {
			status := wire.HolderStatus{Name: u.Name, Tensors: u.Tensors, Bytes: u.Bytes, AgeSeconds: c.age(u.Since)}
			if !yield(holder{u.Holder, status}) {
				return
			}
		}
		if of.generation != 0 {
			return
		}
		for s := range c.sessions {
			for _, status := range c.unstaged(s, of.leases, step) {
				if !yield(holder{HolderStatus: status}) {
					return
				}
			}
			step()
		}
	}
}

// unstaged describes the space that a client may be writing.
func (c *Core) unstaged(s *Session, withLeases bool, step func()) (held []wire.HolderStatus) {
	var reserved wire.HolderStatus
	for _, send := range s.sends {
		if send.placed && !send.kept {
			reserved.Tensors += len(send.space.items)
			reserved.Bytes += arena.Span(send.space.items)
			reserved.AgeSeconds = max(reserved.AgeSeconds, c.age(send.since))
		}
		step()
	}
	if reserved.Tensors > 0 {
		reserved.Name = s.name + ", reserved"
		held = append(held, reserved)
	}
	for _, l := range s.leases {
		if withLeases {
			lent := wire.HolderStatus{Name: s.name + ", lent", Bytes: l.end - l.next, AgeSeconds: c.age(l.since)}
			held = append(held, lent)
		}
	}
	return held
}

// stateSize is about how many holders, holds and held tensors there are.
func (c *Core) stateSize() int {
	const leastClaim = 25 // for one tensor
	return c.store.Len() + len(c.keys) + c.unfinished + c.guests + len(c.sessions) + int(c.claimed/leastClaim)
}

// ownRanking ranks this worker's holders without giving way. It reports false
// if they are too many for that, and have not been counted lately.
func (c *Core) ownRanking() (ranking, bool) {
	size, age := c.stateSize(), c.now.Sub(c.census.ranked)
	switch {
	case size > largeState:
		c.expectQuestions()
		return c.census.ranking, age < 2*maxRest
	case size <= smallState || age > 2*censusDelay:
		c.census.ranking, c.census.ranked = rank(c.holders(scope{leases: true})), c.now
	}
	return c.census.ranking, true
}

// expectQuestions has a large state counted ahead, for a send that waits and may give up.
func (c *Core) expectQuestions() {
	if c.stateSize() > largeState {
		c.census.wanted = true
		c.scheduleCensus()
	}
}

// recount notes that those who hold a peer's passes may have changed. It takes nil for this worker.
func (c *Core) recount(p *Peer) {
	if p != nil && !p.census.owed {
		p.census.owed = true
		c.census.owed = append(c.census.owed, p)
		c.scheduleCensus()
	}
}

func (c *Core) scheduleCensus() {
	if !c.census.busy {
		c.census.busy = true
		c.after(max(censusDelay, c.census.rest), c.takeCensus)
	}
}

func (c *Core) takeCensus() {
	began, owed := c.now, c.census.owed
	wanted := c.census.wanted || slices.ContainsFunc(owed, (*Peer).usesArena)
	c.census.owed, c.census.wanted = nil, false
	if wanted {
		own := rank(c.holders(scope{leases: true, inTurns: true}))
		c.census.ranking, c.census.ranked = own, c.now
	}
	for _, p := range owed {
		p.census.owed = false
		c.reportHolders(p)
	}
	if c.reserving > 0 || c.anyBlocked() {
		c.expectQuestions()
	}
	c.census.busy, c.census.rest = false, min(censusRest*time.Since(began), maxRest)
	if c.census.wanted || len(c.census.owed) > 0 {
		c.scheduleCensus()
	}
}

func (c *Core) anyBlocked() bool {
	for s := range c.sessions {
		if s.blocked > 0 {
			return true
		}
	}
	return false
}

// usesArena reports whether a peer on another host has passes in this worker's arena, or on their way to it.
func (p *Peer) usesArena() bool { return p.far && len(p.entries)+len(p.pending) > 0 }

func (c *Core) reportHolders(p *Peer) {
	var r ranking
	if p.usesArena() {
		r = c.census.ranking
	} else if p.up && !p.far {
		r = rank(c.holders(scope{generation: p.generation, inTurns: true}))
	}
	if c.closed || len(r.top) == 0 && !p.census.toldAny {
		return
	}
	report := new(wire.Holders)
	for _, h := range r.top {
		age := max(int64(h.AgeSeconds*1e6), 0)
		report.Top = append(report.Top, wire.Holder{Name: h.Name, Tensors: h.Tensors, Bytes: h.Bytes, Age: age})
	}
	c.tell(&p.party, report)
	p.census.toldAny = len(r.top) > 0
	if len(p.pending) > 0 { // they wait for space that anyone may come to hold
		c.recount(p)
	}
}

func (c *Core) hearHolders(p *Peer, f *wire.Holders) {
	p.census.heard, p.census.heardAt = nil, c.now
	for _, h := range f.Top {
		h.Name = wire.Clip(h.Name, maxHolderName)
		p.census.heard = append(p.census.heard, h)
	}
}

// heldOn returns the holders that a peer has last named.
func (c *Core) heldOn(p *Peer) (held []wire.HolderStatus) {
	for _, h := range p.census.heard {
		age := wire.Duration(h.Age).Seconds() + c.age(p.census.heardAt)
		held = append(held, wire.HolderStatus{Name: h.Name, Tensors: h.Tensors, Bytes: h.Bytes, AgeSeconds: age})
	}
	return held
}

// peersByHolder finds the peers that have named holders of their own.
func (c *Core) peersByHolder() map[bookkeeping.Holder]*Peer {
	peers := make(map[bookkeeping.Holder]*Peer)
	for _, p := range c.peers {
		if len(p.census.heard) > 0 {
			peers[p.holder] = p
		}
	}
	return peers
}

package core

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	countDelay   = 50 * time.Millisecond // from a change until it is counted, at least
	restFactor   = 50                    // the next count waits so many times as long as the last took
	maxCountRest = 2 * time.Second

	// Sizes of the state. Up to the first, every question is answered by a new
	// count. Up to the second, it may be counted in one turn.
	smallState = 1 << 12
	largeState = 1 << 15
)

// Holders finds out who holds most, for errors, status and peers. That walks every hold,
// so it is done in the background and in turns, for peers and whenever the state is large.
type Holders struct {
	c      *Core
	busy   bool // a count is due or under way
	rest   time.Duration
	owed   []*Peer // whose last Holders frame may be out of date
	wanted bool    // this worker's own ranking, for sends that wait

	ranking ranking
	ranked  time.Time
}

// peerHolders is what a worker and one peer have told each other.
type peerHolders struct {
	owed    bool
	toldAny bool
	named   []wire.Holder // by the peer
	namedAt time.Time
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

// scope says what a count takes in, and whether it may let go of the lock.
type scope struct {
	generation uint64 // if not zero, only the tensors in that life of a peer's arena
	leases     bool
	inTurns    bool
}

// all yields who keeps space from being free.
func (hs *Holders) all(of scope) iter.Seq[holder] {
	c := hs.c
	pause, step := c.yield, c.InTurns()
	if !of.inTurns {
		pause, step = nil, func() {}
	}
	return func(yield func(holder) bool) {
		for u := range c.Holds.Store.Walk(of.generation, pause) {
			status := wire.HolderStatus{Name: u.Name, Tensors: u.Tensors, Bytes: u.Bytes, AgeSeconds: c.age(u.Since)}
			if !yield(holder{u.Holder, status}) {
				return
			}
		}
		if of.generation != 0 {
			return
		}
		for s := range c.sessions {
			for _, status := range s.unstaged(of.leases, step) {
				if !yield(holder{HolderStatus: status}) {
					return
				}
			}
			step()
		}
	}
}

// unstaged describes the space that a client may be writing.
func (s *Session) unstaged(withLeases bool, step func()) (held []wire.HolderStatus) {
	reserved := wire.HolderStatus{}
	for _, send := range s.sends {
		if send.placed && !send.kept {
			reserved.Tensors += send.space.tensors
			reserved.Bytes += send.space.Span
			reserved.AgeSeconds = max(reserved.AgeSeconds, s.c.age(send.since))
		}
		step()
	}
	if reserved.Tensors > 0 {
		reserved.Name = s.Name + ", reserved"
		held = append(held, reserved)
	}
	for _, l := range s.leases.list {
		if withLeases {
			lent := wire.HolderStatus{Name: s.Name + ", lent", Bytes: l.end - l.next, AgeSeconds: s.c.age(l.since)}
			held = append(held, lent)
		}
	}
	return held
}

// stateSize is about how many holders, holds and held tensors there are.
func (hs *Holders) stateSize() int {
	const leastClaim = 25 // for one tensor
	c := hs.c
	passes := c.limits.unfinished + c.limits.peerPasses
	return c.Holds.Store.Len() + len(c.Keys.byName) + passes + len(c.sessions) + int(c.limits.claimed/leastClaim)
}

// Top names those who hold most, for an error's text. It does not let go of the lock.
func (hs *Holders) Top() string {
	switch size, age := hs.stateSize(), hs.c.Now.Sub(hs.ranked); {
	case size > largeState:
		hs.countAhead()
		if age >= 2*maxCountRest {
			return "its holders are too many to count at once, and status lists them"
		}
	case size <= smallState || age > 2*countDelay:
		hs.ranking = rank(hs.all(scope{leases: true}))
		hs.ranked = hs.c.Now
	}
	peers := hs.peersThatNamed()
	var parts []string
	for _, h := range hs.ranking.top {
		text := hasHeld(h.HolderStatus)
		if p := peers[h.id]; p != nil {
			text += " (there, " + p.describeHolders() + ")"
		}
		parts = append(parts, text)
	}
	if hs.ranking.others > 0 {
		parts = append(parts, fmt.Sprintf("%d others hold less", hs.ranking.others))
	}
	return cmp.Or(strings.Join(parts, "; "), "nobody holds anything")
}

func hasHeld(h wire.HolderStatus) string {
	return fmt.Sprintf("%s has held %s for %.1fs", h.Name, units.Size(h.Bytes), h.AgeSeconds)
}

// countAhead has a large state counted now, for a send that waits and may give up.
func (hs *Holders) countAhead() {
	if hs.stateSize() > largeState {
		hs.wanted = true
		hs.schedule()
	}
}

// Changed notes that those who hold a peer's passes may have changed. It takes nil for this worker.
func (hs *Holders) Changed(p *Peer) {
	if p != nil && !p.holders.owed {
		p.holders.owed = true
		hs.owed = append(hs.owed, p)
		hs.schedule()
	}
}

func (hs *Holders) schedule() {
	if !hs.busy {
		hs.busy = true
		hs.c.After(max(countDelay, hs.rest), hs.count)
	}
}

func (hs *Holders) count() {
	began, owed := hs.c.Now, hs.owed
	wanted := hs.wanted || slices.ContainsFunc(owed, (*Peer).usesArena)
	hs.owed, hs.wanted = nil, false
	if wanted {
		hs.ranking = rank(hs.all(scope{leases: true, inTurns: true}))
		hs.ranked = hs.c.Now
	}
	for _, p := range owed {
		p.holders.owed = false
		hs.report(p)
	}
	waiting := hs.c.Memory.Waiting
	for s := range hs.c.sessions {
		waiting += s.blocked
	}
	if waiting > 0 {
		hs.countAhead()
	}
	hs.busy = false
	hs.rest = min(restFactor*time.Since(began), maxCountRest)
	if hs.wanted || len(hs.owed) > 0 {
		hs.schedule()
	}
}

// usesArena reports whether a peer on another host has passes in this worker's arena, or on their way to it.
func (p *Peer) usesArena() bool { return p.Remote != nil && len(p.entries)+p.Remote.Pending() > 0 }

func (hs *Holders) report(to *Peer) {
	var r ranking
	if to.usesArena() {
		r = hs.ranking
	} else if to.up && to.Remote == nil {
		r = rank(hs.all(scope{generation: to.Generation, inTurns: true}))
	}
	if hs.c.closing.Err() != nil || len(r.top) == 0 && !to.holders.toldAny {
		return
	}
	report := new(wire.Holders)
	for _, h := range r.top {
		age := max(int64(h.AgeSeconds*1e6), 0)
		report.Top = append(report.Top, wire.Holder{Name: h.Name, Tensors: h.Tensors, Bytes: h.Bytes, Age: age})
	}
	to.Tell(report)
	to.holders.toldAny = len(r.top) > 0
	if to.Remote != nil && to.Remote.Pending() > 0 { // they wait for space that anyone may come to hold
		hs.Changed(to)
	}
}

func (p *Peer) handleHolders(f *wire.Holders) {
	p.holders.named, p.holders.namedAt = nil, p.c.Now
	for _, h := range f.Top {
		h.Name = wire.Clip(h.Name, 2*wire.MaxName)
		p.holders.named = append(p.holders.named, h)
	}
}

// namedHolders returns the holders that the peer has last named.
func (p *Peer) namedHolders() (held []wire.HolderStatus) {
	for _, h := range p.holders.named {
		age := wire.Duration(h.Age).Seconds() + p.c.age(p.holders.namedAt)
		held = append(held, wire.HolderStatus{Name: h.Name, Tensors: h.Tensors, Bytes: h.Bytes, AgeSeconds: age})
	}
	return held
}

func (p *Peer) describeHolders() string {
	var parts []string
	for _, h := range p.namedHolders() {
		parts = append(parts, hasHeld(h))
	}
	return strings.Join(parts, ", ")
}

func (hs *Holders) peersThatNamed() map[bookkeeping.Holder]*Peer {
	peers := make(map[bookkeeping.Holder]*Peer)
	for p := range hs.c.Peers.Linked() {
		if len(p.holders.named) > 0 {
			peers[p.holder] = p
		}
	}
	return peers
}

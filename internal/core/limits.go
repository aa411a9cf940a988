package core

import (
	"cmp"

	"github.com/tensorferry/tensorferry/internal/core/channel"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// The arena bounds only tensors' bytes. These bound the overhead, which is the memory
// that keeps track of them. docs/reference/limits.md lists them for users.
const (
	maxChannels = 1 << 16
	maxKeys     = 1 << 18
	maxQueued   = 1 << 19 // passes, once for each destination

	// TensorOverhead is what a tensor in the store counts for, beside its description.
	TensorOverhead = 128
	// BaseClaim is what a call that waits, or a delivery, counts for beside its names.
	BaseClaim = 256
	// smallClaims is what an endpoint may claim however much the others have.
	smallClaims = 64 << 10
)

// limits counts the overhead of a worker.
type limits struct {
	c          *Core
	unfinished int   // routes that are neither done nor published
	peerPasses int   // passes of peers in this worker's channels
	overhead   int64 // of sends, and of those passes
	excess     load  // the part of all that by which channels are crowded
	claimed    int64 // by all endpoints
}

// load is some passes and their overhead.
type load struct {
	passes   int
	overhead int64
}

func (l load) plus(other load) load {
	return load{l.passes + other.passes, l.overhead + other.overhead}
}
func (l load) minus(other load) load {
	return load{l.passes - other.passes, l.overhead - other.overhead}
}

func (p *Pass) overhead() int64 {
	return int64(p.Layout.DescriptionSize(p.Metadata) + TensorOverhead*len(p.Layout.Tensors))
}

func (p *Pass) load() load { return load{1, p.overhead()} }

// Claim is what a delivery of the pass counts for. Its tensors' records are shared.
func (p *Pass) Claim() int64 {
	return BaseClaim + p.ExtraClaim + int64(p.Layout.DescriptionSize(p.Metadata))
}

// maxOverhead grows with the arena, so that tensors of a few KiB fill that first.
func (ls *limits) maxOverhead() int64     { return max(256<<20, ls.c.Memory.Limit/16) }
func (ls *limits) channelOverhead() int64 { return ls.maxOverhead() / 4 }

// excessOf is the part of a channel's load that is above its limits.
func (ls *limits) excessOf(l load) load {
	return load{max(l.passes-channel.MaxUnfinished, 0), max(l.overhead-ls.channelOverhead(), 0)}
}

// admit refuses more passes, and more overhead, than the worker may keep.
func (ls *limits) admit(more load) error {
	has := load{ls.unfinished + ls.peerPasses, ls.overhead}.minus(ls.excess)
	if more.passes > 0 && has.passes+more.passes > maxQueued {
		return wire.Errorf(wire.TooLarge,
			"worker %q has %d unfinished passes, and %d more would be above the limit of %d",
			ls.c.Name, has.passes, more.passes, maxQueued)
	}
	if more.overhead > 0 && has.overhead+more.overhead > ls.maxOverhead() {
		return wire.Errorf(wire.TooLarge,
			"the descriptions of the passes and keys of worker %q take %s, and %s more would be above the limit of %s",
			ls.c.Name, units.Size(has.overhead), units.Size(more.overhead), units.Size(ls.maxOverhead()))
	}
	return nil
}

// admit counts a send's overhead, which stays until the last of its passes has ended.
func (s *send) admit(overhead int64) error {
	asked := load{len(s.routes), overhead}
	err := cmp.Or(s.session.admitBacklog(asked), s.c.limits.admit(load{asked.passes, overhead - s.overhead}))
	if err != nil && !s.exempt {
		return err
	}
	s.setOverhead(overhead)
	s.setBacklog(asked)
	return nil
}

func (s *send) setOverhead(to int64) {
	s.c.limits.overhead += to - s.overhead
	s.overhead = to
}

func (s *send) setBacklog(to load) {
	s.session.backlog = s.session.backlog.plus(to).minus(s.backlog)
	s.backlog = to
}

// admitBacklog keeps the waiting sends of one client from using up the worker's limits for all.
func (s *Session) admitBacklog(more load) error {
	has, limit := s.backlog, load{maxQueued / 4, s.c.limits.maxOverhead() / 4}
	if all := has.plus(more); has.passes > 0 && (all.passes > limit.passes || all.overhead > limit.overhead) {
		return wire.Errorf(wire.TooLarge,
			"%s has %d passes waiting, whose descriptions take %s; the limit is %d and %s",
			s.Name, has.passes, units.Size(has.overhead), limit.passes, units.Size(limit.overhead))
	}
	return nil
}

func (s *Session) admitCall() error {
	if !s.Leaving && s.blocked > maxWaits {
		return wire.Errorf(wire.TooLarge, "%s has %d sends waiting, which is the limit", s.Name, maxWaits)
	}
	return s.CheckOpen()
}

// admitShipment refuses a peer's pass only for the part of it that is no excess. The peer's
// own limits bound the rest, but this worker does not rely on them.
func (p *Peer) admitShipment(name string, pass *Pass) error {
	ls := &p.c.limits
	var before load
	if ch := p.c.Channels.byName[name]; ch != nil {
		before = ch.load
	}
	one := pass.load()
	excess := ls.excessOf(before.plus(one)).minus(ls.excessOf(before))
	if excess != (load{}) && (len(p.entries) >= maxQueued || p.overhead+one.overhead > ls.maxOverhead()) {
		return wire.Errorf(wire.TooLarge,
			"worker %q has %d passes on worker %q, whose descriptions take %s; the limit is %d and %s",
			p.Worker, len(p.entries), p.c.Name, units.Size(p.overhead), maxQueued, units.Size(ls.maxOverhead()))
	}
	return cmp.Or(p.c.Channels.admit(name), ls.admit(one.minus(excess)))
}

func (cs *Channels) admit(name string) error {
	if len(cs.byName) >= maxChannels && cs.byName[name] == nil {
		return wire.Errorf(wire.TooLarge, "worker %q has %d channels, which is the limit", cs.c.Name, maxChannels)
	}
	return nil
}

func (ks *Keys) admit(name string) error {
	if len(ks.byName) >= maxKeys && ks.byName[name] == nil {
		return wire.Errorf(wire.TooLarge, "worker %q has %d keys, which is the limit", ks.c.Name, maxKeys)
	}
	return nil
}

// Admit refuses an endpoint that would hold and wait for too much. An answer
// that is unread is still held, so this also bounds what waits to be written.
func (e *Endpoint) Admit(claim int64) error {
	const tooMuch = "for take %s, and %s more would be above the limit of %s"
	ls := &e.c.limits
	switch limit := ls.maxOverhead() / 2; {
	case e.claimed+claim > limit:
		return wire.Errorf(wire.TooLarge, "the descriptions of what %s holds and waits "+tooMuch,
			e.Name, units.Size(e.claimed), units.Size(claim), units.Size(limit))
	case ls.claimed+claim > 2*limit && e.claimed+claim > smallClaims:
		return wire.Errorf(wire.TooLarge, "the descriptions of what the clients of worker %q hold and wait "+tooMuch,
			e.c.Name, units.Size(ls.claimed), units.Size(claim), units.Size(2*limit))
	}
	return nil
}

// setClaim changes what one of an endpoint's waits or deliveries counts for.
func (e *Endpoint) setClaim(claim *int64, to int64) {
	e.claimed += to - *claim
	e.c.limits.claimed += to - *claim
	*claim = to
}

package core

import (
	"cmp"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// The arena bounds only tensors' bytes. These bound the memory that keeps track
// of them. docs/reference/limits.md lists them for users.
const (
	maxChannels = 1 << 16
	maxKeys     = 1 << 18
	maxQueued   = 1 << 19 // passes, once for each destination

	// What is kept of a pass is weighed: its description, and this much for each tensor.
	tensorWeight = 128
	// A call that waits, or a pass that was handed out, weighs this much more.
	claimWeight = 256
	parcelClaim = claimWeight + tensorWeight
	// smallClaims is what a party may claim however much the others have.
	smallClaims = 64 << 10
)

// weightLimit grows with the arena, so that tensors of a few KiB fill that first.
func (c *Core) weightLimit() int64 { return max(256<<20, c.arenaLimit/16) }

func weigh(layout *wire.Layout, metadata wire.Metadata) int64 {
	return int64(layout.DescriptionSize(metadata) + tensorWeight*len(layout.Tensors))
}

func (p *pass) weight() int64 { return weigh(p.layout, p.metadata) }

func (p *outgoing) weight() int64 { return p.pass.weight() + p.enclosed }

// admitPasses refuses more passes, and more weight, than the worker may keep.
func (c *Core) admitPasses(count int, weight int64) error {
	has := backlog{c.unfinished + c.guests, c.weight}.minus(c.crowding.excess)
	if count > 0 && has.passes+count > maxQueued {
		return wire.Errorf(wire.TooLarge, "worker %q has %d unfinished passes, and %d more would be above the limit of %d",
			c.config.Name, has.passes, count, maxQueued)
	} else if weight > 0 && has.weight+weight > c.weightLimit() {
		return wire.Errorf(wire.TooLarge, "the descriptions of the passes and keys of worker %q take %s, and %s more would be above the limit of %s",
			c.config.Name, units.Size(has.weight), units.Size(weight), units.Size(c.weightLimit()))
	}
	return nil
}

// admitSend counts a send's weight, which stays until the last of its passes has
// ended. What a running request or job sends is never refused: others wait for its end.
func (c *Core) admitSend(s *send, weight int64) error {
	asked := backlog{len(s.routes), weight}
	if err := cmp.Or(c.admitBacklog(s.session, asked), c.admitPasses(asked.passes, weight-s.weight)); err != nil && !s.running {
		return err
	}
	c.reweigh(s, weight)
	s.setBacklog(asked)
	return nil
}

// backlog is what sends count for while they wait.
type backlog struct {
	passes int
	weight int64
}

func (s *send) setBacklog(to backlog) {
	all := &s.session.backlog
	all.passes += to.passes - s.backlog.passes
	all.weight += to.weight - s.backlog.weight
	s.backlog = to
}

// admitBacklog keeps the waiting sends of one client from using up the worker's limits for all.
func (c *Core) admitBacklog(s *Session, more backlog) error {
	if has := s.backlog; has.passes > 0 && (has.passes+more.passes > maxQueued/4 || has.weight+more.weight > c.weightLimit()/4) {
		return wire.Errorf(wire.TooLarge, "%s has %d passes waiting, whose descriptions take %s; the limit is %d and %s",
			s.name, has.passes, units.Size(has.weight), maxQueued/4, units.Size(c.weightLimit()/4))
	}
	return nil
}

func (c *Core) reweigh(s *send, weight int64) { c.weight, s.weight = c.weight+weight-s.weight, weight }

// admitShipment is admitSend for a pass that a peer puts in a channel.
func (c *Core) admitShipment(from *Peer, f *wire.Ship, p *pass) error {
	if f.Job.Job != "" {
		return nil
	} else if err := c.admitChannel(f.Channel); err != nil {
		return err
	}
	return c.admitGuest(from, f.Channel, p)
}

func (c *Core) admitChannel(name string) error {
	if len(c.queues) >= maxChannels && c.queues[name] == nil {
		return wire.Errorf(wire.TooLarge, "worker %q has %d channels, which is the limit", c.config.Name, maxChannels)
	}
	return nil
}

func (c *Core) admitKey(name string) error {
	if len(c.keys) >= maxKeys && c.keys[name] == nil {
		return wire.Errorf(wire.TooLarge, "worker %q has %d keys, which is the limit", c.config.Name, maxKeys)
	}
	return nil
}

// admitClaim refuses a party that would hold and wait for too much. An answer
// that is unread is still held, so this also bounds what waits to be written.
func (c *Core) admitClaim(p *party, weight int64) error {
	switch limit := c.weightLimit() / 2; {
	case p.claimed+weight > limit:
		return wire.Errorf(wire.TooLarge, "the descriptions of what %s holds and waits for take %s, and %s more would be above the limit of %s",
			p.name, units.Size(p.claimed), units.Size(weight), units.Size(limit))
	case c.claimed+weight > 2*limit && p.claimed+weight > smallClaims:
		return wire.Errorf(wire.TooLarge, "the descriptions of what the clients of worker %q hold and wait for take %s, and %s more would be above the limit of %s",
			c.config.Name, units.Size(c.claimed), units.Size(weight), units.Size(2*limit))
	}
	return nil
}

// setClaim changes what one of a party's calls or deliveries counts for.
func (c *Core) setClaim(p *party, claim *int64, weight int64) {
	p.claimed += weight - *claim
	c.claimed += weight - *claim
	*claim = weight
}

// claimOf is the weight of a pass that is handed out. Its tensors' records are
// shared, but for a graph's tensor, whose record nothing else counts.
func claimOf(p *pass) int64 {
	if p.parcel {
		return parcelClaim
	}
	return claimWeight + int64(p.layout.DescriptionSize(p.metadata))
}

// claimReservation counts a reservation as its client's, before the client can have views that it may keep.
func (c *Core) claimReservation(s *send, layout *wire.Layout) error {
	claim := claimWeight + weigh(layout, nil)
	err := c.admitClaim(&s.session.party, claim)
	if err == nil {
		c.setClaim(&s.session.party, &s.claim, claim)
	}
	return err
}

// admitWork refuses a request or a job of a client that has no room left for what it would give.
func (c *Core) admitWork(s *send) error {
	if s.enclosed == nil || s.running {
		return nil
	}
	return c.admitClaim(&s.session.party, parcelClaim)
}

// claimOfCall is the weight of a call that waits, with the names that it keeps.
func claimOfCall(names []string) int64 {
	weight := claimWeight + 16*len(names)
	for _, name := range names {
		weight += len(name)
	}
	return int64(weight)
}

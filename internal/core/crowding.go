package core

import (
	"maps"

	"github.com/tensorferry/tensorferry/internal/core/channel"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// A gate counts what one worker has sent to a channel. Several workers together
// can take the channel past the same limits. It is then crowded, and its worker
// closes its own gate and has its peers close theirs.
//
// What they had sent before they heard is taken all the same. That excess does not
// count towards the worker's limits, so one slow channel never fails another's passes.

// crowding is the state of crowded channels.
type crowding struct {
	closed map[laneKey]struct{} // here and on peers
	excess backlog              // of all channels here
}

// load is what a channel has from all its senders.
type load struct {
	backlog
	warned map[*Peer]struct{} // those that have been told that it is crowded
}

func (b backlog) plus(other backlog) backlog {
	return backlog{b.passes + other.passes, b.weight + other.weight}
}

func (b backlog) minus(other backlog) backlog {
	return backlog{b.passes - other.passes, b.weight - other.weight}
}

func (c *Core) channelWeightLimit() int64 { return c.weightLimit() / 4 }

// excessOf is the part of a channel's load that is above its limits.
func (c *Core) excessOf(b backlog) backlog {
	return backlog{max(b.passes-channel.MaxUnfinished, 0), max(b.weight-c.channelWeightLimit(), 0)}
}

// admitGuest refuses a peer's pass only for the part of it that is no excess. The peer's
// own limits bound the rest, but this worker does not rely on them.
func (c *Core) admitGuest(from *Peer, name string, p *pass) error {
	var before backlog
	q := c.queues[name]
	if q != nil {
		before = q.load.backlog
	}
	one := backlog{1, p.weight()}
	excess := c.excessOf(before.plus(one)).minus(c.excessOf(before))
	if excess != (backlog{}) && (len(from.entries) >= maxQueued || from.weight+one.weight > c.weightLimit()) {
		return wire.Errorf(wire.TooLarge,
			"worker %q has %d passes on worker %q, whose descriptions take %s; the limit is %d and %s", from.worker,
			len(from.entries), c.config.Name, units.Size(from.weight), maxQueued, units.Size(c.weightLimit()))
	}
	counted := one.minus(excess)
	return c.admitPasses(counted.passes, counted.weight)
}

// addLoad counts a pass that has entered a channel. Its peer, if it has one, hears if that is crowded.
func (c *Core) addLoad(e *entry) {
	q := e.queue
	c.setLoad(q, q.load.plus(backlog{1, e.pass.weight()}))
	if e.from == nil || q.load.warned == nil {
		return
	}
	_, warned := q.load.warned[e.from]
	if !warned {
		q.load.warned[e.from] = struct{}{}
		c.tell(&e.from.party, &wire.Crowded{Channel: q.name, Crowded: true})
	}
}

func (c *Core) removeLoad(e *entry) {
	c.setLoad(e.queue, e.queue.load.minus(backlog{1, e.pass.weight()}))
}

func (c *Core) setLoad(q *queue, to backlog) {
	before, now := c.excessOf(q.load.backlog), c.excessOf(to)
	q.load.backlog = to
	c.crowding.excess = c.crowding.excess.plus(now).minus(before)
	crowded := now != backlog{}
	if crowded == (before != backlog{}) {
		return
	}
	c.setCrowded(wire.Address{Worker: c.config.Name, Name: q.name}, crowded)
	if crowded {
		q.load.warned = make(map[*Peer]struct{})
		return
	}
	for p := range q.load.warned {
		c.tell(&p.party, &wire.Crowded{Channel: q.name})
	}
	q.load.warned = nil
}

func (c *Core) hearCrowded(p *Peer, f *wire.Crowded) error {
	err := wire.CheckName("channel", f.Channel)
	if err == nil && (!f.Crowded || len(c.crowding.closed) < maxChannels) {
		c.setCrowded(wire.Address{Worker: p.worker, Name: f.Channel}, f.Crowded)
	}
	return err
}

// setCrowded closes or opens this worker's gate to a channel.
func (c *Core) setCrowded(address wire.Address, crowded bool) {
	to := laneKey{Address: address}
	if c.crowding.closed == nil {
		c.crowding.closed = make(map[laneKey]struct{})
	}
	if crowded {
		c.crowding.closed[to] = struct{}{}
		return
	}
	delete(c.crowding.closed, to)
	g := c.gates[to]
	if g != nil {
		c.agenda.gates.add(g)
	}
}

func (c *Core) isCrowded(to laneKey) bool {
	if len(c.crowding.closed) == 0 {
		return false
	}
	_, crowded := c.crowding.closed[to]
	return crowded
}

// forgetCrowding forgets what a peer said of its channels. No send waits for them any more.
func (c *Core) forgetCrowding(p *Peer) {
	maps.DeleteFunc(c.crowding.closed, func(to laneKey, _ struct{}) bool { return to.Worker == p.worker })
}

package core

import (
	"cmp"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core/channel"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// queue is a channel of this worker. It exists while it has a pass or a waiter.
type queue struct {
	noted
	channel.Queue[*entry]
	name    string
	holder  bookkeeping.Holder
	waiters fifo.List[*request]
	load    load
	crew    *crew // whose runners it serves, in place of waiters; it is then no channel

	// Passes that were given up since it was last served, and the consumer that had the last.
	givenUp      int
	lastConsumer string
}

// entry is a pass in a channel. It holds the whole pass until it is done.
type entry struct {
	channel.Entry[*entry]
	grip
	queue    *queue      // nil once it is done
	route    *route      // nil if a peer shipped it
	from     *Peer       // then that one,
	shipment uint64      // and its id for the pass
	job      *assignment // or else the attempt whose input it is
	since    time.Time
	timer    *time.Timer
	doom     wire.Error // why it must fail if its consumer gives it back
}

func (c *Core) queue(name string) *queue {
	q := c.queues[name]
	if q == nil {
		q = &queue{name: name, holder: c.store.NewHolder("channel " + name)}
		c.queues[name] = q
	}
	c.agenda.queues.add(q)
	return q
}

func (c *Core) enqueue(q *queue, g grip, ttl int64) *entry {
	e := &entry{grip: g, queue: q, since: c.now}
	e.Bytes = g.pass.layout.Bytes
	q.Push(&e.Entry, e)
	if ttl > 0 {
		e.timer = c.after(wire.Duration(ttl), func() {
			c.withdraw(e, wire.Errorf(wire.Expired, "no consumer took the pass within its ttl of %v", wire.Duration(ttl)))
		})
	}
	return e
}

func (c *Core) recv(s *Session, f *wire.Recv) {
	if err := cmp.Or(wire.CheckName("channel", f.Channel), s.admit(), c.admitChannel(f.Channel)); err != nil {
		c.refuse(&s.party, f.ID, err)
	} else if r := c.newRequest(&s.party, f.ID); r != nil {
		r.queue, r.max = c.queue(f.Channel), min(max(f.Max, 1), wire.MaxPasses)
		r.queue.waiters.Push(&r.node, r)
	}
}

// serve hands a channel's passes to its waiters, and forgets it if it is unused.
func (c *Core) serve(q *queue) {
	if q.crew != nil {
		c.assign(q.crew)
		return
	}
	if q.givenUp > 0 {
		c.config.Log.Warn("giving up passes that no consumer finished", "channel", q.name,
			"passes", q.givenUp, "deliveries", channel.MaxDeliveries, "last_consumer", q.lastConsumer)
		q.givenUp = 0
	}
	for q.Waiting() > 0 && q.waiters.Len() > 0 {
		c.answerRecv(q.waiters.Front().Value)
	}
	if q.Waiting() == 0 && q.Out() == 0 && q.waiters.Len() == 0 && c.queues[q.name] == q {
		c.store.CloseHolder(q.holder, nil)
		delete(c.queues, q.name)
	}
}

func (c *Core) answerRecv(r *request) {
	// One more pass of the largest description must still fit the frame.
	room := (wire.MaxFrame - wire.MaxDescription) / 2
	var refusal error
	for room > 0 && len(c.scratch.deliveries) < r.max && r.queue.Waiting() > 0 {
		if refusal = c.admitClaim(r.party, claimOf(r.queue.Front().Value.pass)); refusal != nil {
			break
		}
		e := r.queue.Take().Value
		d, described := c.deliver(r.party, c.hold(r.party.holder, e.grip))
		d.entry, d.request, described.Redelivered = e, r.id, e.Redelivered()
		c.recount(e.from)
		c.scratch.deliveries = append(c.scratch.deliveries, described)
		if c.countDelivery(e.pass); e.job != nil {
			c.began(e.job, r.party.name)
		}
		if c.latencies.Queue.Observe(c.now.Sub(e.since), 1); described.Redelivered {
			c.delivered.again++
		}
		room -= e.pass.layout.DescriptionSize(e.pass.metadata)
	}
	if len(c.scratch.deliveries) == 0 {
		c.refuse(r.party, r.id, refusal)
	} else {
		c.tell(r.party, &wire.Deliver{ID: r.id, Passes: c.scratch.deliveries})
	}
	c.scratch.resetFrame()
	c.endRequest(r)
}

func (c *Core) end(s *Session, f *wire.End) error {
	if f.Verdict < wire.Finish || f.Verdict > wire.Abandon {
		return wire.Errorf(wire.Invalid, "unknown verdict %d", f.Verdict)
	}
	if d := s.deliveries[f.Delivery]; d != nil {
		if f.Release {
			c.release(d.grip, nil)
		}
		c.endDelivery(d, f.Verdict, f.Reason)
	}
	return nil
}

func (c *Core) endDelivery(d *delivery, verdict wire.Verdict, reason string) {
	e := d.entry
	d.entry = nil
	c.forgetIfSpent(d)
	switch {
	case e == nil:
	case verdict == wire.Finish:
		c.finish(e, wire.Error{})
	case verdict == wire.Fail:
		c.finish(e, wire.Errorf(wire.Rejected, "%s failed the pass: %s", d.party.name, clip(reason)))
	case e.doom.Code != "":
		c.finish(e, e.doom)
	case e.job != nil && verdict == wire.Abandon: // its owner counts the attempts
		c.finish(e, wire.Errorf(wire.Lost, "%s did not finish it", d.party.name))
	case e.queue.PutBack(&e.Entry, verdict == wire.Abandon):
		c.agenda.queues.add(e.queue)
		if e.job != nil {
			c.requeued(e.job)
		}
	default:
		e.queue.givenUp++
		e.queue.lastConsumer = d.party.name
		c.finish(e, wire.Errorf(wire.Rejected, "the pass was delivered %d times and never finished, last to %s", channel.MaxDeliveries, d.party.name))
	}
}

func clip(text string) string { return wire.Clip(text, wire.MaxReason) }

// withdraw fails a pass that waits in its channel. One that a consumer has is
// left alone, and fails only if it comes back.
func (c *Core) withdraw(e *entry, why wire.Error) {
	if e.Waiting() {
		c.finish(e, why)
	} else if e.doom.Code == "" {
		e.doom = why
	}
}

// finish takes a pass out of its channel, and tells its sender.
func (c *Core) finish(e *entry, failure wire.Error) {
	if e.job != nil {
		c.consumed(e.job, failure)
		return
	}
	c.removeLoad(e)
	c.dequeue(e)
	if e.route != nil {
		c.settle(e.route, failure)
		return
	}
	c.guests--
	c.weight -= e.pass.weight()
	e.from.weight -= e.pass.weight()
	delete(e.from.entries, e.shipment)
	c.recount(e.from)
	c.tell(&e.from.party, &wire.Shipped{Shipment: e.shipment, Step: wire.Done, Error: failure})
}

func (c *Core) dequeue(e *entry) {
	stop(e.timer)
	e.queue.Remove(&e.Entry)
	c.agenda.queues.add(e.queue)
	e.queue = nil
	c.release(e.grip, nil)
}

func (c *Core) purge(name string) (count int) {
	why := wire.Errorf(wire.Purged, "channel %s/%s was purged", c.config.Name, name)
	count = c.purgeArrivals(name, why)
	if q := c.queues[name]; q != nil {
		for e := range q.All() {
			c.finish(e.Value, why)
			count++
		}
	}
	return count
}

package core

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core/channel"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Channels are the queues of this worker.
type Channels struct {
	c      *Core
	byName map[string]*Channel
	guards []prefixGuard
}

// Channel exists while it has a pass or a waiting consumer.
type Channel struct {
	Listed
	c       *Core
	name    string
	holder  bookkeeping.Holder
	queue   channel.Queue[*Entry]
	waiters fifo.List[*recv]
	load    load           // from all its senders
	warned  map[*Peer]bool // those that have been told that it is crowded

	// Passes that were given up since it was last served, and the consumer that had the last.
	givenUp      int
	lastConsumer string
}

// Entry is a pass in a channel. It holds the whole pass until it is finished.
type Entry struct {
	// Traceparent, unless empty, is what the consumer sees in place of the pass's own.
	Traceparent string

	place   channel.Entry[*Entry]
	held    Hold
	channel *Channel
	owner   EntryOwner
	since   time.Time
	timer   *time.Timer
	doom    wire.Error // why it must fail if its consumer gives it back
	removed bool
}

// recv is a consumer's wait.
type recv struct {
	Wait
	node fifo.Node[*recv]
	most int
}

func (cs *Channels) open(name string) *Channel {
	ch := cs.byName[name]
	if ch == nil {
		ch = &Channel{c: cs.c, name: name, holder: cs.c.Holds.Store.NewHolder("channel " + name)}
		cs.byName[name] = ch
	}
	cs.c.ready.channels.Add(ch)
	return ch
}

// toChannel is the Destination of a pass for a channel of this worker.
func toChannel(r *Route) {
	channels, name := &r.leg.send.c.Channels, r.to.Lane.Name
	var owner EntryOwner = routeOwner{r}
	err := channels.admit(name)
	if err == nil {
		owner, err = channels.guardOf(name).AdmitPass(name, nil, r.pass.Pass, owner)
	}
	if err != nil {
		r.Settle(wire.AsError(err))
		return
	}
	e := channels.Enqueue(name, r.TakeTensors(), r.TTL(), owner)
	e.addLoad(nil)
	r.OnCancel = e.Withdraw
	r.Accept()
}

// routeOwner is the EntryOwner of a pass that a client of this worker has sent.
type routeOwner struct{ route *Route }

func (routeOwner) Delivered(*Endpoint)                 {}
func (routeOwner) Returned(*Endpoint, bool) wire.Error { return wire.Error{} }

func (o routeOwner) Finished(e *Entry, failure wire.Error) {
	e.removeLoad()
	o.route.Settle(failure)
}

// Enqueue puts a pass at the end of a channel, which takes over the hold. A ttl of zero never ends.
func (cs *Channels) Enqueue(name string, held Hold, ttl time.Duration, owner EntryOwner) *Entry {
	ch := cs.open(name)
	cs.c.Holds.Store.Transfer(held.ID, ch.holder)
	e := &Entry{held: held, channel: ch, owner: owner, since: cs.c.Now}
	e.place.Bytes = held.Pass.Layout.Bytes
	ch.queue.Push(&e.place, e)
	if ttl > 0 {
		e.timer = cs.c.After(ttl, func() {
			e.Withdraw(wire.Errorf(wire.Expired, "no consumer took the pass within its ttl of %v", ttl))
		})
	}
	return e
}

func (cs *Channels) recv(s *Session, f *wire.Recv) {
	err := cmp.Or(wire.CheckName("channel", f.Channel), s.admitCall(), cs.admit(f.Channel),
		cs.guardOf(f.Channel).AdmitConsumer(f.Channel))
	if err != nil {
		s.Reply(f.ID, err)
		return
	}
	r := &recv{most: min(max(f.Max, 1), wire.MaxPasses)}
	if s.BeginWait(&r.Wait, f.ID) {
		r.channel = cs.open(f.Channel)
		r.channel.waiters.Push(&r.node, r)
		r.OnCancel, r.OnEnd = r.channel.nothingCame, r.leave
	}
}

func (r *recv) leave() {
	r.node.Remove()
	r.channel.c.ready.channels.Add(r.channel)
}

// nothingCame also names the channel that was probably meant, if an address was given for its name.
func (ch *Channel) nothingCame() wire.Error {
	why := wire.Errorf(wire.Cancelled, "no pass came to channel %s/%s", ch.c.Name, ch.name)
	switch worker, name, _ := strings.Cut(ch.name, "/"); {
	case name == "":
	case worker == ch.c.Name:
		why.Message += fmt.Sprintf("%schannel %q?", didYouMean, name)
	case ch.c.Peers.byName[worker] != nil || ch.c.OnThisHost(worker):
		why.Message += fmt.Sprintf("%schannel %q, on a client of worker %q?", didYouMean, name, worker)
	}
	return why
}

// serve hands a channel's passes to its waiting consumers, and forgets the channel if it is unused.
func (ch *Channel) serve() {
	c := ch.c
	if ch.givenUp > 0 {
		c.Log.Warn("giving up passes that no consumer finished", "channel", ch.name,
			"passes", ch.givenUp, "deliveries", channel.MaxDeliveries, "last_consumer", ch.lastConsumer)
		ch.givenUp = 0
	}
	for ch.queue.Waiting() > 0 && ch.waiters.Len() > 0 {
		ch.answer(ch.waiters.Front().Value)
	}
	if ch.queue.Waiting() == 0 && !ch.hasConsumer() && c.Channels.byName[ch.name] == ch {
		c.Holds.Store.CloseHolder(ch.holder, nil)
		delete(c.Channels.byName, ch.name)
	}
}

func (ch *Channel) hasConsumer() bool { return ch.waiters.Len() > 0 || ch.queue.Out() > 0 }

func (ch *Channel) answer(r *recv) {
	c, to := ch.c, r.From
	// One more pass of the largest description must still fit the frame.
	room := (wire.MaxFrame - wire.MaxDescription) / 2
	passes := c.scratch.deliveries[:0]
	var refusal error
	for room > 0 && len(passes) < r.most && ch.queue.Waiting() > 0 {
		pass := ch.queue.Front().Value.held.Pass
		refusal = to.Admit(pass.Claim())
		if refusal != nil {
			break
		}
		e := ch.queue.Take().Value
		described := to.Deliver(r.ID, e.held)
		described.Redelivered = e.place.Redelivered()
		described.Traceparent = cmp.Or(e.Traceparent, pass.Traceparent)
		to.deliveries[described.ID].entry = e
		passes = append(passes, described)
		room -= pass.Layout.DescriptionSize(pass.Metadata)

		e.owner.Delivered(to)
		c.totals.Latencies.Queue.Observe(c.Now.Sub(e.since), 1)
		if described.Redelivered {
			c.totals.Redeliveries++
		}
	}
	if len(passes) == 0 {
		r.Fail(refusal)
		return
	}
	r.End()
	to.Tell(&wire.Deliver{ID: r.ID, Passes: passes})
	clear(passes)
	c.scratch.deliveries = passes
	c.scratch.reset()
}

// end takes the verdict of the consumer that has the pass.
func (e *Entry) end(by *Endpoint, verdict wire.Verdict, reason string) {
	switch {
	case e.removed:
	case verdict == wire.Finish:
		e.finish(wire.Error{})
	case verdict == wire.Fail:
		e.finish(wire.Errorf(wire.Rejected, "%s failed the pass: %s", by.Name, Clip(reason)))
	case e.doom.Code != "":
		e.finish(e.doom)
	default:
		e.putBack(by, verdict == wire.Abandon)
	}
}

func (e *Entry) putBack(by *Endpoint, abandoned bool) {
	ch := e.channel
	if why := e.owner.Returned(by, abandoned); why.Code != "" {
		e.finish(why)
		return
	}
	if ch.queue.PutBack(&e.place, abandoned) {
		ch.c.ready.channels.Add(ch)
		return
	}
	ch.givenUp++
	ch.lastConsumer = by.Name
	e.finish(wire.Errorf(wire.Rejected,
		"the pass was delivered %d times and never finished, last to %s", channel.MaxDeliveries, by.Name))
}

// Withdraw fails a pass that waits in its channel. One that a consumer has is
// left alone, and fails only if it comes back.
func (e *Entry) Withdraw(why wire.Error) {
	if e.place.Waiting() {
		e.finish(why)
	} else if e.doom.Code == "" {
		e.doom = why
	}
}

func (e *Entry) finish(failure wire.Error) {
	e.Remove()
	e.owner.Finished(e, failure)
}

// Remove takes a pass out of its channel, unless it has left, and does not tell its owner.
func (e *Entry) Remove() {
	if e.removed {
		return
	}
	ch := e.channel
	e.removed = true
	Stop(e.timer)
	ch.queue.Remove(&e.place)
	ch.c.ready.channels.Add(ch)
	ch.c.Holds.Release(e.held)
}

func (ch *Channel) failWaiting(why wire.Error) (count int) {
	for place := range ch.queue.All() {
		place.Value.finish(why)
		count++
	}
	return count
}

func (cs *Channels) purge(name string) (count int) {
	why := wire.Errorf(wire.Purged, "channel %s/%s was purged", cs.c.Name, name)
	for _, p := range cs.c.Peers.byName {
		if p.Remote != nil {
			count += p.Remote.Purge(name, why)
		}
	}
	if ch := cs.byName[name]; ch != nil {
		count += ch.failWaiting(why)
	}
	return count
}

// WithConsumers lists up to most of the channels that have a consumer.
func (cs *Channels) WithConsumers(most int) (names []string) {
	for name, ch := range cs.byName {
		if ch.hasConsumer() && len(names) < most && cs.CheckUnreserved(name) == nil {
			names = append(names, name)
		}
	}
	return names
}

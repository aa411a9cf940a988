package core

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Status describes what the core keeps: all but the process and the device.
func (c *Core) Status() wire.Status {
	c.lock()
	defer c.unlock()
	stats := c.arena.Stats()
	status := wire.Status{
		Arena: wire.ArenaStatus{
			LimitBytes:       stats.Limit,
			CapacityBytes:    stats.Capacity,
			UsedBytes:        stats.Used - c.lent,
			LentBytes:        c.lent,
			LargestFreeBytes: stats.LargestFree,
			SpilledBytes:     stats.Spilled,
			Segments:         stats.Segments,
		},
		Tensors:         c.store.Len(),
		PassesStaged:    c.passesStaged,
		BytesStaged:     c.bytesStaged,
		PassesDelivered: c.delivered.passes,
		BytesDelivered:  c.delivered.bytes,
		Redeliveries:    c.delivered.again,
		BytesPulled:     c.remote.bytes,
		LinksLost:       c.remote.linksLost,
		Latencies:       c.latencies,
		Peers:           []string{},
		Holders:         c.holders(false),
		Channels:        c.channels(),
		Keys:            []wire.KeyStatus{},
		Graphs:          c.graphStatus(),
		Jobs:            c.jobsStatus(),
		Cache:           c.cacheStatus(),
		WaitingSends:    c.waitingToLand(),
	}
	for s := range c.sessions {
		if status.WaitingSends += s.blocked; !s.embedded {
			status.Clients++
		}
		for _, note := range s.notes {
			status.Warnings = append(status.Warnings, s.name+": "+note)
		}
	}
	slices.Sort(status.Warnings)
	for _, name := range slices.Sorted(maps.Keys(c.peers)) {
		if c.peers[name].up {
			status.Peers = append(status.Peers, name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.keys)) {
		if k := c.keys[name]; k.route != nil {
			layout := k.grip.pass.layout
			status.Keys = append(status.Keys, wire.KeyStatus{Name: name, Tensors: len(layout.Tensors), Bytes: layout.Bytes, AgeSeconds: c.age(k.since)})
		}
	}
	return status
}

func (c *Core) age(since time.Time) float64 { return c.now.Sub(since).Seconds() }

// holders lists who keeps space from being free, most bytes first.
func (c *Core) holders(withLeases bool) []wire.HolderStatus {
	holders := []wire.HolderStatus{}
	for _, u := range c.store.Usage() {
		holders = append(holders, wire.HolderStatus{Name: u.Name, Tensors: u.Tensors, Bytes: u.Bytes, AgeSeconds: c.age(u.Since)})
	}
	for s := range c.sessions {
		reserved := wire.HolderStatus{Name: s.name + ", reserved"}
		for _, send := range s.sends {
			if send.placed && !send.kept {
				reserved.Tensors += len(send.space.items)
				reserved.Bytes += arena.Span(send.space.items)
				reserved.AgeSeconds = max(reserved.AgeSeconds, c.age(send.since))
			}
		}
		if reserved.Tensors > 0 {
			holders = append(holders, reserved)
		}
		for _, l := range s.leases {
			if withLeases {
				holders = append(holders, wire.HolderStatus{Name: s.name + ", lent", Bytes: l.end - l.next, AgeSeconds: c.age(l.since)})
			}
		}
	}
	slices.SortFunc(holders, func(a, b wire.HolderStatus) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), strings.Compare(a.Name, b.Name))
	})
	return holders
}

func (c *Core) channels() []wire.ChannelStatus {
	consumers := make(map[*queue]int)
	for s := range c.sessions {
		used := make(map[*queue]bool)
		for _, r := range s.requests {
			used[r.queue] = true
		}
		for _, d := range s.deliveries {
			if d.entry != nil {
				used[d.entry.queue] = true
			}
		}
		for q := range used {
			consumers[q]++
		}
	}
	channels := []wire.ChannelStatus{}
	for _, name := range slices.Sorted(maps.Keys(c.queues)) {
		q := c.queues[name]
		status := wire.ChannelStatus{Name: name, Depth: q.Waiting(), Unfinished: q.Out(), Consumers: consumers[q]}
		for e := range q.All() {
			status.Bytes += e.Value.pass.layout.Bytes
			status.OldestAgeSeconds = max(status.OldestAgeSeconds, c.age(e.Value.since))
		}
		channels = append(channels, status)
	}
	return channels
}

// explain says what a send is waiting for.
func (c *Core) explain(s *send) wire.Error {
	if s.session.silent || s.session.leaving {
		return wire.Errorf(wire.Closed, "the client closed before the pass was accepted")
	}
	if s.held {
		return wire.Errorf(wire.Full, "worker %q holds new passes back while it drains for a reload", c.config.Name)
	}
	for _, l := range s.legs {
		switch {
		case !l.inLane.Listed():
		case l.ticket.Waiting() && l.gate.Weight()+l.ticket.Weight > l.gate.WeightLimit:
			return wire.Errorf(wire.Full, "channel %s is at its limit: the descriptions of %d unfinished passes take %s of %s, and those of this send %s; %s",
				l.to.Address, l.gate.Passes(), units.Size(l.gate.Weight()), units.Size(l.gate.WeightLimit), units.Size(l.ticket.Weight), c.topHolders())
		case l.ticket.Waiting():
			return wire.Errorf(wire.Full, "channel %s is at its limit: %d unfinished passes take %s of %s, and this send has %s; %s",
				l.to.Address, l.gate.Passes(), units.Size(l.gate.Bytes()), units.Size(l.gate.Limit), units.Size(l.ticket.Bytes), c.topHolders())
		case s.state == ordering && l.inLane.Prev() != nil && l.inLane.Prev().Value.send.state < writing:
			return wire.Errorf(wire.Full, "an earlier send to %s is waiting for room; %s", l.to.Address, c.topHolders())
		case s.state == staged && l.peer != nil && !l.peer.up:
			return wire.Errorf(wire.Cancelled, "worker %q has not answered", l.peer.worker)
		case s.state == staged:
			return wire.Errorf(wire.Cancelled, "an earlier send to %s is still being written", l.to.Address)
		}
	}
	if s.state != reserving {
		return wire.Errorf(wire.Cancelled, "the send was given up before its bytes were staged")
	}
	return c.noRoom(s.space)
}

func (c *Core) noRoom(sp *space) wire.Error {
	stats := c.arena.Stats()
	return wire.Errorf(wire.Full, "the arena of worker %q has no room for %s: %s of %s are in use, and the largest free run is %s; %s",
		c.config.Name, units.Size(arena.Span(sp.items)), units.Size(stats.Used), units.Size(stats.Limit), units.Size(stats.LargestFree), c.topHolders())
}

// topHolders names those who hold most. Listing them walks every hold, so when
// there are many, sends that fail together share one answer.
func (c *Core) topHolders() string {
	const shown, many, fresh = 5, 4096, 100 * time.Millisecond
	if c.store.Len()+len(c.keys)+c.unfinished+c.guests+len(c.sessions) > many && c.now.Sub(c.scratch.holdersAt) < fresh {
		return c.scratch.holders
	}
	holders := c.holders(true)
	var parts []string
	for _, h := range holders[:min(len(holders), shown)] {
		parts = append(parts, fmt.Sprintf("%s has held %s for %.1fs", h.Name, units.Size(h.Bytes), h.AgeSeconds))
	}
	if len(holders) > shown {
		parts = append(parts, fmt.Sprintf("%d others hold less", len(holders)-shown))
	}
	c.scratch.holders, c.scratch.holdersAt = cmp.Or(strings.Join(parts, "; "), "nobody holds anything"), c.now
	return c.scratch.holders
}

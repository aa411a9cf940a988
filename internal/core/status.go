package core

import (
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Status describes what the core keeps: all but the process and the device. It
// takes the lock in turns, so the parts of a large state are of different moments.
func (c *Core) Status() wire.Status {
	c.lock()
	status := c.summary()
	status.WaitingSends = c.waitingToLand()
	c.describeParties(&status)
	status.Holders = c.holderStatus()
	status.Channels = c.channelStatus()
	status.Keys = c.keyStatus()
	c.unlock()

	slices.Sort(status.Warnings)
	slices.Sort(status.Peers)
	slices.SortFunc(status.Holders, byBytesHeld)
	slices.SortFunc(status.Channels, func(a, b wire.ChannelStatus) int { return strings.Compare(a.Name, b.Name) })
	slices.SortFunc(status.Keys, func(a, b wire.KeyStatus) int { return strings.Compare(a.Name, b.Name) })
	return status
}

func (c *Core) summary() wire.Status {
	stats := c.arena.Stats()
	return wire.Status{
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
		Graphs:          c.graphStatus(),
		Jobs:            c.jobsStatus(),
		Cache:           c.cacheStatus(),
	}
}

func (c *Core) describeParties(status *wire.Status) {
	for name, p := range c.peers {
		if p.up {
			status.Peers = append(status.Peers, name)
		}
	}
	step := c.inTurns()
	for s := range c.sessions {
		status.WaitingSends += s.blocked
		if !s.embedded {
			status.Clients++
		}
		for _, note := range s.notes {
			status.Warnings = append(status.Warnings, s.name+": "+note)
		}
		step()
	}
}

func (c *Core) age(since time.Time) float64 { return c.now.Sub(since).Seconds() }

func (c *Core) holderStatus() []wire.HolderStatus {
	holders := makeList[wire.HolderStatus](c, len(c.keys)+len(c.queues)+len(c.sessions)+len(c.links))
	peers := c.peersByHolder()
	for h := range c.holders(scope{inTurns: true}) {
		if peers[h.id] != nil {
			h.OnPeer = c.heldOn(peers[h.id])
		}
		holders = append(holders, h.HolderStatus)
	}
	return holders
}

func (c *Core) keyStatus() []wire.KeyStatus {
	keys := makeList[wire.KeyStatus](c, len(c.keys))
	step := c.inTurns()
	for name, k := range c.keys {
		if k.route != nil {
			layout := k.grip.pass.layout
			keys = append(keys, wire.KeyStatus{
				Name: name, Tensors: len(layout.Tensors), Bytes: layout.Bytes, AgeSeconds: c.age(k.since),
			})
		}
		step()
	}
	return keys
}

func (c *Core) channelStatus() []wire.ChannelStatus {
	consumers := c.countConsumers()
	channels := makeList[wire.ChannelStatus](c, len(c.queues))
	step := c.inTurns()
	for name, q := range c.queues {
		status := wire.ChannelStatus{
			Name: name, Depth: q.Waiting(), Bytes: q.WaitingBytes(), Unfinished: q.Out(), Consumers: consumers[q],
		}
		if q.Waiting() > 0 {
			status.OldestAgeSeconds = c.age(q.Front().Value.since)
		}
		channels = append(channels, status)
		step()
	}
	return channels
}

// countConsumers counts, for each channel, the clients that wait on it or have one of its passes.
func (c *Core) countConsumers() map[*queue]int {
	consumers := make(map[*queue]int)
	last := make(map[*queue]*Session)
	count := func(q *queue, s *Session) {
		if last[q] != s {
			last[q] = s
			consumers[q]++
		}
	}
	step := c.inTurns()
	for s := range c.sessions {
		for _, r := range s.requests {
			count(r.queue, s)
			step()
		}
		for _, d := range s.deliveries {
			if d.entry != nil {
				count(d.entry.queue, s)
			}
			step()
		}
	}
	return consumers
}

package core

import (
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Status describes what the core and its features keep: all but the process and the device.
// It takes the lock in turns, so the parts of a large state are of different moments.
func (c *Core) Status() (status wire.Status) {
	c.Do(func() {
		status = c.totals
		status.Arena = c.Memory.status()
		status.Tensors = c.Holds.Store.Len()
		for _, f := range c.features {
			f.Describe(&status)
		}
		c.describeEndpoints(&status)
		status.Holders = c.Holders.status()
		status.Channels = c.Channels.status()
		status.Keys = c.Keys.status()
	})
	slices.Sort(status.Warnings)
	slices.Sort(status.Peers)
	slices.SortFunc(status.Holders, byBytesHeld)
	slices.SortFunc(status.Channels, func(a, b wire.ChannelStatus) int { return strings.Compare(a.Name, b.Name) })
	slices.SortFunc(status.Keys, func(a, b wire.KeyStatus) int { return strings.Compare(a.Name, b.Name) })
	return status
}

// Beat returns what a heartbeat says: whether the worker drains, and what its arena can still take.
func (c *Core) Beat() (draining bool, free int64) {
	c.Do(func() { draining, free = c.Refusal.Code != "", c.Memory.Limit-c.Memory.Used() })
	return draining, free
}

func (c *Core) age(since time.Time) float64 { return c.Now.Sub(since).Seconds() }

// makeList returns an empty list with room for n items. A long one is made without the lock.
func makeList[T any](c *Core, n int) (list []T) {
	if n <= turnLength {
		return make([]T, 0, n)
	}
	c.withoutLock(func() { list = make([]T, 0, n+turnLength) })
	return list
}

func (m *Memory) status() wire.ArenaStatus {
	stats := m.arena.Stats()
	return wire.ArenaStatus{
		LimitBytes:       stats.Limit,
		CapacityBytes:    stats.Capacity,
		UsedBytes:        stats.Used - m.lent,
		LentBytes:        m.lent,
		LargestFreeBytes: stats.LargestFree,
		SpilledBytes:     stats.Spilled,
		Segments:         stats.Segments,
	}
}

func (c *Core) describeEndpoints(status *wire.Status) {
	status.Peers = []string{}
	for p := range c.Peers.Linked() {
		status.Peers = append(status.Peers, p.Worker)
	}
	step := c.InTurns()
	for s := range c.sessions {
		status.WaitingSends += s.blocked
		if !s.embedded {
			status.Clients++
		}
		for _, note := range s.notes {
			status.Warnings = append(status.Warnings, s.Name+": "+note)
		}
		step()
	}
}

func (hs *Holders) status() []wire.HolderStatus {
	c := hs.c
	most := len(c.Keys.byName) + len(c.Channels.byName) + len(c.sessions) + len(c.Peers.byLink)
	holders := makeList[wire.HolderStatus](c, most)
	peers := hs.peersThatNamed()
	for h := range hs.all(scope{inTurns: true}) {
		if p := peers[h.id]; p != nil {
			h.OnPeer = p.namedHolders()
		}
		holders = append(holders, h.HolderStatus)
	}
	return holders
}

func (ks *Keys) status() []wire.KeyStatus {
	keys := makeList[wire.KeyStatus](ks.c, len(ks.byName))
	step := ks.c.InTurns()
	for name, k := range ks.byName {
		if k.route != nil {
			layout := k.held.Pass.Layout
			keys = append(keys, wire.KeyStatus{
				Name: name, Tensors: len(layout.Tensors), Bytes: layout.Bytes, AgeSeconds: ks.c.age(k.since),
			})
		}
		step()
	}
	return keys
}

func (cs *Channels) status() []wire.ChannelStatus {
	consumers := cs.countConsumers()
	channels := makeList[wire.ChannelStatus](cs.c, len(cs.byName))
	step := cs.c.InTurns()
	for name, ch := range cs.byName {
		q := &ch.queue
		status := wire.ChannelStatus{
			Name: name, Depth: q.Waiting(), Bytes: q.WaitingBytes(), Unfinished: q.Out(), Consumers: consumers[ch],
		}
		if q.Waiting() > 0 {
			status.OldestAgeSeconds = cs.c.age(q.Front().Value.since)
		}
		channels = append(channels, status)
		step()
	}
	return channels
}

// countConsumers counts, for each channel, the clients that wait on it or have one of its passes.
func (cs *Channels) countConsumers() map[*Channel]int {
	consumers := make(map[*Channel]int)
	last := make(map[*Channel]*Session)
	count := func(ch *Channel, s *Session) {
		if last[ch] != s {
			last[ch] = s
			consumers[ch]++
		}
	}
	step := cs.c.InTurns()
	for s := range cs.c.sessions {
		for _, w := range s.waits {
			count(w.channel, s)
			step()
		}
		for _, d := range s.deliveries {
			if d.entry != nil {
				count(d.entry.channel, s)
			}
			step()
		}
	}
	return consumers
}

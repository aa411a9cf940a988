package core

import (
	"maps"

	"github.com/tensorferry/tensorferry/internal/core/channel"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Gates hold back this worker's senders to channels, here and on peers.
//
// A gate counts what one worker has sent, so several workers together can take a channel past
// the same limits. The channel is then crowded: its worker closes its own gate, and has its
// peers close theirs. What they had sent before they knew is taken all the same. That excess
// does not count towards the worker's limits, so one slow channel never fails another's passes.
type Gates struct {
	c       *Core
	byLane  map[Lane]*gate
	byShare map[string]map[*gate]struct{}
	closed  map[Lane]bool // of crowded channels
}

type gate struct {
	Listed
	channel.Gate[*leg]
	gates *Gates
	lane  Lane
	share string
}

// InUse reports whether a lane has unfinished passes, or sends that wait at its gate.
func (gs *Gates) InUse(lane Lane) bool { return gs.byLane[lane] != nil }

// HoldsBack reports whether sends wait at a lane's gate.
func (gs *Gates) HoldsBack(lane Lane) bool { return gs.InUse(lane) && gs.byLane[lane].Crowded() }

// Sharing counts the lanes in use that divide a share.
func (gs *Gates) Sharing(share string) int { return len(gs.byShare[share]) }

func (gs *Gates) open(lane Lane, share string) *gate {
	if g := gs.byLane[lane]; g != nil {
		return g
	}
	g := &gate{gates: gs, lane: lane, share: share}
	gs.byLane[lane] = g
	if share == "" {
		g.setLimits()
		return g
	}
	if gs.byShare[share] == nil {
		gs.byShare[share] = make(map[*gate]struct{})
	}
	gs.byShare[share][g] = struct{}{}
	gs.divide(share)
	return g
}

func (gs *Gates) divide(share string) {
	for g := range gs.byShare[share] {
		g.setLimits()
	}
	if gs.Sharing(share) == 0 {
		delete(gs.byShare, share)
	}
}

func (g *gate) setLimits() {
	c := g.gates.c
	g.Limit, g.OverheadLimit = c.ChannelLimit, c.limits.channelOverhead()
	if g.share != "" {
		parts := int64(g.gates.Sharing(g.share))
		g.Limit = min(g.Limit, c.Memory.Limit/4/parts)
		g.OverheadLimit /= parts
	}
	c.ready.gates.Add(g)
}

// admit lets through the sends that may pass, and forgets the gate if it is unused.
func (g *gate) admit() {
	gs := g.gates
	for !gs.closed[g.lane] {
		t := g.Next()
		if t == nil {
			break
		}
		t.Value.send.atGates--
		t.Value.send.advance()
	}
	if g.Idle() && gs.byLane[g.lane] == g {
		delete(gs.byLane, g.lane)
		if g.share != "" {
			delete(gs.byShare[g.share], g)
			gs.divide(g.share)
		}
	}
}

// SetChannelLimit changes the limit, for the sends that wait at it too.
func (c *Core) SetChannelLimit(limit int64) {
	c.Do(func() {
		if limit == c.ChannelLimit {
			return
		}
		c.ChannelLimit = limit
		c.Events.Note(wire.KindNodeLaneCapacityChanged, events.Say("a channel's limit is now "+units.Size(limit)))
		for _, g := range c.Gates.byLane {
			g.setLimits()
		}
	})
}

func (gs *Gates) setClosed(address wire.Address, closed bool) {
	lane := Lane{Address: address}
	if closed {
		gs.closed[lane] = true
		return
	}
	delete(gs.closed, lane)
	if g := gs.byLane[lane]; g != nil {
		gs.c.ready.gates.Add(g)
	}
}

func (gs *Gates) handleCrowded(from *Peer, f *wire.Crowded) error {
	err := wire.CheckName("channel", f.Channel)
	if err == nil && (!f.Crowded || len(gs.closed) < maxChannels) {
		gs.setClosed(wire.Address{Worker: from.Worker, Name: f.Channel}, f.Crowded)
	}
	return err
}

// forgetPeer forgets what a lost peer said of its channels. No send waits for them any more.
func (gs *Gates) forgetPeer(p *Peer) {
	maps.DeleteFunc(gs.closed, func(lane Lane, _ bool) bool { return lane.Worker == p.Worker })
}

// addLoad counts a pass that has entered a channel. The peer that shipped it, if any, is told if that is crowded.
func (e *Entry) addLoad(from *Peer) {
	ch := e.channel
	ch.setLoad(ch.load.plus(e.held.Pass.load()))
	if from != nil && ch.warned != nil && !ch.warned[from] {
		ch.warned[from] = true
		from.Tell(&wire.Crowded{Channel: ch.name, Crowded: true})
	}
}

func (e *Entry) removeLoad() { e.channel.setLoad(e.channel.load.minus(e.held.Pass.load())) }

func (ch *Channel) setLoad(to load) {
	limits := &ch.c.limits
	before, now := limits.excessOf(ch.load), limits.excessOf(to)
	ch.load = to
	limits.excess = limits.excess.plus(now).minus(before)
	crowded := now != load{}
	if crowded == (before != load{}) {
		return
	}
	ch.c.Gates.setClosed(wire.Address{Worker: ch.c.Name, Name: ch.name}, crowded)
	for p := range ch.warned {
		p.Tell(&wire.Crowded{Channel: ch.name})
	}
	ch.warned = nil
	if crowded {
		ch.warned = make(map[*Peer]bool)
	}
}

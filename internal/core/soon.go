package core

import "github.com/tensorferry/tensorferry/internal/wire"

// Soon says that the copies of a pull are about to begin. It takes the lock.
func (c *Core) Soon(p *Pull) { c.Do(p.send.wakeConsumers) }

// wakeConsumers tells those who wait for a send's passes that its copy is about to end, so that they
// wake during the copy and not after it. It is only a hint, and nothing is lost if no pass follows.
func (s *send) wakeConsumers() {
	if s == nil || s.state != writing {
		return
	}
	for _, l := range s.legs {
		switch {
		case l.lane.Kind != "" || !l.inLane.Listed():
		case l.peer == nil:
			s.c.Channels.wakeConsumer(l.lane.Name)
		case l.peer.Up() && l.peer.Brief:
			l.peer.Tell(&wire.Soon{Channel: l.lane.Name})
		}
	}
}

func (cs *Channels) wakeConsumer(name string) {
	if ch := cs.byName[name]; ch != nil && ch.waiters.Len() > 0 {
		if next := ch.waiters.Front().Value.From; next.Brief {
			next.Tell(&wire.Soon{})
		}
	}
}

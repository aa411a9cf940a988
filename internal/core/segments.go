package core

import (
	"fmt"
	"iter"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// segmentKey names a segment of this worker, or of the peer source.
type segmentKey struct {
	source *Peer
	id     uint32
}

type access uint8

const (
	readable access = 1 << iota
	writable
)

func (c *Core) addSegment(segment *arena.Segment) error {
	c.config.Pin(segment)
	kind, summary := wire.KindResourceAllocationCompleted, "the arena grew by "+units.Size(segment.Size())
	if segment.Spilled {
		kind, summary = wire.KindDiagnosticFallbackApplied, "the arena is full, so a spill file takes up to "+units.Size(segment.Size())
	}
	c.config.Events.Note(kind, events.Say(summary, "segment", fmt.Sprint(segment.ID)))
	c.lock()
	defer c.unlock()
	c.segments[segment.ID] = segment
	return nil
}

func (c *Core) retireSegment(segment *arena.Segment) {
	c.lock()
	delete(c.segments, segment.ID)
	c.announceRetired(segmentKey{nil, segment.ID})
	c.unlock()
	c.config.Unpin(segment)
}

func (c *Core) announceRetired(key segmentKey) {
	for p := range c.parties() {
		if p.segments[key] != 0 {
			delete(p.segments, key)
			c.tell(p, &wire.Retire{Source: key.source.linkID(), ID: key.id})
		}
	}
}

func (c *Core) parties() iter.Seq[*party] {
	return func(yield func(*party) bool) {
		for s := range c.sessions {
			if !yield(&s.party) {
				return
			}
		}
		for _, p := range c.links {
			if !yield(&p.party) {
				return
			}
		}
	}
}

// share sends a party a segment's file, unless it has it. Segment zero, where
// empty tensors lie, needs none.
func (c *Core) share(p *party, key segmentKey, how access) {
	if key.id == 0 || p.embedded || p.far || p.segments[key]&how != 0 {
		return
	}
	p.segments[key] |= how
	frame := &wire.Segment{Source: key.source.linkID(), ID: key.id, Writable: how == writable}
	if key.source == nil {
		segment := c.segments[key.id]
		frame.Size = segment.Size()
		c.tellWithFile(p, frame, segment.File(frame.Writable))
	} else if segment, ok := key.source.borrowed[key.id]; ok {
		frame.Size = segment.size
		c.tellWithFile(p, frame, segment.file)
	}
}

// introduce sends a client the pipe of a peer whose bytes it is about to read.
func (c *Core) introduce(p *party, source *Peer) {
	if _, known := p.sources[source]; source != nil && !known {
		p.sources[source] = struct{}{}
		c.tellWithFile(p, &wire.Source{ID: source.link, Name: source.worker, Generation: source.generation}, source.pipe)
	}
}

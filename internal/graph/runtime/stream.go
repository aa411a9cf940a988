package runtime

import (
	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// stream is one request's stream. Where its chunks are cut depends only on its
// items, never on when they came, so a chunk can be looked at before it is consumed.
type stream struct {
	sent uint64 // at the producer: the number of the next item

	cursor
	items  []bookkeeping.Hold // from cursor.start on
	closed bool
	total  uint64
}

// cursor is how far a stream has been consumed.
type cursor struct {
	start   uint64 // the first item of the next chunk
	seen    uint64 // items that have been in a chunk
	flushed bool   // the rest has been given
}

// cut returns how the chunk at the cursor is cut.
func (c cursor) cut(policy *spec.Stream) spec.Cut {
	if c.seen == 0 {
		return policy.First
	}
	return policy.Rest
}

type chunk struct {
	from, to uint64
	overlap  uint32
	final    bool
	after    cursor
}

func (s *stream) received() uint64 { return s.start + uint64(len(s.items)) }

// peek returns the chunk at a cursor, if its items are there.
func (s *stream) peek(policy *spec.Stream, c cursor) (chunk, bool) {
	cut, have := c.cut(policy), s.received()
	ch := chunk{from: c.start, to: c.start + cut.Take, overlap: uint32(c.seen - c.start)}
	switch {
	case c.flushed:
		return chunk{from: c.start, to: c.start, after: c}, true
	case ch.to <= have:
		ch.after = cursor{start: c.start + cut.Advance, seen: ch.to}
	case s.closed && have >= s.total:
		ch.to, ch.final, ch.after = have, !policy.Endless, cursor{have, have, true}
	default:
		return chunk{}, false
	}
	return ch, true
}

// consume advances past the next chunk, and reports whether the stream has run dry.
func (r *request) consume(s *stream, policy *spec.Stream) (dry bool) {
	ch, _ := s.peek(policy, s.cursor)
	passed := s.items[:ch.after.start-s.start]
	r.rt.releaseAll(passed)
	if rest := s.items[len(passed):]; len(rest) <= len(passed)+int(policy.Rest.Take) {
		s.items = append(s.items[:0], rest...)
	} else {
		s.items = rest // a backlog is not moved for each chunk
	}
	if r.routing.ranks[policy.Stage.Index] == 0 {
		r.counts.add(counter{kind: itemsConsumed, index: uint64(policy.Index)}, ch.after.seen-s.seen)
	}
	s.cursor = ch.after
	return s.flushed && !policy.Endless
}

// handleItems takes a stream's next items, or its close.
func (r *request) handleItems(l *wire.Letter, hold bookkeeping.Hold) {
	policy, s := r.rt.graph.Streams[l.Index], &r.streams[l.Index]
	if l.Kind == wire.LetterClose {
		s.closed, s.total = true, l.Count
	}
	for first, count := 0, len(r.rt.store.IDs(hold)); first < count; {
		ids, end := r.rt.store.IDs(hold), first+1
		for end < count && r.rt.tensors.Origin(ids[end]).Continues {
			end++
		}
		s.items = append(s.items, r.hold(ids[first:end]))
		first = end
	}
	if len(r.parked) > 0 {
		r.markDirty()
	}
	if ws := &r.walks[policy.Consumer.Index]; ws.active {
		for i := range ws.nodes {
			if ws.nodes[i].node.NameID == policy.Reader {
				ws.nodes[i].checkReady()
			}
		}
	}
}

package events

import (
	"strconv"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const healthEvery = time.Second

// health is what the event system knows about itself, beyond the counts by class.
type health struct {
	synthesized, invalid, unreserved, cut uint64

	at   time.Time
	told losses
}

// losses is the counts that the event system reports when they grow.
type losses struct {
	coalesced, lost, rejected [classes]uint64
}

// reportHealth submits an event for each count that has grown, at most once a
// second, and reports whether something is left to say.
func (h *Hub) reportHealth(now time.Time) (unreported bool) {
	is, was := losses{h.in.coalesced, h.in.lost, h.out.rejected}, h.health.told
	if is == was || now.Sub(h.health.at) < healthEvery {
		return is != was
	}
	h.health.at, h.health.told = now, is
	if is.lost[state] > was.lost[state] || is.lost[diagnostic] > was.lost[diagnostic] {
		h.noteCounts(wire.KindEventsIngressPressure, "events came faster than they could be published", is.lost)
	}
	if is.lost != was.lost {
		h.noteCounts(wire.KindEventsDropped, "events were dropped or rejected", is.lost)
	}
	if is.coalesced[state] != was.coalesced[state] {
		h.noteCounts(wire.KindEventsCoalesced, "states were replaced by newer ones", is.coalesced)
	}
	if is.coalesced[progress] != was.coalesced[progress] {
		h.noteCounts(wire.KindEventsSampled, "progress was replaced by newer progress", is.coalesced)
	}
	if is.rejected != was.rejected {
		h.noteCounts(wire.KindEventsReducerError, "duplicates or falling progress were not published", is.rejected)
	}
	return false
}

func (h *Hub) noteCounts(kind wire.EventKind, summary string, counts [classes]uint64) {
	var subjects []string
	for c, count := range counts {
		if count > 0 {
			subjects = append(subjects, string(classNames[c]), strconv.FormatUint(count, 10))
		}
	}
	h.note(nil, kind, Say(summary, subjects...))
}

// Status publishes what is pending, but for progress, and returns the counts.
func (h *Hub) Status() wire.EventsStatus {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.flush()
	return h.status()
}

func (h *Hub) status() wire.EventsStatus {
	h.out.expire(time.Now())
	s := wire.EventsStatus{
		Cursor:    wire.Cursor{Instance: h.instance, Seq: h.out.last}.String(),
		Submitted: map[wire.Class]uint64{}, Published: map[wire.Class]uint64{},
		Coalesced: map[wire.Class]uint64{}, Lost: map[wire.Class]uint64{}, Terminals: map[string]uint64{},
		Synthesized: h.health.synthesized, Invalid: h.health.invalid, Unreserved: h.health.unreserved,
		SlotsUsed: h.roots.used + h.children.used, ReplayEvents: int(h.out.last + 1 - h.out.oldest),
		Subscribers: len(h.subscribers), SubscribersCut: h.health.cut,
	}
	for c, name := range classNames {
		s.Submitted[name], s.Coalesced[name] = h.in.submitted[c], h.in.coalesced[c]
		s.Published[name] = h.out.published[c]
		s.Lost[name] = h.in.lost[c] + h.out.rejected[c]
		s.ReducerRejected += h.out.rejected[c]
	}
	for kind := range wire.NumEventKinds {
		if count := h.out.terminals[kind]; count > 0 {
			s.Terminals[kind.String()] = count
			if kind.Info().Family() == "request" {
				s.PassesEnded += count
			}
		}
	}
	return s
}

package events

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	maxSubscribers = 32
	lagging        = 1024             // events behind
	writeTimeout   = 30 * time.Second // for one batch
)

// Sink writes events to a subscriber, and must return when ctx ends. It is first
// called with none, to accept the subscription, and then with none as a keepalive.
type Sink func(ctx context.Context, events []wire.Event) error

type subscriber struct {
	name    string
	records []record // taken from the window, and being written
	next    uint64   // the first event after those
	follows bool
	warned  bool
	wake    chan struct{}
	cut     context.CancelCauseFunc
}

// Stream serves a subscription until it is complete, which gives nil. The error
// is Full for a subscriber that was cut off, or one too many.
func (h *Hub) Stream(ctx context.Context, name string, request *wire.Subscribe, sink Sink) error {
	ctx, cut := context.WithCancelCause(ctx)
	defer cut(nil)
	s := &subscriber{name: name, wake: make(chan struct{}, 1), cut: cut}
	notices, err := h.subscribe(s, request)
	if err != nil {
		return err
	}
	defer h.unsubscribe(s)
	write := func(events []wire.Event) error {
		timer := time.AfterFunc(writeTimeout, func() {
			h.mu.Lock()
			defer h.mu.Unlock()
			h.cutOff(s, fmt.Sprint("read nothing for ", writeTimeout))
		})
		defer timer.Stop()
		err := sink(ctx, events)
		return cmp.Or(context.Cause(ctx), err)
	}
	err = write(nil)
	if err == nil && notices != nil {
		err = write(notices())
	}
	more := request.Follow
	for err == nil {
		for batch := range slices.Chunk(s.records, chunk) {
			if err := write(render(batch, h.instance)); err != nil {
				return err
			}
		}
		if !more {
			return context.Cause(ctx)
		}
		select {
		case <-s.wake:
		case <-time.After(wire.Keepalive):
			err = write(nil)
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
		more = h.read(s)
	}
	return err
}

// subscribe finds where a subscriber starts. After a gap it returns the notices,
// to be put into words outside the lock.
func (h *Hub) subscribe(s *subscriber, request *wire.Subscribe) (notices func() []wire.Event, err error) {
	var cursor wire.Cursor
	if request.Cursor != "" {
		cursor, err = wire.ParseCursor(request.Cursor)
		if err != nil {
			return nil, err
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.flush()
	h.out.expire(time.Now())
	ours, last := cursor.Instance == h.instance, h.out.last
	switch {
	case len(h.subscribers) >= maxSubscribers:
		return nil, wire.Errorf(wire.Full, "the worker has %d subscribers, which is the limit", maxSubscribers)
	case request.Cursor == "" && request.FromNow:
		s.next = last + 1
	case request.Cursor == "":
		s.next = h.out.oldest
	case ours && cursor.Seq > last:
		return nil, wire.Errorf(wire.Invalid, "cursor %s is in the future: the last event is number %d", cursor, last)
	case ours && cursor.Seq+1 >= h.out.oldest:
		s.next = cursor.Seq + 1
	default:
		s.next = last + 1
		gap, state, health := wire.Gap{After: request.Cursor}, h.out.snapshot(), h.status()
		if ours {
			gap.Missed = last - cursor.Seq
		}
		notices = func() []wire.Event {
			events := render([]record{
				streamNotice(wire.KindStreamGap, last, nil),
				streamNotice(wire.KindStreamSnapshot, last, nil),
				streamNotice(wire.KindStreamHealth, last, nil),
			}, h.instance)
			events[0].Gap, events[1].Snapshot, events[2].Health = &gap, state(h.instance), &health
			return events
		}
	}
	s.records = h.out.since(s.next, nil)
	s.next, s.follows = last+1, request.Follow
	h.subscribers[s] = struct{}{}
	s.wake <- struct{}{} // to find out whether the hub has closed
	return notices, nil
}

// streamNotice makes an event for one subscriber, which is not numbered but stands after the event seq.
func streamNotice(kind wire.EventKind, seq uint64, d *Detail) record {
	return record{occurrence: occurrence{kind, time.Now().UnixNano(), d}, seq: seq}
}

// read takes the events that are new to a subscriber, and reports whether more may come.
func (h *Hub) read(s *subscriber) (more bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s.records = s.records[:0]
	if s.next < h.out.oldest && h.closed {
		// It cannot resume from a worker that has stopped, so it gets what is left.
		missed := Say(fmt.Sprintf("%d events were missed as the worker stopped", h.out.oldest-s.next))
		s.records = append(s.records, streamNotice(wire.KindStreamGap, h.out.oldest-1, missed))
		s.next = h.out.oldest
	} else if s.next < h.out.oldest {
		h.cutOff(s, "fell out of the replay window")
		return false
	}
	s.records = h.out.since(s.next, s.records)
	s.next = h.out.last + 1
	return !h.closed || h.in.pending.Len() > 0
}

func (h *Hub) unsubscribe(s *subscriber) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.subscribers, s)
}

func (h *Hub) wakeSubscribers() {
	for s := range h.subscribers {
		switch behind := h.out.last + 1 - s.next; {
		case !s.follows || h.closed:
		case s.next < h.out.oldest:
			h.cutOff(s, fmt.Sprintf("fell more than %d events behind", replayEvents))
		case behind > lagging && !s.warned:
			s.warned = true
			summary := fmt.Sprintf("it is %d events behind", behind)
			h.note(nil, wire.KindEventsSubscriberLagging, Say(summary, "subscriber", s.name))
		}
		wait.Wake(s.wake)
	}
}

func (h *Hub) cutOff(s *subscriber, what string) {
	if _, live := h.subscribers[s]; live {
		delete(h.subscribers, s)
		h.health.cut++
		why := wire.Errorf(wire.Full, "the subscriber %s, and was cut off; resume from the last cursor", what)
		s.cut(why)
		h.note(nil, wire.KindEventsSubscriberDisconnected, Because(why, "subscriber", s.name))
	}
}

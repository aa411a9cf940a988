package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/tmaxmax/go-sse"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// The kinds of event in the stream of the log.
const (
	// RecordEvent has a state.Record.
	RecordEvent = "record"
	// StateEvent has a Status, in place of all the events up to its index.
	StateEvent = "state"
)

type eventsInput struct {
	After string `query:"after" pattern:"^[0-9]{1,19}$" doc:"Begin after this index, and not with the state."`
	Last  string `header:"Last-Event-ID" pattern:"^[0-9]{1,19}$" doc:"The same. It goes before the parameter."`
	Once  bool   `query:"once" doc:"End at the log's present end."`
}

func (s *Server) addEventRoutes() {
	addStream(s, route{
		id: "streamEvents", method: http.MethodGet, path: "/events", viewers: true,
		summary: "Follow the pool's log",
	}, eventsType, openEvents)
}

func openEvents(c *call, in *eventsInput) (func(), error) {
	stream := logStream{call: c, once: in.Once}
	if text := cmp.Or(in.Last, in.After); text == "" {
		stream.behind = true
	} else {
		stream.sent, _ = strconv.ParseUint(text, 10, 64)
	}
	if stream.sent > c.state.Index {
		return nil, wire.Errorf(wire.NotFound, "the pool's log ends at index %d, before %d", c.state.Index, stream.sent)
	}
	return func() { c.endStream(stream.run()) }, nil
}

// logStream reads the log from etcd at its caller's pace, so a slow caller costs no memory.
type logStream struct {
	*call
	once   bool
	sent   uint64 // the index of the last event
	behind bool   // the next event is the whole state
}

func (l *logStream) run() error {
	for l.Err() == nil {
		current, changed := l.server.pool.Current()
		var err error
		switch {
		case l.behind:
			err = l.sendState()
		case l.once && l.sent >= l.state.Index:
			return nil
		case l.sent < current.Index:
			err = l.sendRecords()
		default:
			err = l.await(changed)
		}
		if err != nil {
			return err
		}
	}
	return l.Err()
}

func (l *logStream) await(changed <-chan struct{}) error {
	if err := l.flush(); err != nil {
		return err
	}
	select {
	case <-changed:
	case <-l.Done():
	case <-time.After(keepAliveEvery):
		return l.keepAlive()
	}
	return nil
}

// latest returns the pool's state, unless the caller's token has ended in it. What was read
// before this call is therefore never from after a revocation.
func (l *logStream) latest(index uint64) (*state.State, error) {
	current, _ := l.server.pool.Current()
	if current.Index < index {
		if err := l.server.pool.Refresh(l); err != nil {
			return nil, err
		}
		current, _ = l.server.pool.Current()
	}
	return current, l.checkToken(current)
}

func (l *logStream) sendState() error {
	current, err := l.latest(l.sent + 1)
	if err != nil {
		return err
	}
	l.sent = current.Index
	l.behind = false
	return l.sendEvent(StateEvent, strconv.FormatUint(l.sent, 10), l.server.describe(current))
}

func (l *logStream) sendRecords() error {
	records, compacted, err := l.server.pool.Records(l, l.sent)
	if err != nil || compacted {
		l.behind = compacted
		return err
	} else if _, err := l.latest(records[len(records)-1].Index); err != nil {
		return err
	}
	for _, record := range records {
		l.sent = record.Index
		if err := l.sendEvent(RecordEvent, strconv.FormatUint(l.sent, 10), record.Public()); err != nil {
			return err
		}
	}
	return nil
}

// Events gives the log's events after an index to handle. With follow, it goes on past the
// log's present end, and resumes a stream that breaks off.
func (c *Client) Events(
	ctx context.Context, after uint64, follow bool, handle func(kind string, data json.RawMessage) error,
) error {
	query := url.Values{"once": {strconv.FormatBool(!follow)}, "after": {strconv.FormatUint(after, 10)}}
	for {
		err := readEvents(ctx, c, request{method: http.MethodGet, path: "/events", query: query},
			func(event sse.Event) error {
				query.Set("after", event.LastEventID)
				return handle(event.Type, json.RawMessage(event.Data))
			})
		if !follow || !errors.Is(err, wire.Unavailable) {
			return err
		} else if !wait.Sleep(ctx, resumeAfter) {
			return ctx.Err()
		}
	}
}

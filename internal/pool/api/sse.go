package api

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/tmaxmax/go-sse"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// keepAliveEvery is the longest that a stream of events says nothing.
	keepAliveEvery = 10 * time.Second
	// errorEvent is the last event of a stream that the server ends early. Its data is a problem.
	errorEvent = "error"

	maxEventBytes = 1 << 28
)

var errBrokeOff = wire.Errorf(wire.Unavailable, "the coordinator's stream broke off")

// sendEvent writes a server-sent event, without an id if that is empty. JSON has no line ends, so it takes one line.
func (c *call) sendEvent(kind, id string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	if id != "" {
		id = "id: " + id + "\n"
	}
	_, err = fmt.Fprintf(c.response, "%sevent: %s\ndata: %s\n\n", id, kind, data)
	return err
}

func (c *call) keepAlive() error {
	_, err := io.WriteString(c.response, ":\n\n")
	return err
}

func (c *call) flush() error { return http.NewResponseController(c.response).Flush() }

// endStream tells the caller why its stream ends, unless it is complete.
func (c *call) endStream(err error) {
	if err == nil {
		return
	} else if errors.Is(context.Cause(c), context.Canceled) {
		panic(http.ErrAbortHandler) // the coordinator is stopping, so its caller should resume the stream
	}
	_ = c.sendEvent(errorEvent, "", problemOf(c.explain(err)))
}

// readEvents gives each event of a stream to handle, until that fails or the stream ends.
func readEvents(ctx context.Context, c *Client, r request, handle func(sse.Event) error) error {
	response, err := c.send(ctx, r)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	for event, err := range sse.Read(response.Body, &sse.ReadConfig{MaxEventSize: maxEventBytes}) {
		var problem huma.ErrorModel
		if ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			return fmt.Errorf("%w: %w", errBrokeOff, err)
		} else if event.Type == errorEvent && json.Unmarshal([]byte(event.Data), &problem) == nil {
			return errorOf(&problem)
		} else if err := handle(event); err != nil {
			return err
		}
	}
	return nil
}

package client

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Event is a line of `tensorferry events --json`.
type Event = wire.Event

// Subscription says which events are wanted. The zero value asks for those that
// the worker remembers.
type Subscription struct {
	// Cursor resumes after the event that had it. If the events since are gone,
	// the stream opens with stream.gap, stream.snapshot and stream.health.
	Cursor string
	// Follow goes on with new events, until the worker stops.
	Follow bool
	// FromNow leaves out what is remembered, unless there is a Cursor.
	FromNow bool
}

// Events is Dialer.Events for the client's worker.
func (c *Client) Events(ctx context.Context, s Subscription) iter.Seq2[Event, error] {
	return c.dialer.Events(ctx, c.worker, s)
}

// Events yields a worker's events, on a connection of its own that works during
// boot too. An error is the last thing yielded. ErrFull says that the loop fell
// too far behind, and may resume from its last cursor.
func (d Dialer) Events(ctx context.Context, worker string, s Subscription) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		request := &wire.Subscribe{
			Version: wire.Version, Worker: worker, Cursor: s.Cursor, Follow: s.Follow, FromNow: s.FromNow,
		}
		conn, _, err := greet[*wire.Events](ctx, &d, worker, request)
		if err == nil {
			defer conn.Close()
			defer context.AfterFunc(ctx, conn.Close)()
			err = readEvents(ctx, conn, worker, func(e Event) bool { return yield(e, nil) })
		}
		if err != nil {
			yield(Event{}, err)
		}
	}
}

func readEvents(ctx context.Context, conn *sock.Conn, worker string, yield func(Event) bool) error {
	for {
		frame, files, err := conn.Read()
		sock.CloseFiles(files)
		if ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			return wire.Errorf(wire.Lost,
				"the events of worker %q broke off: it has died, or cut off a subscriber that did not read", worker)
		}
		switch f := frame.(type) {
		case *wire.Bye:
			return f.Error.Err()
		case *wire.Events:
			for line := range bytes.Lines(f.Lines) {
				var e Event
				if err := json.Unmarshal(line, &e); err != nil {
					return fmt.Errorf("an event of worker %q: %w", worker, err)
				}
				if !yield(e) {
					return nil
				}
			}
		}
	}
}

// Report is an event that an application emits. Only Kind is needed.
type Report struct {
	// Kind is of the families prefill, generation and kv, such as "generation.first_token".
	Kind string
	// Severity is "debug", "info", "warning" or "error", in place of the kind's own.
	Severity string
	// Subjects names what it is about: up to 8 entries, of 256 bytes in all.
	Subjects map[string]string
	// Summary has up to 512 bytes, and Reason, a code, up to 64.
	Summary, Reason string
	// Done and Total are the operation's progress.
	Done, Total uint64
}

// Emitted is what became of a Report: "accepted", "coalesced", "dropped",
// "rejected_capacity", "rejected_cancelled", "rejected_shutdown" or "terminal_failed".
type Emitted = wire.SubmitResult

// Operation is a piece of an application's work, such as one generation. It ends
// in exactly one terminal event: its own, or else operation.abandoned.
type Operation struct {
	c  *Client
	id uint64 // zero stands for no operation
}

// Begin opens an operation, and reserves the slot for its terminal event. It
// does not wait. Close the operation when the work is over.
func (c *Client) Begin() *Operation { return (&Operation{c: c}).Begin() }

// Begin opens a child of a root operation.
func (o *Operation) Begin() *Operation {
	child := &Operation{o.c, o.c.sender.NextID()}
	o.c.home.conn.Post(&wire.Begin{Operation: child.id, Parent: o.id})
	return child
}

// Emit submits a state event that belongs to no operation.
func (c *Client) Emit(ctx context.Context, r Report) (Emitted, error) {
	return (&Operation{c: c}).Emit(ctx, r)
}

// Emit submits an event. It waits for the worker's answer, but never for a subscriber.
func (o *Operation) Emit(ctx context.Context, r Report) (Emitted, error) {
	request := &wire.Emit{
		ID: o.c.sender.NextID(), Operation: o.id, Kind: r.Kind, Severity: wire.Severity(r.Severity),
		Summary: r.Summary, Reason: r.Reason, Done: r.Done, Total: r.Total,
	}
	for _, key := range slices.Sorted(maps.Keys(r.Subjects)) {
		request.Subjects = append(request.Subjects, wire.Subject{Key: key, Value: r.Subjects[key]})
	}
	if _, err := request.Check(); err != nil {
		return "", err
	}
	reply, err := o.c.ask(ctx, request.ID, request)
	if err != nil {
		return "", err
	}
	var answer wire.Submission
	err = json.Unmarshal(reply.Body, &answer)
	return answer.Result, err
}

// Close ends the operation. It may be called more than once.
func (o *Operation) Close() { o.c.home.conn.Post(&wire.Conclude{Operation: o.id}) }

// Cancel is Close for work that never began: if the operation has had no event
// and no child, nothing is emitted.
func (o *Operation) Cancel() { o.c.home.conn.Post(&wire.Conclude{Operation: o.id, Cancel: true}) }

// Package reload lets a worker's clients and peers have it read its configuration again.
package reload

import (
	"context"
	"encoding/json"
	"os"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxWaiting bounds the reloads that one endpoint may have waiting, since they take turns.
const maxWaiting = 16

// Func reads the configuration again. It blocks.
type Func func(ctx context.Context, drain bool, timeout time.Duration) wire.ReloadReport

// Feature answers Reload frames.
type Feature struct {
	core.Base
	c       *core.Core
	reload  Func
	waiting map[*core.Endpoint]int
}

// New makes the feature.
func New(c *core.Core, reload Func) *Feature {
	return &Feature{c: c, reload: reload, waiting: make(map[*core.Endpoint]int)}
}

func (f *Feature) Handle(from *core.Endpoint, frame wire.Frame) (bool, error) {
	request, ok := frame.(*wire.Reload)
	if !ok {
		return false, nil
	}
	if _, here := from.Locate(request, &request.ID, request.Worker+"/reload"); here {
		f.begin(from, request)
	}
	return true, nil
}

func (f *Feature) begin(from *core.Endpoint, request *wire.Reload) {
	if f.waiting[from] >= maxWaiting {
		from.Reply(request.ID,
			wire.Errorf(wire.Busy, "worker %q has %d reloads waiting for %s", f.c.Name, maxWaiting, from.Name))
		return
	}
	f.waiting[from]++
	f.c.Log.Info("reloading on request", "from", from.Name)
	var report wire.ReloadReport
	f.c.Go(func(ctx context.Context) { report = f.reload(ctx, request.Drain, wire.Duration(request.Timeout)) }, func() {
		f.waiting[from]--
		if f.waiting[from] == 0 {
			delete(f.waiting, from)
		}
		body, err := json.Marshal(report)
		from.Tell(&wire.Reply{ID: request.ID, Body: body, Error: wire.AsError(err)})
	})
}

// Peer has another worker read its configuration again, and returns its
// report. The reload goes on if ctx ends first.
func Peer(ctx context.Context, c *core.Core, request wire.Reload) (report wire.ReloadReport, _ error) {
	if err := wire.CheckWorkerName(request.Worker); err != nil {
		return report, err
	}
	worker, answer := request.Worker, make(firstReply, 1)
	s := c.Open("an operator", answer, true)
	defer c.EOF(s)
	if err := c.Handle(s, &request); err != nil {
		return report, err
	}
	select {
	case reply := <-answer:
		if reply.Error.Code != "" {
			return report, reply.Error
		}
		if err := json.Unmarshal(reply.Body, &report); err != nil {
			return report, wire.Errorf(wire.Invalid, "worker %q did not answer with a report: %v", worker, err)
		}
		return report, nil
	case <-ctx.Done():
		return report, wire.Errorf(wire.Closed, "worker %q stopped before worker %q had answered", c.Name, worker)
	}
}

// firstReply is an Outbox that keeps one answer. A frame of another kind is an empty one.
type firstReply chan wire.Reply

func (out firstReply) Queue(f wire.Frame, _ *os.File) {
	var kept wire.Reply
	if reply, ok := f.(*wire.Reply); ok {
		kept = wire.Reply{Error: reply.Error, Body: append([]byte(nil), reply.Body...)}
	}
	select {
	case out <- kept:
	default:
	}
}

func (firstReply) Flush() {}

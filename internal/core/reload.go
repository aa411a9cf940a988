package core

import (
	"context"
	"encoding/json"
	"os"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxReloads bounds those that one party may have waiting, since they take turns.
const maxReloads = 16

// reloadFor reads the configuration again, and answers when that has ended.
func (c *Core) reloadFor(p *party, f *wire.Reload) {
	if p.reloads >= maxReloads {
		c.refuse(p, f.ID, wire.Errorf(wire.Busy, "worker %q has %d reloads waiting for %s", c.config.Name, maxReloads, p.name))
		return
	}
	p.reloads++
	c.config.Log.Info("reloading on request", "from", p.name)
	c.reservers.Go(func() {
		body, err := json.Marshal(c.config.Reload(c.closing, f.Drain, wire.Duration(f.Timeout)))
		c.lock()
		defer c.unlock()
		if p.reloads--; !c.closed {
			c.tell(p, &wire.Reply{ID: f.ID, Body: body, Error: wire.AsError(err)})
		}
	})
}

// ReloadPeer has another worker read its configuration again, and returns its
// report. The reload goes on if ctx ends first.
func (c *Core) ReloadPeer(ctx context.Context, request wire.Reload) (report wire.ReloadReport, _ error) {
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
		} else if err := json.Unmarshal(reply.Body, &report); err != nil {
			return report, wire.Errorf(wire.Invalid, "worker %q did not answer with a report: %v", worker, err)
		}
		return report, nil
	case <-ctx.Done():
		return report, wire.Errorf(wire.Closed, "worker %q stopped before worker %q had answered", c.config.Name, worker)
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

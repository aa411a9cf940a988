package worker

import (
	"context"
	"encoding/json"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/reload"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// serveControl answers an operator's request, or returns an error to refuse it.
func (w *Worker) serveControl(conn *sock.Conn, f *wire.Control) error {
	check := w.admit
	if f.Verb == wire.VerbStatus {
		check = w.boot.Addressed
	}
	if err := wire.CheckVersion("the command", f.Version); err != nil {
		return err
	} else if err := check(f.Worker); err != nil {
		return err
	}
	var answer any
	timeout := wire.Duration(f.Timeout)
	switch f.Verb {
	case wire.VerbStatus:
		answer = abridge(w.Status())
	case wire.VerbDrain:
		report := w.drain(context.Background(), timeout)
		defer w.end(report.Err())
		answer = report
	case wire.VerbStop:
		answer = stopReport(w.core)
		defer w.end(nil)
	case wire.VerbReload:
		answer = w.reload(context.Background(), f.Drain, timeout)
	case wire.VerbReloadPeer:
		report, err := reload.Peer(w.closing, w.core, wire.Reload{Worker: f.Peer, Timeout: f.Timeout, Drain: f.Drain})
		if err != nil {
			return err
		}
		answer = report
	default:
		return wire.Errorf(wire.Invalid, "worker %q does not know the request %.80q", w.name, f.Verb)
	}
	body, err := json.Marshal(answer)
	conn.Queue(&wire.Reply{Body: body, Error: wire.AsError(err)}, nil)
	hangUp(conn, greetingTimeout)
	return nil
}

// stopReport says what a worker would take with it if it stopped now.
func stopReport(c *core.Core) wire.StopReport {
	own, others := c.Unfinished()
	status := c.Status()
	return wire.StopReport{Clients: status.Clients, Passes: own + others, Keys: len(status.Keys)}
}

// hangUp closes a connection once what was queued is written, or the timeout has passed.
func hangUp(conn *sock.Conn, timeout time.Duration) {
	conn.Drain(timeout)
	conn.Close()
}

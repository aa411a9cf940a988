// Package admin makes an operator's requests of a worker. Each takes a
// connection of its own, which is no client's and works during boot too.
package admin

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Status asks a worker about itself.
func Status(ctx context.Context, dir *rundir.Dir, worker string) (*wire.Status, error) {
	return ask[wire.Status](ctx, dir, worker, wire.Control{Worker: worker, Verb: wire.VerbStatus})
}

// Identify is Status for whichever worker answers at a worker's socket.
func Identify(ctx context.Context, dir *rundir.Dir, worker string) (*wire.Status, error) {
	return ask[wire.Status](ctx, dir, worker, wire.Control{Verb: wire.VerbStatus})
}

// Drain drains a worker, which then stops. With a zero timeout, the worker's own
// applies. The drain goes on if ctx ends first.
func Drain(ctx context.Context, dir *rundir.Dir, worker string, timeout time.Duration) (*wire.DrainReport, error) {
	request := wire.Control{Worker: worker, Verb: wire.VerbDrain, Timeout: wire.Microseconds(timeout)}
	return ask[wire.DrainReport](ctx, dir, worker, request)
}

// Stop has a worker stop at once. It returns before the worker has gone.
func Stop(ctx context.Context, dir *rundir.Dir, worker string) (*wire.StopReport, error) {
	return ask[wire.StopReport](ctx, dir, worker, wire.Control{Worker: worker, Verb: wire.VerbStop})
}

// Reload has a worker read its configuration again. The request goes through via, which may be
// the worker itself. With drain, the worker holds new passes back until those in flight have
// ended, for at most timeout.
func Reload(
	ctx context.Context, dir *rundir.Dir, via, worker string, drain bool, timeout time.Duration,
) (*wire.ReloadReport, error) {
	request := wire.Control{Worker: via, Verb: wire.VerbReload, Drain: drain, Timeout: wire.Microseconds(timeout)}
	if via != worker {
		request.Verb, request.Peer = wire.VerbReloadPeer, worker
	}
	return ask[wire.ReloadReport](ctx, dir, via, request)
}

func ask[T any](ctx context.Context, dir *rundir.Dir, worker string, request wire.Control) (*T, error) {
	request.Version = wire.Version
	conn, reply, files, err := rundir.Greet[*wire.Reply](ctx, dir, worker, &request, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	sock.CloseFiles(files)
	if err := reply.Error.Err(); err != nil {
		return nil, err
	}
	answer := new(T)
	if err := json.Unmarshal(reply.Body, answer); err != nil {
		return nil, fmt.Errorf("%s of worker %q: %w", request.Verb, worker, err)
	}
	return answer, nil
}

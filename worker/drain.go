package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/native"
)

// DrainReport is what `tensorferry drain --json` prints.
type DrainReport = wire.DrainReport

// drainPoll is how often a drain looks whether it is over.
const drainPoll = 2 * time.Millisecond

// Drain refuses new passes for good, tells the peers so, and waits until every
// pass that had entered has ended: those in the worker's channels, and its
// clients' passes in peers' channels, whose bytes lie here. Consumers may still
// connect. It gives up when ctx ends or after Config.DrainTimeout, and reports
// what was left. Call Close next.
func (w *Worker) Drain(ctx context.Context) DrainReport { return w.drain(ctx, 0) }

func (w *Worker) drain(ctx context.Context, timeout time.Duration) DrainReport {
	if !w.enter() {
		return DrainReport{}
	}
	defer w.running.Done()
	began := time.Now()
	if !w.draining.Swap(true) {
		w.log.Info("draining")
		w.events.Note(wire.KindNodeDraining, nil)
		w.core.Drain()
	}
	clean := w.await(ctx, timeout, func() bool {
		own, shipped := w.core.Unfinished()
		return own+shipped == 0
	})
	status := w.core.Status()
	report := DrainReport{
		Clean: clean && w.Err() == nil, Seconds: time.Since(began).Seconds(),
		Channels: []wire.ChannelStatus{}, Holders: []wire.HolderStatus{},
		KeyCount: len(status.Keys), Keys: status.Keys[:min(len(status.Keys), maxListed)],
	}
	if !clean {
		own, shipped := w.core.Unfinished()
		report.Outgoing = own + shipped
		report.Holders = status.Holders[:min(len(status.Holders), maxListed)]
		for _, c := range status.Channels {
			if left := c.Depth + c.Unfinished; left > 0 {
				report.Channels = append(report.Channels, c)
				report.Outgoing = max(report.Outgoing-left, 0)
			}
		}
	}
	return report
}

// await reports whether done came true in time. A zero timeout is the worker's own.
func (w *Worker) await(ctx context.Context, timeout time.Duration, done func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(timeout, time.Duration(w.drainTimeout.Load())))
	defer cancel()
	for !done() {
		if !wait.Sleep(ctx, drainPoll) || w.ended.Err() != nil {
			return done()
		}
	}
	return true
}

// Done is closed when the worker has been ended by `tensorferry drain` or `stop`,
// has been idle for Config.IdleExit, has lost its GPU, or is closed. The program
// should then call Close, and after a lost GPU end, since only a new process can
// use that GPU again.
func (w *Worker) Done() <-chan struct{} { return w.ended.Done() }

// Err says why Done was closed. It is nil until then, and after a clean drain or
// a Close.
func (w *Worker) Err() error {
	if why := cmp.Or(context.Cause(w.lost), context.Cause(w.ended)); why != context.Canceled {
		return why
	}
	return nil
}

// watchDevice ends the worker if its GPU is lost.
func (w *Worker) watchDevice() {
	device, ok := w.device.(interface {
		Lost() <-chan struct{}
		Err() error
	})
	if !ok {
		return
	}
	select {
	case <-w.closing.Done():
	case <-device.Lost():
		err := fmt.Errorf("worker %q lost its GPU: %w", w.name, device.Err())
		w.lose(err)
		why := wire.Errorf(wire.Device, "%v", err)
		if driver, ok := errors.AsType[*native.Error](err); ok && driver.Reset() {
			w.events.Note(wire.KindResourceDeviceReset, events.Because(why))
		}
		w.noteAll(events.Because(why), wire.KindDiagnosticFatalNativeFailure, wire.KindResourceDeviceLost,
			wire.KindResourceDeviceUnavailable, wire.KindNodeUnavailable)
		w.core.Fail(why)
		w.log.Error("lost the GPU", "cause", device.Err())
		w.end(err)
	}
}

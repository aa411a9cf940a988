package worker

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"time"

	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// serveSubscriber streams events, and closes the connection.
func (w *Worker) serveSubscriber(conn *sock.Conn, request *wire.Subscribe) {
	err := cmp.Or(wire.CheckVersion("the subscriber", request.Version), w.boot.Addressed(request.Worker))
	if err == nil {
		ctx, cancel := context.WithCancel(w.streaming)
		defer cancel()
		go func() {
			conn.Discard()
			cancel()
		}()
		err = w.events.Stream(ctx, "a client", request, func(ctx context.Context, batch []wire.Event) error {
			return writeEvents(ctx, conn, batch)
		})
	}
	conn.Queue(&wire.Bye{Error: wire.AsError(err)}, nil)
	hangUp(conn, flushTimeout)
}

func writeEvents(ctx context.Context, conn *sock.Conn, batch []wire.Event) error {
	var lines bytes.Buffer
	if err := wire.WriteEvents(&lines, batch); err != nil {
		return err
	}
	conn.Post(&wire.Events{Lines: lines.Bytes()})
	if written := conn.Backlog(-1); written != nil {
		select {
		case <-written:
		case <-ctx.Done():
			return io.ErrClosedPipe
		}
	}
	return nil
}

// noteUnpinned follows whether any of the arena is left unpinned. A cause says that some now is.
func (w *Worker) noteUnpinned(cause error) {
	if cause != nil {
		detail := events.Because(cause)
		w.events.Note(wire.KindDiagnosticRecoverableNativeFailure, detail)
		w.events.Note(wire.KindResourceBackendFallback,
			events.Say("copies to part of the arena go through pageable memory"))
		if !w.unpinned.Swap(true) {
			w.noteAll(detail, wire.KindResourceDeviceDegraded, wire.KindNodeDegraded,
				wire.KindDiagnosticDegradedEntered)
		}
	} else if w.unpinned.Load() && w.device.Stats().UnpinnedBytes == 0 && w.unpinned.Swap(false) {
		w.noteAll(events.Say("all of the arena is pinned again"),
			wire.KindResourceDeviceRecovered, wire.KindDiagnosticDegradedExited)
	}
}

func (w *Worker) noteAll(detail *events.Detail, kinds ...wire.EventKind) {
	for _, kind := range kinds {
		w.events.Note(kind, detail)
	}
}

// endEvents publishes the last event, and gives the subscribers a moment to take it.
func (w *Worker) endEvents() {
	var detail *events.Detail
	if err := w.Err(); err != nil {
		detail = events.Because(err)
	}
	w.events.Close(detail)
	defer time.AfterFunc(flushTimeout, w.stopStreaming).Stop()
	w.subscribers.Wait()
	w.stopStreaming()
}

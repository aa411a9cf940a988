package otlp

import (
	"context"
	"sync/atomic"

	sdk "go.opentelemetry.io/otel/sdk/trace"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxQueueSize bounds a queue, whose places the SDK allocates at once.
const maxQueueSize = 1 << 20

var errDropped = wire.Errorf(wire.Full, "spans end faster than the collector takes them, so some are dropped")

// queue is the SDK's batch processor, with the spans that wait in it counted. The processor
// would drop those that it has no room for in silence, so the queue drops them first.
type queue struct {
	sdk.SpanProcessor
	size    int64
	waiting atomic.Int64
	dropped atomic.Bool // a span was, since the last export ended
	health  *health
}

// newQueue returns a queue that gives health the result of each export. Exports fail once closed has ended.
func newQueue(closed context.Context, to sdk.SpanExporter, size int, health *health) *queue {
	q := &queue{size: int64(size), health: health}
	q.SpanProcessor = sdk.NewBatchSpanProcessor(reporting{to, q, closed}, sdk.WithMaxQueueSize(size))
	return q
}

// OnEnd never waits.
func (q *queue) OnEnd(span sdk.ReadOnlySpan) {
	if !span.SpanContext().IsSampled() {
		return
	}
	if q.waiting.Add(1) > q.size {
		q.waiting.Add(-1)
		if !q.dropped.Swap(true) {
			q.health.events.Report(errDropped) // the export that is under way may last long
		}
		return
	}
	q.SpanProcessor.OnEnd(span)
}

// reporting is the exporter that a queue's processor calls.
type reporting struct {
	sdk.SpanExporter
	queue  *queue
	closed context.Context
}

// ExportSpans returns no error, since the SDK would print each one.
func (r reporting) ExportSpans(ctx context.Context, spans []sdk.ReadOnlySpan) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.closed, cancel)()
	r.queue.waiting.Add(-int64(len(spans)))
	err := r.SpanExporter.ExportSpans(ctx, spans)
	switch dropped := r.queue.dropped.Swap(false); {
	case err != nil:
		err = wire.Errorf(wire.Unavailable, "%v", err)
	case dropped:
		err = errDropped
	}
	r.queue.health.report(err)
	return nil
}

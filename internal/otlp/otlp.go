// Package otlp exports a worker's spans through the OpenTelemetry SDK, as the standard OTEL_* variables say.
// No other package of the worker imports the SDK, and this one sets none of the SDK's global state.
package otlp

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/tensorferry/tensorferry"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// flushTimeout is how long a worker that stops waits for the collector.
	flushTimeout = 2 * time.Second
	// logEvery keeps a collector that fails now and then from filling the log.
	logEvery = time.Minute
)

// Tracer is a core.Tracer that sends its spans to a collector.
type Tracer struct {
	provider  *sdk.TracerProvider
	tracer    trace.Tracer
	everyPass bool
	abandon   context.CancelFunc
}

// Start returns the tracer of a worker, or nil if the environment asks for none. The variables
// are often set for a whole host, so a fault in them is reported and does not stop the worker.
func Start(worker string, hub *events.Hub, log *slog.Logger) *Tracer {
	health := &health{events: hub.Exporter("otlp"), log: log}
	t, err := start(worker, health)
	if err != nil {
		log.Error("exporting no spans", "cause", err)
		health.events.Report(wire.Errorf(wire.Invalid, "exporting no spans: %v", err))
	}
	return t
}

func start(worker string, health *health) (*Tracer, error) {
	s, err := readSettings()
	if err != nil || s.protocol == "" {
		return nil, err
	}
	source, err := resource.New(context.Background(),
		resource.WithAttributes(
			attribute.String("service.name", "tensorferry"),
			attribute.String("service.version", tensorferry.Version()),
			attribute.String("tensorferry.worker", worker)),
		resource.WithHost(), resource.WithProcessPID(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		return nil, fmt.Errorf("read OTEL_RESOURCE_ATTRIBUTES and the host's name: %w", err)
	}
	var exporter sdk.SpanExporter
	if s.protocol == overGRPC {
		exporter, err = otlptracegrpc.New(context.Background())
	} else {
		exporter, err = otlptracehttp.New(context.Background())
	}
	if err != nil {
		return nil, err
	}
	closed, abandon := context.WithCancel(context.Background())
	queue := newQueue(closed, exporter, s.queueSize, health)
	provider := sdk.NewTracerProvider(sdk.WithResource(source), sdk.WithSpanProcessor(queue))
	return &Tracer{provider, provider.Tracer("tensorferry"), s.everyPass, abandon}, nil
}

// Close exports the spans that have ended, unless the collector is too slow.
func (t *Tracer) Close() {
	defer time.AfterFunc(flushTimeout, t.abandon).Stop()
	_ = t.provider.Shutdown(context.Background()) // a failed export is reported as any other is
}

func (t *Tracer) TracesEveryPass() bool { return t.everyPass }

var kinds = [...]trace.SpanKind{core.Producer: trace.SpanKindProducer, core.Consumer: trace.SpanKindConsumer}

func (t *Tracer) Start(kind core.SpanKind, name, parent string, at time.Time) core.Span {
	ctx := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{"traceparent": parent})
	_, started := t.tracer.Start(ctx, name, trace.WithSpanKind(kinds[kind]), trace.WithTimestamp(at))
	return span{started}
}

type span struct{ inSDK trace.Span }

func (s span) Traceparent() string {
	c := s.inSDK.SpanContext()
	return "00-" + c.TraceID().String() + "-" + c.SpanID().String() + "-" + c.TraceFlags().String()
}

func (s span) SetText(key, value string)         { s.inSDK.SetAttributes(attribute.String(key, text(value))) }
func (s span) SetNumber(key string, value int64) { s.inSDK.SetAttributes(attribute.Int64(key, value)) }

func (s span) End(at time.Time, failure wire.Error) {
	if failure.Code != "" {
		s.SetText("error.type", string(failure.Code))
		s.inSDK.SetStatus(codes.Error, text(failure.Message))
	}
	s.inSDK.End(trace.WithTimestamp(at))
}

// text bounds what another process has sent, and repairs it: one string that is not UTF-8 would fail its whole batch.
func text(s string) string { return strings.ToValidUTF8(core.Clip(s), "\uFFFD") }

// health reports how exports go. The SDK makes one export at a time.
type health struct {
	events *events.Exporter
	log    *slog.Logger
	warned time.Time
	told   bool // the log's last word is that spans are being lost
}

func (h *health) report(failure error) {
	h.events.Report(failure)
	switch {
	case failure == nil && h.told:
		h.told = false
		h.log.Info("spans reach the collector again")
	case failure != nil && !h.told && time.Since(h.warned) >= logEvery:
		h.told = true
		h.warned = time.Now()
		h.log.Warn("spans are being lost", "cause", failure)
	}
}

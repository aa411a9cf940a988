package core

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// Tracer records spans. It and its spans are called under the lock, so they must never wait.
// A core without one hands every traceparent on as it came.
type Tracer interface {
	// Start begins a span. If parent is empty, the span begins a trace.
	Start(kind SpanKind, name, parent string, at time.Time) Span
	// TracesEveryPass reports whether a pass without a traceparent begins a trace, as a job or a request does.
	TracesEveryPass() bool
}

// Span is a part of a trace that has begun.
type Span interface {
	// Traceparent names the span as the parent of what follows from it.
	Traceparent() string
	SetText(key, value string)
	SetNumber(key string, value int64)
	// End is called once. The failure is empty if there was none.
	End(at time.Time, failure wire.Error)
}

// SpanKind says whether a span hands work on or takes it.
type SpanKind uint8

// The kinds of span.
const (
	Producer SpanKind = iota
	Consumer
)

// Traces reports whether work with this traceparent gets a span.
func (c *Core) Traces(traceparent string) bool { return c.Tracer != nil && traceparent != "" }

// sendSpan is the span of a pass on its sender's worker.
type sendSpan struct {
	Span
	routes  int // that it still lasts for
	failure wire.Error
}

// startSpan begins the span of a pass that is traced, and makes it the parent that the pass carries.
// enclosed is nil for a pass that goes to channels or a key.
func (s *send) startSpan(p *outgoing, enclosed wire.Frame) {
	tracer, name := s.c.Tracer, "send"
	if work, ok := enclosed.(wire.Traced); ok {
		name = work.SpanName()
	} else if p.Traceparent == "" && (enclosed != nil || !tracer.TracesEveryPass()) {
		return
	}
	p.span = &sendSpan{Span: tracer.Start(Producer, name, p.Traceparent, s.c.Now), routes: p.unshipped}
	p.Traceparent = p.span.Traceparent()
	p.span.SetText("tensorferry.client", s.session.Name)
	describePass(p.span, p.Pass)
	if enclosed == nil && p.unshipped > 0 {
		p.span.SetText("tensorferry.to", s.routes[len(s.routes)-p.unshipped].to.Lane.String())
		p.span.SetNumber("tensorferry.destinations", int64(p.unshipped))
	}
}

func describePass(span Span, p *Pass) {
	span.SetNumber("tensorferry.bytes", p.Layout.Bytes)
	span.SetNumber("tensorferry.tensors", int64(len(p.Layout.Tensors)))
}

// Annotate adds an attribute to the span of the route's pass, if it has one.
func (r *Route) Annotate(key, value string) {
	if span := r.pass.span; span != nil {
		span.SetText(key, value)
	}
}

// leaveSpan ends a pass's span with its last route. The first failure is the span's.
func (r *Route) leaveSpan() {
	span := r.pass.span
	if span == nil {
		return
	}
	if span.failure.Code == "" {
		span.failure = r.failure
	}
	span.routes--
	if span.routes == 0 {
		span.End(r.leg.send.c.Now, span.failure)
		r.pass.span = nil
	}
}

// failSpans ends the spans of a send that was rejected.
func (s *send) failSpans() {
	for i := range s.passes {
		if span := s.passes[i].span; span != nil {
			span.End(s.c.Now, s.failure)
		}
	}
}

// startSpan begins the span of a pass that is traced, and makes it the parent that its consumer sees.
func (s *shipment) startSpan(channel string, pass *Pass) {
	c := s.from.c
	if !c.Traces(pass.Traceparent) {
		return
	}
	s.span = c.Tracer.Start(Consumer, "receive", pass.Traceparent, c.Now)
	pass.Traceparent = s.span.Traceparent()
	s.span.SetText("tensorferry.from", s.from.Worker)
	s.span.SetText("tensorferry.channel", channel)
	describePass(s.span, pass)
}

func (s *shipment) endSpan(failure wire.Error) {
	if s.span != nil {
		s.span.End(s.from.c.Now, failure)
	}
}

// RecordPull records the span of a traced pass whose bytes have just come from another host, or have failed to.
func (p *Peer) RecordPull(pass *Pass, since time.Time, failure wire.Error) {
	if c := p.c; c.Traces(pass.Traceparent) {
		span := c.Tracer.Start(Consumer, "pull", pass.Traceparent, since)
		span.SetText("tensorferry.from", p.Worker)
		describePass(span, pass)
		span.End(c.Now, failure)
	}
}

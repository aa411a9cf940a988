package jobs

import (
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// attemptTrace is an attempt's place in its job's trace.
type attemptTrace struct {
	traceparent string    // what its runner sees, and its result carries
	span        core.Span // nil unless it is traced
}

// startSpan begins the span of an attempt whose input has come.
func (a *assignment) startSpan(input *core.Pass) {
	c := a.f.c
	a.traceparent = input.Traceparent
	if c.Traces(input.Traceparent) {
		a.span = c.Tracer.Start(core.Consumer, "attempt", input.Traceparent, c.Now)
		a.traceparent = a.span.Traceparent()
		a.span.SetText("tensorferry.job", a.Attempt.Job)
		a.span.SetNumber("tensorferry.attempt", int64(a.Attempt.Number))
	}
	if a.entry != nil {
		a.entry.Traceparent = a.traceparent
	}
}

func (a *assignment) endSpan(why wire.Error) {
	if a.span != nil {
		a.span.End(a.f.c.Now, why)
	}
}

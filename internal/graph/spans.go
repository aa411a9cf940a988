package graph

import (
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// stepSpans has the spans of a runner's unanswered steps, by step and then by task. A task that is not traced has nil.
type stepSpans map[uint64][]core.Span

// startSpans begins a span for each traced task of a step, and makes it the parent that the runner sees.
func (b *binding) startSpans(w *wire.Work) {
	c, r, node := b.d.f.c, b.runner, b.d.graph.Nodes[w.Node]
	var spans []core.Span
	for i := range w.Tasks {
		task := &w.Tasks[i]
		if !c.Traces(task.Traceparent) {
			continue
		}
		span := c.Tracer.Start(core.Consumer, "step "+node.Name, task.Traceparent, c.Now)
		task.Traceparent = span.Traceparent()
		span.SetText("tensorferry.request", task.Request)
		span.SetText("tensorferry.walk", node.Walk.Name)
		span.SetNumber("tensorferry.batch", int64(len(w.Tasks)))
		if spans == nil {
			spans = make([]core.Span, len(w.Tasks))
		}
		spans[i] = span
	}
	if spans != nil {
		r.spans[w.Number] = spans
	}
}

// endSpans ends the spans of a step that the runner has answered. The runner may be nil.
func (r *runner) endSpans(answer *wire.Complete) {
	if r == nil || len(r.spans) == 0 {
		return
	}
	for i, span := range r.spans[answer.Number] {
		if span == nil {
			continue
		}
		failure := answer.Error
		if i < len(answer.Results) && answer.Results[i].Outcome == wire.TaskFailed {
			failure = wire.Errorf(wire.Rejected, "%s", core.Clip(answer.Results[i].Reason))
		}
		span.End(r.f.c.Now, failure)
	}
	delete(r.spans, answer.Number)
}

// failSpans ends the spans of the steps that the runner will never answer.
func (r *runner) failSpans(why wire.Error) {
	for number := range r.spans {
		r.endSpans(&wire.Complete{Number: number, Error: why})
	}
}

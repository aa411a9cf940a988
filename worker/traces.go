package worker

import (
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/otlp"
)

// startTracer returns the core's tracer, which is nil unless the environment names a collector.
func (w *Worker) startTracer() core.Tracer {
	w.tracer = otlp.Start(w.name, w.events, w.log)
	if w.tracer == nil {
		return nil
	}
	return w.tracer
}

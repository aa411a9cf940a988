package coretest

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Traceparent is a valid one.
const Traceparent = "00-5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e-7a7a7a7a7a7a7a7a-01"

// Recorder is a core.Tracer that lists each end of a span as NAME:CODE, with the code of its failure.
type Recorder struct {
	Ended       []string
	Traceparent string // of every span
}

// RecordSpans gives the worker a tracer.
func (w *Worker) RecordSpans() *Recorder {
	r := &Recorder{Traceparent: Traceparent}
	w.Do(func() { w.Tracer = r })
	return r
}

func (r *Recorder) Start(_ core.SpanKind, name, _ string, _ time.Time) core.Span {
	return span{r, name}
}
func (*Recorder) TracesEveryPass() bool { return false }

type span struct {
	recorder *Recorder
	name     string
}

func (s span) Traceparent() string   { return s.recorder.Traceparent }
func (span) SetText(string, string)  {}
func (span) SetNumber(string, int64) {}

func (s span) End(_ time.Time, failure wire.Error) {
	s.recorder.Ended = append(s.recorder.Ended, s.name+":"+string(failure.Code))
}

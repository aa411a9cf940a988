package core_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const traceparent = "00-5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e5e-7a7a7a7a7a7a7a7a-01"

// recorder is a tracer that lists each end of a span as its name and its failure's code.
type recorder struct{ ended []string }

type recordedSpan struct {
	r    *recorder
	name string
}

func record(w *coretest.Worker) *recorder {
	r := new(recorder)
	w.Do(func() { w.Tracer = r })
	return r
}

func (r *recorder) Start(_ core.SpanKind, name, _ string, _ time.Time) core.Span {
	return recordedSpan{r, name}
}

func (*recorder) TracesEveryPass() bool      { return false }
func (recordedSpan) Traceparent() string     { return traceparent }
func (recordedSpan) SetText(string, string)  {}
func (recordedSpan) SetNumber(string, int64) {}

func (s recordedSpan) End(_ time.Time, failure wire.Error) {
	s.r.ended = append(s.r.ended, fmt.Sprint(s.name, ":", string(failure.Code)))
}

func withTraceparent(p wire.Pass, traceparent string) wire.Pass {
	p.Traceparent = traceparent
	return p
}

func TestASpanEndsOnceWithItsLastDestination(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := s.Worker("a"), s.Worker("b")
		s.Link(a, b)
		onA, onB := record(a), record(b)
		a.Client("writer").Send(withTraceparent(pass("a/x b/x", 1, 8), traceparent))
		b.Client("far").Recv("x", 1).End(wire.Fail)
		require.Equal(s, []string{"receive:rejected"}, onB.ended)
		require.Empty(s, onA.ended)
		a.Client("near").Consume("x", 1)
		require.Equal(s, []string{"send:rejected"}, onA.ended)
	})
}

func TestBothSpansOfAPassEndIfEitherWorkerIsLost(t *testing.T) {
	for survivor, want := range []string{"send:lost", "receive:lost"} {
		coretest.Run(t, func(s *coretest.Script) {
			workers := []*coretest.Worker{s.Worker("a"), s.Worker("b")}
			s.Link(workers[0], workers[1])
			spans := record(workers[survivor])
			workers[0].Client("writer").Send(withTraceparent(pass("b/x", 1, 8), traceparent))
			workers[1-survivor].Kill()
			require.Equal(s, []string{want}, spans.ended)
		})
	}
}

func TestAMalformedTraceparentRefusesAClientsBatch(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		spans := record(a)
		err := a.Client("writer").TrySend(withTraceparent(pass("a/x", 1, 8), traceparent), withTraceparent(pass("a/x", 2, 8), "00-"))
		require.ErrorContains(s, err, `the traceparent "00-" is malformed`)
		require.Equal(s, []string{"send:invalid"}, spans.ended)
		s.RequireIdle()
	})
}

func TestAPeersMalformedTraceparentCountsAsNone(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := s.Worker("a"), s.Worker("b")
		s.Link(a, b)
		require.NoError(s, b.FromPeer(b.Peer(a), &wire.Ship{Channel: "x", Pass: wire.Delivery{ID: 1, Traceparent: "00-"}}))
		box := new(coretest.Box)
		require.NoError(s, b.Handle(b.Open("reader", box, false), &wire.Recv{ID: 1, Channel: "x"}))
		require.Empty(s, coretest.Next[*wire.Deliver](s, box).Passes[0].Traceparent)
	})
}

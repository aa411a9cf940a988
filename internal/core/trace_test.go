package core_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func withTraceparent(p wire.Pass, traceparent string) wire.Pass {
	p.Traceparent = traceparent
	return p
}

func TestASpanEndsOnceWithItsLastDestination(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := s.Worker("a"), s.Worker("b")
		s.Link(a, b)
		onA, onB := a.RecordSpans(), b.RecordSpans()
		a.Client("writer").Send(withTraceparent(pass("a/x b/x", 1, 8), coretest.Traceparent))
		b.Client("far").Recv("x", 1).End(wire.Fail)
		require.Equal(s, []string{"receive:rejected"}, onB.Ended)
		require.Empty(s, onA.Ended)
		a.Client("near").Consume("x", 1)
		require.Equal(s, []string{"send:rejected"}, onA.Ended)
	})
}

func TestBothSpansOfAPassEndIfEitherWorkerIsLost(t *testing.T) {
	for survivor, want := range []string{"send:lost", "receive:lost"} {
		coretest.Run(t, func(s *coretest.Script) {
			workers := []*coretest.Worker{s.Worker("a"), s.Worker("b")}
			s.Link(workers[0], workers[1])
			spans := workers[survivor].RecordSpans()
			workers[0].Client("writer").Send(withTraceparent(pass("b/x", 1, 8), coretest.Traceparent))
			workers[1-survivor].Kill()
			require.Equal(s, []string{want}, spans.Ended)
		})
	}
}

func TestAMalformedTraceparentRefusesAClientsBatch(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		spans := a.RecordSpans()
		err := a.Client("writer").TrySend(withTraceparent(pass("a/x", 1, 8), coretest.Traceparent), withTraceparent(pass("a/x", 2, 8), "00-"))
		require.ErrorContains(s, err, `the traceparent "00-" is malformed`)
		require.Equal(s, []string{"send:invalid"}, spans.Ended)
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

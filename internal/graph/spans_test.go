package graph_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestTheSpanOfAStepEndsWithItsRunner(t *testing.T) {
	onOneHostAndApart(t, func(p *pipeline) {
		onA, onB := p.a.RecordSpans(), p.b.RecordSpans()
		request := submit(p.client, 1, 0)
		p.first.step(1, pulled)
		require.Empty(p, onB.Ended)
		p.second.Die()
		why := wire.AsError(request.Done())
		require.Equal(p, []string{"step first:", "request g:" + string(why.Code)}, onA.Ended)
		require.Equal(p, []string{"step second:cancelled"}, onB.Ended)
	})
}

func TestAPeersMalformedTraceparentDoesNotReachARunner(t *testing.T) {
	onOneHostAndApart(t, func(p *pipeline) {
		p.a.RecordSpans().Traceparent = "00-"
		request := submit(p.client, 1, 0)
		p.first.step(1, pulled)
		work := coretest.Read[*wire.Work](p.second.Client)
		require.Empty(p, work[0].Tasks[0].Traceparent)
		p.second.Die()
		require.Error(p, request.Done())
	})
}

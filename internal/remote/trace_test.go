package remote_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
)

func TestAPassWithAPeersMalformedTraceparentArrivesUntraced(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		onA, onB := a.RecordSpans(), b.RecordSpans()
		writer, reader := a.Client("writer"), b.Client("reader")
		for number, traceparent := range []string{"00-", coretest.Traceparent} {
			onA.Traceparent = traceparent
			sent := pass("b/x", number, pulled)
			sent.Traceparent = coretest.Traceparent
			writer.Send(sent)
			reader.Consume("x", number)
		}
		require.Equal(s, []string{"pull:", "receive:"}, onB.Ended, "only of the second")
	})
}

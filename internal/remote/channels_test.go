package remote_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestAPassFailsAfterThreeConsumersOnAnotherHostDieWithIt(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		writer, reader := a.Client("writer"), b.Client("reader")
		sent := writer.Send(pass("b/x", 1, kib))
		writer.Send(pass("b/x", 2, kib))
		for death := range 3 {
			for range 4 { // a requeue is not a delivery
				p := reader.Recv("x", 1)
				require.Equal(s, death > 0, p.Redelivered)
				p.End(wire.Requeue)
			}
			channel := b.Status().Channels[0]
			require.Equal(s, []int{2, 0}, []int{channel.Depth, channel.Consumers})
			doomed := b.Client("doomed")
			doomed.Recv("x", 1)
			doomed.Die()
		}
		require.ErrorIs(s, sent.Done(), wire.Rejected)
		require.ErrorContains(s, sent.Done(), "3 times")
		reader.Consume("x", 2)
	})
}

func TestReplacingAKeyOrItsTTLNeverTouchesAReaderOnAnotherHost(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		writer, reader := a.Client("writer"), b.Client("reader")
		replaced := writer.Send(keyed("k", 1, pulled))
		resume := stallPulls(s, b)
		first := reader.Call(&wire.Fetch{Address: "a/k"})
		expired := writer.Send(withTTL(keyed("k", 2, pulled), 2*time.Second))
		second := reader.Call(&wire.Fetch{Address: "a/k"})
		require.NoError(s, replaced.Done())

		s.Sleep(2 * time.Second)
		require.ErrorIs(s, expired.Done(), wire.Expired)
		require.Empty(s, a.Status().Keys)
		a.Churn()
		resume()
		b.Churn()
		first.Expect(1).Close()
		second.Expect(2).Close()
	})
}

func TestAChannelAtItsLimitNamesItsConsumerOnAnotherHost(t *testing.T) {
	acrossHosts(t, func(s *coretest.Script, a, b *remotetest.Worker) {
		a.SetChannelLimit(pulled)
		producer := a.Client("producer")
		producer.Send(pass("b/x", 1, pulled))
		p := b.Client("slow").Recv("x", 1)
		blocked := producer.Start(pass("b/x", 2, pulled))
		s.Sleep(200 * time.Millisecond)
		require.ErrorContains(s, blocked.Cancel(), "client slow")
		p.Close()
	})
}

// Each of the five may have 60 MiB of descriptions in the channel, and its worker keeps only 256 MiB.
func TestWorkersThatFillOneChannelTogetherWait(t *testing.T) {
	const size, each = 10 << 20, 6
	acrossHosts(t, func(s *coretest.Script, far, sink *remotetest.Worker) {
		workers := []*coretest.Worker{sink.Worker, s.Worker("c"), s.Worker("d"), s.Worker("e"), far.Worker}
		for _, near := range workers[1:4] {
			s.Link(near, sink.Worker)
		}
		heavy := pass("b/x", 0)
		heavy.Metadata, _ = wire.EncodeMetadata(map[string]string{"number": "0", "padding": strings.Repeat("x", size)})
		accepted := 0
		for _, w := range workers {
			producer := w.Client("producer")
			for range each {
				if err := producer.TrySend(heavy); err != nil {
					require.ErrorIs(s, err, wire.Full)
					require.ErrorContains(s, err, "channel b/x is at its limit")
					break
				}
				accepted++
			}
		}
		require.LessOrEqual(s, accepted, each+len(workers), "a worker learns that the channel is full with its first pass")

		consumer := sink.Client("consumer")
		var waiting []*coretest.Call
		for i, w := range workers {
			producer := w.Client("producer")
			waiting = append(waiting, producer.Start(heavy))
			require.Equal(s, 1, w.Status().WaitingSends)
			producer.Send(pass(fmt.Sprint("b/other", i), i, kib))
			consumer.Consume(fmt.Sprint("other", i), i)
		}
		for range accepted + len(waiting) {
			consumer.Consume("x", 0)
		}
		for _, sent := range waiting {
			require.NoError(s, sent.Done())
		}
	})
}

package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

// Each of the five may have 60 MiB of descriptions in the channel, and its worker keeps only 256 MiB.
func TestWorkersThatFillOneChannelTogetherWait(t *testing.T) {
	const size, each = 10 * mib, 6
	p := newPool(plainHost(t), anyPort, "")
	sink := p.member("sink", p.token(""))
	consumer := sink.dial("consumer")
	workers := []*worker{sink, p.worker("a"), p.worker("b"), p.worker("c"), p.join("far")}
	heavy := withMetadata(toChannel("sink/x"), size)
	var producers []*client.Client
	accepted := 0
	for _, w := range workers {
		c := w.dial("producer")
		producers = append(producers, c)
		for range each {
			err := c.TrySend(soon(t), heavy)
			if err != nil {
				require.ErrorIs(t, err, client.ErrFull)
				require.ErrorContains(t, err, "channel sink/x is at its limit")
				break
			}
			accepted++
		}
	}
	require.LessOrEqual(t, accepted, each+len(workers), "a worker learns that the channel is full with its first pass")

	var waiting []*client.Receipt
	for i, c := range producers {
		waiting = append(waiting, c.Start(t.Context(), heavy))
		workers[i].awaitWaitingSends(1)
		send(t, c, message(fmt.Sprint("sink/other", i), i, kib))
		consume(t, consumer, fmt.Sprint("other", i), i)
	}
	for range accepted + len(waiting) {
		consume(t, consumer, "x", 0)
	}
	for _, receipt := range waiting {
		require.NoError(t, receipt.Done(soon(t)))
	}
	awaitEmpty(workers...)
}

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestASendWhoseAnswerCannotComeBackIsUnknown(t *testing.T) {
	c := newCable(plainHost(t))
	token := newPool(c.left, leftAddress+":7400", "").token("--uses 2")
	left := c.left.up("left", leftAddress, token, "--peer-timeout 2s")
	right := c.right.up("right", rightAddress, token, "")
	producer, consumer := left.dial("producer"), right.dial("consumer")
	send(t, producer, message("right-cpu0/inbox", 1, kib))
	consume(t, consumer, "inbox", 1)

	c.right.tool("tc qdisc add dev wire root pfifo limit 0")
	err := producer.Send(soon(t), message("right-cpu0/inbox", 2, kib))
	consume(t, consumer, "inbox", 2)
	require.ErrorIs(t, err, client.ErrLost)
	require.Equal(t, []client.Result{client.Unknown}, results(t, err))
}

func TestAPassThatALostWorkerHadIsUnknown(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	producer, consumer := a.dial("producer"), b.dial("consumer")
	shipped := submit(t, producer, message("b/x", 1, 6*mib))
	unshipped := producer.Start(soon(t), message("b/x", 2, 6*mib))
	a.awaitWaitingSends(1)
	p := receive(t, consumer, "x", 1)
	b.pause()
	require.NoError(t, p.Finish())
	b.kill()

	require.Equal(t, []client.Result{client.Unknown}, results(t, shipped.Done(soon(t))), "its consumer has finished it")
	require.Equal(t, []client.Result{client.Failed}, results(t, unshipped.Done(soon(t))), "it never left its worker")
}

func TestAPassThatIsGivenUpIsLogged(t *testing.T) {
	a := newHost(t).worker("a")
	send(t, a.dial("producer"), message("a/x", 1, kib), message("a/x", 2, kib))
	for range 3 {
		a.awaitChannel("x", 2, 0)
		consumer := a.greeted()
		require.Len(t, askFor[*wire.Deliver](consumer, &wire.Recv{ID: 1, Channel: "x", Max: 2}).Passes, 2)
		consumer.Close()
	}
	a.stderr.await(t, `channel=x passes=2 deliveries=3 last_consumer="client bare`)
	require.Equal(t, 1, strings.Count(a.stderr.String(), "giving up"))
}

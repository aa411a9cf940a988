package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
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

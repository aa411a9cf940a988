package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAPassComesAgainAsRedeliveredIfItsConsumerLosesTheConnection(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	send(t, a.dial("writer"), message("a/x", 1, kib))
	send(t, b.dial("writer"), message("a/y", 2, kib))
	reader := a.clientProcess().do("recv x")
	reader.leaveFiles(0) // so that b's segment breaks the connection
	_, err := fmt.Fprintln(reader.orders, "recv y")
	require.NoError(t, err)
	reader.exits(1).complains("was lost")

	p, err := a.dial("next").Recv(soon(t), "x")
	require.NoError(t, err)
	require.True(t, p.Redelivered())
	require.NoError(t, p.Close())
}

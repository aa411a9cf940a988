package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// Every process here is number 1 of its own namespace, so a process id tells none from another.
func TestContainersThatShareOnlyTheDirectoryTransferAndCleanUp(t *testing.T) {
	h := newHost(t).unshared("--pid", "--ipc", "--mount-proc", "--kill-child")
	a, b := h.worker("a"), h.worker("b")
	require.Equal(t, []int{1, 1}, []int{a.status().PID, b.status().PID})

	writer, reader, survivor := a.clientProcess(), b.clientProcess(), b.clientProcess()
	writer.do("send b/x", mib).do("send b/y", 2*mib).do("reserve -", 4*mib)
	reader.do("recv x").do("verify").do("finish")
	survivor.do("recv y").do("verify").do("finish")
	a.awaitHeld("client child (pid 1), reserved", 4*mib)
	a.staysAt(7 * mib)

	writer.kill()
	a.staysAt(3 * mib)
	reader.kill()
	a.staysAt(2 * mib)
	b.kill()
	a.awaitHeld("client child (pid 1)", 2*mib)
	a.churn()
	survivor.do("verify").kill()
	awaitEmpty(a)

	a.kill()
	h.worker("a").clientProcess().do("send a/x", 8*mib).do("recv x").do("verify")
}

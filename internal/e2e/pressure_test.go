package e2e

import (
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestASendThatTimesOutNamesTheStalledReader(t *testing.T) {
	a := newHost(t).worker("a")
	writer, one, other, stalled := a.dial("writer"), a.dial("one"), a.dial("other"), a.clientProcess()
	for i := range 4 {
		send(t, writer, message("a/x a/y a/z", i, 2*mib))
		consume(t, one, "x", i)
		consume(t, other, "y", i)
		stalled.do("recv z").do("finish")
	}
	stalled.pause()
	err := writer.Send(within(t, time.Second), message("a/x", 4, 2*mib))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorIs(t, err, client.ErrFull)
	assert.Regexp(t, fmt.Sprintf(`client child \(pid %d\) has held 8.0 MiB for [1-9][\d.]+s`, stalled.pid()), err)

	receipt := writer.Start(soon(t), message("a/x", 5, 2*mib))
	a.awaitWaitingSends(1)
	stalled.kill()
	require.NoError(t, receipt.Accepted(soon(t)))
	consume(t, one, "x", 5)
}

func TestAFullArenaSpillsToUnnamedFiles(t *testing.T) {
	h := newHost(t)
	require.NoError(t, os.Mkdir(h.path("spill"), 0o700))
	const after = 400 * time.Millisecond
	a, b := h.worker("a", "--spill", "spill", "--spill-after", after.String()), h.worker("b")
	writer, reader := a.dial("writer"), b.dial("reader")
	send(t, writer, message("b/x", 1, 8*mib))
	start := time.Now()
	send(t, writer, message("b/x", 2, mib))
	assert.GreaterOrEqual(t, time.Since(start), after)
	send(t, writer, message("b/x", 3, 9*mib))

	assert.EqualValues(t, 10*mib, a.status().Arena.SpilledBytes)
	assert.Contains(t, h.run("status --worker a"), "spill files")
	assert.Empty(t, list(t, h.path("spill")))
	consume(t, reader, "x", 1, 2, 3)
	awaitEmpty(a, b)
}

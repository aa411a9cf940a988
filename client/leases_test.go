//go:build cgo

package client_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestLeasesAreCappedAndShownApart(t *testing.T) {
	a := startWorker(t)
	var most int64
	for i := range 12 {
		c := a.dial("writer")
		for range 6 {
			send(t, c, message("a/x", i, 64*kib))
			consume(t, c, "x", i)
			most = max(most, a.status().Arena.LentBytes)
		}
		if i == 0 {
			assert.Positive(t, most)
			assert.LessOrEqual(t, most, int64(8*mib/16), "lent to one client")
		}
		a.awaitUsed(0)
	}
	assert.LessOrEqual(t, most, int64(8*mib/8), "lent to all")
	a.await("takes back idle leases", func(s *client.Status) bool { return s.Arena.LentBytes == 0 })
}

func TestLeasesAreRecalledForASendThatNeedsThem(t *testing.T) {
	a := startWorker(t)
	busy, large := a.dial("busy"), a.dial("large")
	send(t, busy, message("a/x", 1, kib))
	consume(t, busy, "x", 1)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	streaming := background(t, func() error { // so that its lease is never idle
		for ctx.Err() == nil {
			_ = busy.Send(ctx, message("a/x", 1, 64))
			_, _ = busy.Purge(t.Context(), "a/x")
		}
		return nil
	})
	send(t, large, message("a/y", 2, 8*mib))
	consume(t, large, "y", 2)
	cancel()
	require.NoError(t, streaming())
}

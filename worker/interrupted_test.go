package worker_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/worker"
)

func TestAnInterruptedSendSaysWhetherItArrived(t *testing.T) {
	r := start(t, worker.Config{})
	c, want := r.dial(), hostTensor("x", random(64<<10))
	delay := time.Microsecond
	for interrupted := 0; interrupted < 1000; {
		ctx, cancel := context.WithTimeout(r.ctx, rand.N(2*delay))
		err := r.Send(ctx, to("a/in", want))
		if ctx.Err() != nil {
			interrupted++
		}
		cancel()
		if err == nil {
			delay -= delay / 8
			r.expect(c, "in", want)
			continue
		}
		delay += delay/8 + 1
		require.ErrorIs(t, err, context.DeadlineExceeded)
		arrived, purgeErr := c.Purge(r.ctx, "a/in")
		require.NoError(t, purgeErr)
		failure, _ := errors.AsType[*client.SendError](err)
		if failure == nil || failure.Outcomes[0].Result != client.Unknown {
			require.Zero(t, arrived, "the send said %v", err)
		}
	}
	r.awaitUse(0, 0)
}

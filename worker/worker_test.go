package worker_test

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/worker"
)

func TestBadConfigLeavesNothingBehind(t *testing.T) {
	for cause, config := range map[string]worker.Config{
		"worker name":   {Name: "../a", Device: "cpu"},
		"not auto, cpu": {Name: "a", Device: "tpu"},
		"channel limit": {Name: "a", Device: "cpu", ChannelLimit: -1},
		"capacity":      {Name: "a", Device: "cpu", Arena: -1},
	} {
		config.Dir = t.TempDir()
		_, err := worker.Start(config)
		require.ErrorContains(t, err, cause)
		left, err := os.ReadDir(config.Dir)
		require.NoError(t, err)
		require.Empty(t, left)
	}
}

func TestFullArenaFailsEachKindOfSendInItsOwnWay(t *testing.T) {
	a := start(t, worker.Config{Arena: mib})
	whole := hostTensor("whole", random(mib))
	require.NoError(t, a.Send(a.ctx, to("a/in", whole)))

	require.ErrorIs(t, a.TrySend(a.ctx, to("a/in", whole)), client.ErrFull)
	require.ErrorIs(t, a.Send(a.ctx, to("a/in", whole, hostTensor("more", []byte{1}))), client.ErrTooLarge)
	ctx, cancel := context.WithCancel(a.ctx)
	cancelled, waiting := a.Start(ctx, to("a/in", whole)), a.Start(a.ctx, to("a/in", whole))
	cancel()
	err := cancelled.Accepted(a.ctx)
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorContains(t, err, "channel in has held 1")

	c := a.dial()
	a.expect(c, "in", whole)
	require.NoError(t, waiting.Accepted(a.ctx))
	a.expect(c, "in", whole)
	a.awaitUse(0, 0)
}

func TestCloseEndsSendsAndKeepsViews(t *testing.T) {
	a := start(t, worker.Config{Arena: mib})
	whole := hostTensor("whole", random(mib))
	delivered, waiting := a.Start(a.ctx, to("a/in", whole)), a.Start(a.ctx, to("a/in", whole))
	pass, err := a.dial().Recv(a.ctx, "in")
	require.NoError(t, err)

	require.NoError(t, a.Close())
	require.ErrorIs(t, delivered.Done(a.ctx), client.ErrClosed)
	require.ErrorIs(t, waiting.Accepted(a.ctx), client.ErrClosed)
	require.ErrorIs(t, a.Send(a.ctx, to("a/in", whole)), client.ErrClosed)
	require.Equal(t, "stopped", a.Status().State)
	require.Equal(t, whole.Data, pass.Tensors()[0].Data)
	require.NoError(t, pass.Release())
}

func TestIdleSegmentIsRetiredAndALaterOneShared(t *testing.T) {
	a := start(t, worker.Config{Arena: 4 * mib, Segment: mib, RetireAfter: time.Millisecond})
	b := start(t, worker.Config{Name: "b", Dir: a.dir})
	c := b.dial()
	for range 3 {
		large := hostTensor("large", random(2*mib))
		require.NoError(t, a.Send(a.ctx, to("b/in", large)))
		b.expect(c, "in", large)
		require.Eventually(t, func() bool { return a.Status().Arena.CapacityBytes == mib }, waitLimit, time.Millisecond)
	}
}

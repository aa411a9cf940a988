package core_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestAWorkerIsNotIdleWhileAPeerNeedsIt(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, b := linked(s)
		producer := a.Client("producer")
		require.False(s, a.DrainIfIdle(), "it has a client")
		producer.Send(pass("b/x", 1, kib))
		producer.Die()
		require.False(s, a.DrainIfIdle(), "it has the pass's bytes")
		require.False(s, b.DrainIfIdle(), "it queues the pass")

		consumer := b.Client("consumer")
		consumer.Consume("x", 1)
		require.True(s, a.Idle())
		b.Stopped = true
		require.True(s, a.DrainIfIdle())
		late := consumer.Start(pass("a/x", 2, kib))
		b.Stopped = false
		s.Settle()
		require.ErrorIs(s, late.Done(), wire.Unavailable, "a pass that crosses the exit is refused")
	})
}

func TestAnAddressWithNoWorkerSharesTheOrderOfItsFullForm(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a := s.Worker("a")
		a.SetChannelLimit(2 * kib)
		c := a.Client("both")
		c.Send(pass("x", 1, kib))
		c.Start(pass("a/x", 2, 2*kib))
		c.Start(pass("x", 3, kib))
		c.Consume("x", 1, 2, 3)
		s.RequireIdle()
	})
}

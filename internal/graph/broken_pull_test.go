package graph_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/testutil/remotetest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestARequestWhoseLastOutputCannotBePulledFails(t *testing.T) {
	coretest.Run(t, func(s *coretest.Script) {
		a, graphs := newWorker(s, "a")
		b, _ := newWorker(s, "b")
		remotetest.Link(s, a, b)
		deploy(s, graphs, chain)
		p := &pipeline{s, a, b, attach(s, a, "first"), attach(s, b, "second"), a.Client("client")}

		stalled, breakPull := context.WithCancel(s.Context())
		a.BeforePull = func(context.Context) error {
			<-stalled.Done()
			return errors.New("connection reset")
		}
		request := submit(p.client, 1, 0)
		p.first.step(1, pulled)
		p.second.step(1, pulled) // b's word that it is done now waits behind the output
		breakPull()
		s.Settle()
		require.ErrorIs(s, request.Done(), wire.Lost)
		require.Empty(s, coretest.Read[*wire.Output](p.client))

		a.BeforePull = nil
		p.succeeds(2)
		s.RequireIdle()
	})
}

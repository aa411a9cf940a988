// Package remotetest puts the workers of a coretest.Script on different hosts.
package remotetest

import (
	"context"
	"errors"
	"slices"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/remote"
	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Worker is a worker that can reach other hosts.
type Worker struct {
	*coretest.Worker
	Remote *remote.Feature
	// BeforePull, if it is not nil, may delay or fail each of the worker's pulls.
	BeforePull func(context.Context) error
}

// NewWorker starts a worker.
func NewWorker(s *coretest.Script, name string) *Worker {
	w := s.Worker(name)
	return &Worker{Worker: w, Remote: core.Add(w.Core, remote.New(w.Core))}
}

// Link links two workers of different hosts.
func Link(s *coretest.Script, a, b *Worker) {
	ends := map[*coretest.Worker]transport{a.Worker: {a, b}, b.Worker: {b, a}}
	s.LinkWith(a.Worker, b.Worker, func(w *coretest.Worker, hello *wire.PeerHello, out wire.Outbox) *core.Peer {
		return ends[w].to.Remote.Link(hello, out, ends[w])
	})
}

type transport struct{ to, from *Worker }

func (t transport) Pull(ctx context.Context, shipment uint64, runs [][]byte, _ *bulk.Progress) error {
	if t.to.BeforePull != nil {
		if err := t.to.BeforePull(ctx); err != nil {
			return err
		}
	}
	source, done, ok := t.from.Remote.OpenShipment(t.from.Peer(t.to.Worker), shipment)
	defer done()
	if !ok {
		return errors.New("the shipment is gone")
	}
	bulk.Fill(runs, slices.Concat(source...))
	return nil
}

package worker

import (
	"os"

	"github.com/tensorferry/tensorferry/internal/cache"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/graph"
	"github.com/tensorferry/tensorferry/internal/jobs"
	"github.com/tensorferry/tensorferry/internal/pool/member"
	"github.com/tensorferry/tensorferry/internal/queues"
	"github.com/tensorferry/tensorferry/internal/reload"
	"github.com/tensorferry/tensorferry/internal/remote"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/transport/peer"
	"github.com/tensorferry/tensorferry/internal/weights"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// features are those that the worker itself calls.
type features struct {
	remote  *remote.Feature
	graphs  *graph.Feature
	jobs    *jobs.Feature
	weights *weights.Feature
	caches  *cache.Feature
}

// addFeatures gives the core its features, and each what it needs of another. A new feature is one more line here.
func (w *Worker) addFeatures(config Config) {
	c := w.core
	w.remote = core.Add(c, remote.New(c))
	w.graphs = core.Add(c, graph.New(c))
	w.remote.Mailbox = w.graphs.Mailbox()
	w.weights = core.Add(c, weights.New(c, config.Cache, w.neighbours))
	w.jobs = core.Add(c, jobs.New(c, jobs.Config{
		Profile: *w.profile.Load(), Limit: config.MaxJobs, Host: member.HostID(w.dir.Path()),
		Lost: func() ([]string, bool) { return lostMembers(w) },
		Wake: w.demand.wake, Neighbours: w.neighbours, Graphs: w.graphs.Names, Weights: w.weights.Available,
		PinWeights: func(hashes []string, notify func(wire.Error)) jobs.Pin { return w.weights.Pin(hashes, notify) },
	}))
	c.Do(func() { w.weights.OnChange = w.jobs.WeightsChanged })
	w.caches = core.Add(c, cache.New(c, cache.Config{
		Budget: config.Cache, Weights: w.weights, Neighbours: w.neighbours,
		Dir: config.Spill, DiskLimit: config.CacheDisk,
	}))
	core.Add(c, reload.New(c, w.reload))
	core.Add(c, queues.New(c))
}

// links gives the mesh's links to the core.
type links struct {
	*core.Core
	remote *remote.Feature
}

func (l links) Up(hello *wire.PeerHello, out wire.Outbox, pipe *os.File, puller *bulk.Puller) peer.Receiver {
	if puller != nil {
		return link{l, l.remote.Link(hello, out, puller)}
	}
	return link{l, l.PeerUp(hello, out, pipe, nil)}
}

type link struct {
	to   links
	peer *core.Peer
}

func (l link) Handle(frames []wire.Received) error { return l.to.HandlePeer(l.peer, frames) }
func (l link) Down(cause error)                    { l.to.PeerDown(l.peer, cause) }
func (l link) Released()                           { l.to.PeerReleased(l.peer) }

func (l link) OpenShipment(id uint64) ([][]byte, func(), bool) {
	return l.to.remote.OpenShipment(l.peer, id)
}

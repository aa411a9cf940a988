package worker

import (
	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// deploy carries out a client's Deploy. Without a pool, labels can only choose this worker.
func (w *Worker) deploy(f *wire.Deploy) error {
	g, err := spec.Compile("the graph file", f.Source)
	if err != nil {
		return wire.Errorf(wire.Invalid, "%v", err)
	} else if w.pool != nil {
		return w.pool.deploy(g, f.Replace)
	}
	workers, err := state.PlaceAlone(g, w.name, w.posts())
	if err != nil {
		return err
	}
	return w.graphs.Deploy(g, workers, f.Replace)
}

package runtime

import (
	"encoding/binary"
	"slices"

	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxRoutings = 256 // remembered

// routing is this worker's view of one choice of replicas. Requests
// with the same choice share one, and it never changes.
type routing struct {
	replicas []uint64          // by stage
	groups   [][]spec.WorkerID // by stage
	ranks    []int             // this worker's, by stage; -1 if it is not in the group
	workers  []spec.WorkerID
	leaders  []spec.WorkerID // of the groups that this worker follows in
	loops    [][]loopRouting // by walk and loop
}

type loopRouting struct {
	members int             // direct ones that have a node on this worker
	workers []spec.WorkerID // that have a node in it
}

func (rt *Runtime) routingFor(replicas []uint64) *routing {
	var key []byte
	for _, replica := range replicas {
		key = binary.AppendUvarint(key, replica)
	}
	if known := rt.routings[string(key)]; known != nil {
		return known
	}
	if len(rt.routings) >= maxRoutings {
		clear(rt.routings)
	}
	ro := &routing{replicas: slices.Clone(replicas)}
	for i, stage := range rt.graph.Stages {
		group := stage.Replicas[replicas[i]]
		rank := slices.Index(group, rt.self)
		ro.groups = append(ro.groups, group)
		ro.ranks = append(ro.ranks, rank)
		ro.workers = union(ro.workers, group)
		if rank > 0 {
			ro.leaders = union(ro.leaders, group[:1])
		}
	}
	for _, walk := range rt.graph.Walks {
		loops := make([]loopRouting, len(walk.Loops))
		for _, loop := range slices.Backward(walk.Loops) { // inner ones first
			own := &loops[loop.Index]
			for _, n := range loop.Nodes {
				own.workers = union(own.workers, ro.groupOf(n))
				if ro.runs(n) {
					own.members++
				}
			}
			for _, inner := range loop.Loops {
				own.workers = union(own.workers, loops[inner.Index].workers)
				if loops[inner.Index].members > 0 {
					own.members++
				}
			}
		}
		ro.loops = append(ro.loops, loops)
	}
	rt.routings[string(key)] = ro
	return ro
}

func union(set, more []spec.WorkerID) []spec.WorkerID {
	for _, w := range more {
		if !slices.Contains(set, w) {
			set = append(set, w)
		}
	}
	return set
}

func (ro *routing) groupOf(n *spec.Node) []spec.WorkerID { return ro.groups[n.Stage.Index] }
func (ro *routing) rankIn(n *spec.Node) int              { return ro.ranks[n.Stage.Index] }
func (ro *routing) runs(n *spec.Node) bool               { return ro.rankIn(n) >= 0 }

// feeds reports whether the worker from[rank] sends any of a signal to to[j].
//
// A replicated signal goes from a rank to itself, and from rank 0 to those outside
// the source group. Of a sharded one, source i has the span [iD, (i+1)D) and
// destination j needs [jS, (j+1)S), with S sources and D destinations.
func feeds(from []spec.WorkerID, rank int, to []spec.WorkerID, j int, axis spec.Axis) bool {
	if axis == 0 {
		return to[j] == from[rank] || rank == 0 && !slices.Contains(from, to[j])
	}
	s, d := len(from), len(to)
	return max(rank*d, j*s) < min((rank+1)*d, (j+1)*s)
}

// shardFor returns what a rank, of s sources, gives to the j-th of d destinations that it feeds.
func shardFor(rank, s, j, d int, axis spec.Axis) (cut, wire.Shard) {
	low, high := max(rank*d, j*s), min((rank+1)*d, (j+1)*s)
	first, last := j*s/d, ((j+1)*s-1)/d
	c := cut{axis: axis, from: int64(low - rank*d), to: int64(high - rank*d), over: int64(d), sources: int64(s)}
	return c, wire.Shard{Part: uint32(rank - first), Parts: uint32(last - first + 1)}
}

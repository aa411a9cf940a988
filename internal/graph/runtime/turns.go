package runtime

import (
	"cmp"
	"container/heap"

	"github.com/tensorferry/tensorferry/internal/graph/spec"
)

// turn is a node's place among those of its runner.
type turn struct {
	node    *spec.Node
	order   int    // among the runner's nodes
	lastRun uint64 // as last seen; the true one is never less
	listed  bool
}

// turns is a heap of a runner's nodes, least recently run first. It has every one
// with a ready request. Others, and those that have run since, are dealt with at the top.
type turns []*turn

func (h turns) Len() int      { return len(h) }
func (h turns) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h turns) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(h[i].lastRun, h[j].lastRun), cmp.Compare(h[i].order, h[j].order)) < 0
}
func (h *turns) Push(t any) { *h = append(*h, t.(*turn)) }
func (h *turns) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}

// noteReady says that a node of the runner may have a ready request.
func (r *Runner) noteReady(n *spec.Node) {
	r.dirty = true
	if t := r.turnOf[n.ID]; t != nil && !t.listed {
		t.listed = true
		heap.Push(&r.turns, t)
	}
}

// scan returns the runner's least recently run node that has a ready request, but for one.
func (rt *Runtime) scan(r *Runner, except *spec.Node) *spec.Node {
	for len(r.turns) > 0 {
		switch t := r.turns[0]; {
		case rt.ready[t.node.ID].Len() == 0:
			t.listed = false
			heap.Pop(&r.turns)
		case t.lastRun != rt.lastRun[t.node.ID]:
			t.lastRun = rt.lastRun[t.node.ID]
			heap.Fix(&r.turns, 0)
		case t.node == except:
			heap.Pop(&r.turns)
			next := rt.scan(r, nil)
			heap.Push(&r.turns, t)
			return next
		default:
			return t.node
		}
	}
	return nil
}

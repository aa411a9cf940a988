package core

import (
	"maps"
	"slices"

	"github.com/tensorferry/tensorferry/internal/label"
)

// PlacedNode is a node that a graph places on this worker.
type PlacedNode struct {
	Graph, Node string
	Running     bool
	Busy        bool            // a request of its graph is under way here
	LastEnd     string          // how its last runner ended, if one has
	labels      *label.Selector // nil if the file names the worker
}

// Suits reports whether the node may be given to a post.
func (n PlacedNode) Suits(p label.Post) bool {
	return p.Serves(n.Graph, n.Node) && (n.labels == nil || n.labels.Matches(p.Profile))
}

// PlacedNodes lists each once, whether its instance serves, waits to replace that, or finishes its requests.
func (c *Core) PlacedNodes() (nodes []PlacedNode) {
	c.lock()
	defer c.unlock()
	for _, name := range slices.Sorted(maps.Keys(c.lineages)) {
		busy := slices.ContainsFunc(c.lineages[name].instances, func(d *deployment) bool { return d.runtime.Busy() })
		seen := make(map[string]bool)
		for _, d := range slices.Backward(c.lineages[name].instances) {
			d.runtime.Runners(func(node string, labels *label.Selector, running bool, lastEnd string) {
				if !seen[node] {
					seen[node], nodes = true, append(nodes, PlacedNode{name, node, running, busy, lastEnd, labels})
				}
			})
		}
	}
	return nodes
}

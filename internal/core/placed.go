package core

import "github.com/tensorferry/tensorferry/internal/label"

// PlacedNode is a node that a graph places on this worker.
type PlacedNode struct {
	Graph, Node string
	Running     bool
}

// Suits reports whether the node may be given to a post.
func (n PlacedNode) Suits(p label.Post) bool { return p.Serves(n.Graph, n.Node) }

// PlacedNodes lists them.
func (c *Core) PlacedNodes() (nodes []PlacedNode) {
	c.Runners(func(graph, node string, running bool, _ string) {
		nodes = append(nodes, PlacedNode{graph, node, running})
	})
	return nodes
}

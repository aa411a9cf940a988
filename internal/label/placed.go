package label

// PlacedNode is a node that a graph places on a worker.
type PlacedNode struct {
	Graph, Node string
	Running     bool
	Busy        bool      // a request of its graph is under way there
	LastEnd     string    // how its last runner ended, if one has
	Labels      *Selector // nil if the file names the worker
}

// Suits reports whether the node may be given to a post.
func (n PlacedNode) Suits(p Post) bool {
	return p.Serves(n.Graph, n.Node) && (n.Labels == nil || n.Labels.Matches(p.Profile))
}

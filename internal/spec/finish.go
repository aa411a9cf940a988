package spec

import "slices"

// finish checks what needs all the edges, and derives what the runtime looks up.
func (c *compiler) finish() {
	for _, n := range c.Nodes {
		for _, in := range n.Inputs {
			if in.Stream != nil {
				c.finishConsumer(n, in.Stream)
			} else {
				c.finishInput(n, in)
			}
		}
		n.findAhead()
	}
	for _, s := range c.Streams {
		switch s.Producer {
		case nil:
			c.errorf(c.places[s], "nothing feeds stream %q", s.Name)
		case s.Consumer:
			c.errorf(c.places[s], "stream %q must join two partitions, and both its ends are in %q",
				s.Name, s.Producer.Name)
		}
	}
	edges := make(map[string]int)
	for _, r := range c.Results {
		edges[r.Name]++
	}
	for _, r := range c.Results {
		walk := r.From.Node.Walk
		again := slices.Contains(walk.Partition.Order[slices.Index(walk.Partition.Order, walk)+1:], walk)
		r.Repeats = again || edges[r.Name] > 1 || r.Loop.Parent != nil || len(walk.Drives) > 0 || r.From.Accumulates
	}
}

func (c *compiler) finishConsumer(n *Node, s *Stream) {
	if s.Stage != nil && (s.Stage != n.Stage || s.Consumer != n.Walk.Partition) {
		c.errorf(c.places[n],
			"node %q reads a stream, so its placement and partition must be the same in every walk", n.Name)
	}
	s.Reader, s.Stage, s.Consumer = n.NameID, n.Stage, n.Walk.Partition
	if n.Loop.Parent == nil && s.Endless {
		c.errorf(c.places[n], "stream %q is endless, so node %q must be in a loop that it can stop",
			s.Name, n.Name)
	} else if n.Loop.Parent == nil {
		n.Walk.Drives = append(n.Walk.Drives, s)
	}
}

// finishInput makes sure that an input has exactly one value in every iteration.
func (c *compiler) finishInput(n *Node, in *Input) {
	if !slices.ContainsFunc(in.Slots, func(s *Slot) bool { return !s.Back }) {
		c.takeFromOutside(n, in)
	}
	slices.SortStableFunc(in.Slots, func(a, b *Slot) int { return len(b.Loop.Chain) - len(a.Loop.Chain) })
	for i, s := range in.Slots {
		if i > 0 && (!in.Slots[i-1].Back || in.Slots[i-1].Loop == s.Loop) {
			c.errorf(c.places[in], "input %q of node %q would get two values at once: %s, and %s",
				in.Name, n.Name, in.Slots[i-1].origin(), s.origin())
			return
		}
		// Each back edge before it covers one deeper loop. Any other reads the same value again.
		depth := len(s.Loop.Chain)
		s.Held = len(n.Loop.Chain)-depth > i
		if s.Held {
			entered := n.Loop.Chain[depth]
			entered.Holds = append(entered.Holds, s)
		}
	}
}

func (s *Slot) origin() string {
	if s.From == nil {
		return "the walk's input"
	}
	return s.From.Node.Name + "." + s.From.Name
}

func (c *compiler) takeFromOutside(n *Node, in *Input) {
	w := n.Walk
	if !AnyPersists(w.Partition.Order, in.Name) && !slices.Contains(c.Inputs, in.Name) {
		c.errorf(c.places[in], `nothing gives input %q of node %q its first value: `+
			`no edge, no "persist" in partition %q, and not the graph's "inputs"`,
			in.Name, n.Name, w.Partition.Name)
	}
	outside := w.input(in.Name)
	if outside == nil {
		outside = &WalkInput{Name: in.Name}
		w.Inputs = append(w.Inputs, outside)
	}
	outside.Slots = append(outside.Slots, addSlot(n, in, nil, w.Loops[0], false))
}

func (n *Node) findAhead() {
	for _, out := range n.Outputs {
		for _, s := range out.Slots {
			t := s.Node
			allowed := n.Speculates && t.Speculates && t.Stage == n.Stage && (!s.Back || t.Loop == n.Loop)
			known := slices.ContainsFunc(n.Ahead, func(other *Slot) bool { return other.Node == t })
			if allowed && !known && (n.Stage.Group == 1 || t == n && n.feedsItself()) {
				n.Ahead = append(n.Ahead, s)
			}
		}
	}
}

// feedsItself reports whether no other member of its loop has a back edge to a node.
// Only then can a group speculate: a rank that stops the loop drops such an edge,
// and a follower could lack what its leader has.
func (n *Node) feedsItself() bool {
	fromOther := func(s *Slot) bool { return s.Node == n && s.Back && (s.From.Node != n || s.From.Loop != nil) }
	return !slices.ContainsFunc(n.Loop.Slots, fromOther)
}

package arena

// holes is a set of free byte ranges, no two of which touch. It is a treap
// ordered by address, in which each node knows the largest aligned size that
// its subtree can give, so the first fit is found in one descent.
//
// Nodes live in a slice and refer to each other by index. That hides them from
// the garbage collector and makes a clone one copy. Index 0 stands for no node.
type holes struct {
	nodes  []hole
	root   int32
	unused int32  // list of recycled nodes, linked by left
	random uint32 // xorshift state for priorities
	bytes  int64  // sum of all ranges
}

type hole struct {
	start, end  int64
	best        int64 // largest usable() in this subtree
	left, right int32
	priority    uint32
}

// usable returns the size of the aligned part of the hole.
func (h *hole) usable() int64 { return max(alignDown(h.end)-alignUp(h.start), 0) }

// newHoles returns the set of one range, [0, size), with room for n nodes.
func newHoles(size int64, n int) holes {
	t := holes{nodes: make([]hole, 1, n+1), random: 0x9e3779b9}
	t.insert(0, size)
	return t
}

// copyFrom makes t a clone of from, in t's own storage.
func (t *holes) copyFrom(from *holes) {
	nodes := append(t.nodes[:0], from.nodes...)
	*t = *from
	t.nodes = nodes
}

// largest returns the largest aligned size that can be taken.
func (t *holes) largest() int64 { return t.nodes[t.root].best }

// firstFit returns the lowest hole that can give size bytes, where
// 0 < size <= t.largest().
func (t *holes) firstFit(size int64) hole {
	for h := &t.nodes[t.root]; ; {
		switch {
		case t.nodes[h.left].best >= size:
			h = &t.nodes[h.left]
		case h.usable() >= size:
			return *h
		default:
			h = &t.nodes[h.right]
		}
	}
}

// take removes size bytes from the first aligned address in h, and returns it.
func (t *holes) take(h hole, size int64) int64 {
	start := alignUp(h.start)
	end := start + size
	switch {
	case start > h.start:
		t.resize(t.root, h.start, h.start, start)
		if end < h.end {
			t.insert(end, h.end)
		}
	case end < h.end:
		t.resize(t.root, h.start, end, h.end)
	default:
		t.root = t.remove(t.root, h.start)
	}
	return start
}

// overlaps reports whether any byte of [start, end) is in the set.
func (t *holes) overlaps(start, end int64) bool {
	prev, _ := t.around(end - 1)
	return prev != 0 && t.nodes[prev].end > start
}

// add puts [start, end) in the set. Any part of it may be there already.
func (t *holes) add(start, end int64) {
	prev, next := t.around(start)
	for next != 0 && t.nodes[next].start <= end {
		end = max(end, t.nodes[next].end)
		t.root = t.remove(t.root, t.nodes[next].start)
		_, next = t.around(start)
	}
	if h := t.nodes[prev]; prev != 0 && h.end >= start {
		t.resize(t.root, h.start, h.start, max(end, h.end))
	} else {
		t.insert(start, end)
	}
}

// around returns the last hole that starts at or before address, and the next.
func (t *holes) around(address int64) (prev, next int32) {
	for n := t.root; n != 0; {
		if h := &t.nodes[n]; h.start <= address {
			prev, n = n, h.right
		} else {
			next, n = n, h.left
		}
	}
	return prev, next
}

// resize changes the hole that starts at key, which must keep its place in the
// order.
func (t *holes) resize(n int32, key, start, end int64) {
	switch h := &t.nodes[n]; {
	case key < h.start:
		t.resize(h.left, key, start, end)
	case key > h.start:
		t.resize(h.right, key, start, end)
	default:
		t.bytes += (end - start) - (h.end - h.start)
		h.start, h.end = start, end
	}
	t.refresh(n)
}

func (t *holes) insert(start, end int64) {
	n := t.unused
	if n != 0 {
		t.unused = t.nodes[n].left
	} else {
		n = int32(len(t.nodes))
		t.nodes = append(t.nodes, hole{})
	}
	t.random ^= t.random << 13
	t.random ^= t.random >> 17
	t.random ^= t.random << 5
	t.nodes[n] = hole{start: start, end: end, priority: t.random}
	t.bytes += end - start
	t.root = t.link(t.root, n)
}

// link puts the new node n in the subtree at root, and returns the new root.
func (t *holes) link(root, n int32) int32 {
	switch h, added := &t.nodes[root], &t.nodes[n]; {
	case root == 0 || added.priority > h.priority:
		added.left, added.right = t.split(root, added.start)
		root = n
	case added.start < h.start:
		h.left = t.link(h.left, n)
	default:
		h.right = t.link(h.right, n)
	}
	t.refresh(root)
	return root
}

// remove deletes the hole that starts at key, and returns the new root.
func (t *holes) remove(root int32, key int64) int32 {
	switch h := &t.nodes[root]; {
	case key < h.start:
		h.left = t.remove(h.left, key)
	case key > h.start:
		h.right = t.remove(h.right, key)
	default:
		joined := t.join(h.left, h.right)
		t.bytes -= h.end - h.start
		h.left, t.unused = t.unused, root
		return joined
	}
	t.refresh(root)
	return root
}

// split divides a subtree into the holes that start below key and the others.
func (t *holes) split(root int32, key int64) (low, high int32) {
	if root == 0 {
		return 0, 0
	}
	if h := &t.nodes[root]; h.start < key {
		low = root
		h.right, high = t.split(h.right, key)
	} else {
		high = root
		low, h.left = t.split(h.left, key)
	}
	t.refresh(root)
	return low, high
}

// join is the inverse of split.
func (t *holes) join(low, high int32) int32 {
	if low == 0 || high == 0 {
		return low | high
	}
	root := low
	if l, h := &t.nodes[low], &t.nodes[high]; l.priority > h.priority {
		l.right = t.join(l.right, high)
	} else {
		root = high
		h.left = t.join(low, h.left)
	}
	t.refresh(root)
	return root
}

func (t *holes) refresh(n int32) {
	h := &t.nodes[n]
	h.best = max(h.usable(), t.nodes[h.left].best, t.nodes[h.right].best)
}

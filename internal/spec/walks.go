package spec

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// The destinations that are not nodes.
const (
	toClient  = "client"
	toPersist = "persist"
	toNowhere = "nowhere"
)

const maxSections = 64 // nested

// path is a member's position in the sections of its walk.
type path []position

type position struct {
	index    int
	parallel bool
}

// precedes reports whether the file puts p before other in a sequence.
func (p path) precedes(other path) bool {
	for i := range min(len(p), len(other)) {
		if p[i] != other[i] {
			return !p[i].parallel && p[i].index < other[i].index
		}
	}
	return false
}

// unresolved is an output whose destinations have yet to be looked up.
type unresolved struct {
	output       *Output
	member       any // the *Node or *Loop whose output it is
	in           *Loop
	destinations []*yaml.Node
}

func (c *compiler) readWalks(node *yaml.Node) {
	for i, p := range c.pairs(node, "walks") {
		w := &Walk{Index: i, Name: c.name(p.key, "a walk"), Loops: []*Loop{{Max: 1}}, Persists: map[string]*Output{}}
		c.Walks = append(c.Walks, w)
		c.places[w] = p.key
		c.readSections(w, w.Loops[0], p.value, nil, false)
		if len(w.Nodes) == 0 && len(c.mistakes) == 0 {
			c.errorf(p.key, "walk %q has no node", w.Name)
		}
	}
}

func (c *compiler) readSections(w *Walk, in *Loop, list *yaml.Node, at path, parallel bool) {
	for i, section := range items(list) {
		here := append(slices.Clone(at), position{i, parallel})
		has := func(key string) bool { return valueOf(section, key) != nil }
		switch {
		case len(here) > maxSections:
			c.errorf(section, "sections nest more than %d deep, which is the limit", maxSections)
		case len(c.Nodes) >= maxNodes:
			c.errorf(section, "the graph has more than %d nodes, which is the limit", maxNodes)
			return
		case section.Kind == yaml.SequenceNode:
			c.readSections(w, in, section, here, false)
		case has("node"):
			c.readNode(w, in, section, here)
		case has("loop"):
			c.readLoop(w, in, section, here)
		case has("parallel"):
			c.readSections(w, in, c.fields(section, "a parallel section", "parallel")["parallel"], here, true)
		case has("sequence"):
			c.readSections(w, in, c.fields(section, "a sequence", "sequence")["sequence"], here, false)
		default:
			c.errorf(section, `expected a section that starts with "node:", "loop:", "parallel:" or "sequence:"`)
		}
	}
}

// newName reads the name of a node or a loop, which must be new to its walk.
func (c *compiler) newName(w *Walk, at *yaml.Node, what string) string {
	name := c.name(at, what)
	if slices.Contains([]string{toClient, toPersist, toNowhere}, name) {
		c.errorf(at, "%q is a destination, and cannot name %s", name, what)
	} else if name != "" && (w.node(name) != nil || w.Loop(name) != nil) {
		c.errorf(at, "walk %q has a node or a loop named %q already", w.Name, name)
	}
	return name
}

func (c *compiler) readNode(w *Walk, in *Loop, section *yaml.Node, at path) {
	f := c.fields(section, "a node", "node", "inputs", "outputs", "speculate", "memory", "layers", "stages", "carry")
	name := c.newName(w, f["node"], "a node")
	needs := c.readNeeds(name, f)
	if _, known := c.names[name]; !known {
		c.names[name] = NameID(len(c.Names))
		c.Names = append(c.Names, name)
		c.Needs = append(c.Needs, needs)
	}
	n := &Node{Name: name, NameID: c.names[name], Walk: w, Loop: in, Speculates: c.flag(f["speculate"], "speculate")}
	c.addNode(n, f["node"], at)
	inputs, outputs := items(f["inputs"]), c.pairs(f["outputs"], "outputs")
	carry := items(cmp.Or(f["carry"], f["inputs"]))
	switch {
	case max(len(inputs), len(outputs), len(carry)) > maxPorts:
		c.errorf(section, "node %q has more than %d inputs or outputs, which is the limit", name, maxPorts)
		return
	case len(c.Nodes)+needs.Stages-1 > maxNodes:
		c.errorf(section, "the graph has more than %d nodes and stages, which is the limit", maxNodes)
		return
	case needs.Stages > 1 && len(carry) == 0:
		c.errorf(section, `node %q needs "carry", the signals that each stage gives the next`, name)
	}
	c.readInputs(n, inputs)
	for !c.isLastStage(n) && len(c.mistakes) == 0 {
		n = c.addNextStage(n, carry, at)
	}
	for i, p := range outputs {
		out := &Output{Name: c.name(p.key, "an output"), Index: i, Node: n}
		n.Outputs = append(n.Outputs, out)
		c.unresolved = append(c.unresolved, unresolved{out, n, in, items(p.value)})
	}
}

// addNode numbers a node, and adds it to its walk and its loop.
func (c *compiler) addNode(n *Node, declared *yaml.Node, at path) {
	n.ID, n.Index = NodeID(len(c.Nodes)), len(n.Walk.Nodes)
	addTo(n, &c.Nodes, &n.Walk.Nodes, &n.Loop.Nodes)
	c.places[n], c.paths[n] = declared, at
}

func (c *compiler) readInputs(n *Node, list []*yaml.Node) {
	for _, item := range list {
		input := &Input{Name: c.name(item, "an input")}
		if n.input(input.Name) != nil {
			c.errorf(item, "node %q lists input %q twice", n.Name, input.Name)
		}
		n.Inputs = append(n.Inputs, input)
		c.places[input] = item
	}
}

func (c *compiler) readLoop(w *Walk, in *Loop, section *yaml.Node, at path) {
	f := c.fields(section, "a loop", "loop", "max", "body", "final", "accumulate")
	l := &Loop{Index: len(w.Loops), Name: c.newName(w, f["loop"], "a loop"), Parent: in}
	l.Chain = append(slices.Clone(in.Chain), l)
	addTo(l, &w.Loops, &in.Loops)
	c.paths[l] = at
	if len(l.Chain) > maxDepth {
		c.errorf(section, "loops nest more than %d deep, which is the limit", maxDepth)
		return
	} else if f["max"] == nil {
		c.errorf(section, "loop %q needs \"max\", its most iterations", l.Name)
	}
	l.Max = uint32(c.numberOr(f["max"], "max", 1, math.MaxInt32, 1))
	before := len(c.mistakes)
	c.readSections(w, l, f["body"], at, false)
	if len(c.mistakes) > before {
		return
	}
	if len(l.Nodes)+len(l.Loops) == 0 {
		c.errorf(section, "loop %q has no node in its \"body\"", l.Name)
	}
	for _, kind := range []string{"final", "accumulate"} {
		for _, p := range c.pairs(f[kind], kind) {
			c.readLoopOutput(w, l, p, kind == "accumulate")
		}
	}
}

// readLoopOutput reads SIGNAL or MEMBER.SIGNAL, and its destinations.
func (c *compiler) readLoopOutput(w *Walk, l *Loop, p pair, accumulates bool) {
	var found []*Output
	var known []string
	look := func(member string, outputs []*Output) {
		for _, out := range outputs {
			known = append(known, out.Name)
			if p.key.Value == out.Name || p.key.Value == member+"."+out.Name {
				found = append(found, out)
			}
		}
	}
	for _, n := range l.Nodes {
		if c.isLastStage(n) {
			look(n.Name, n.Outputs)
		}
	}
	for _, inner := range l.Loops {
		look(inner.Name, inner.Outputs)
	}
	switch {
	case len(found) == 0:
		c.unknown(p.key, "no member of the loop has an output", p.key.Value, known)
	case len(found) > 1:
		c.errorf(p.key, "several members of loop %q have an output %q; write MEMBER.%[2]s", l.Name, p.key.Value)
	case slices.ContainsFunc(l.Outputs, func(out *Output) bool { return out.Name == found[0].Name }):
		c.errorf(p.key, "loop %q has an output %q already; final and accumulated outputs need distinct names",
			l.Name, found[0].Name)
	default:
		out := &Output{Name: found[0].Name, Index: w.Caches, Node: found[0].Node, Loop: l, Accumulates: accumulates}
		w.Caches++
		addTo(out, &l.Outputs, &found[0].Caches)
		c.unresolved = append(c.unresolved, unresolved{out, l, l.Parent, items(p.value)})
	}
}

// connect turns destinations into edges.
func (c *compiler) connect() {
	for _, w := range c.unresolved {
		w.output.Axis = c.AxisOf(w.output.Name)
		for _, at := range w.destinations {
			target, name, renamed := strings.Cut(c.text(at, "a destination"), ".")
			if !renamed {
				name = w.output.Name
			}
			if at.Kind == yaml.ScalarNode && !isName(name) {
				c.errorf(at, "%.80q is not NODE, NODE.INPUT, client, persist or nowhere", at.Value)
			} else if at.Kind == yaml.ScalarNode {
				c.addEdge(w, at, target, name)
			}
		}
	}
}

func (c *compiler) addEdge(w unresolved, at *yaml.Node, target, name string) {
	out, walk, stream := w.output, w.output.Node.Walk, c.streams[target+"."+name]
	switch {
	case target == toNowhere:
	case target == toClient:
		addTo(&Result{Index: len(c.Results), Name: name, From: out, Loop: w.in}, &c.Results, &out.Results)
	case target == toPersist && w.in.Parent != nil:
		c.errorf(at, "%q cannot be persisted from inside loop %q; make it a \"final\" output of the loop",
			out.Name, w.in.Name)
	case target == toPersist && walk.Persists[name] != nil:
		c.errorf(at, "walk %q persists %q twice", walk.Name, name)
	case target == toPersist:
		walk.Persists[name] = out
		out.Persists = append(out.Persists, name)
	case stream == nil:
		c.addNodeEdge(w, at, target, name)
	case slices.Contains(walk.Feeds, stream):
		c.errorf(at, "walk %q feeds stream %q twice, so its items would have no order", walk.Name, stream.Name)
	case stream.Producer != nil && stream.Producer != walk.Partition:
		c.errorf(at, "partition %q feeds stream %q already", stream.Producer.Name, stream.Name)
	default:
		stream.Producer = walk.Partition
		addTo(stream, &walk.Feeds, &out.Streams)
	}
}

func (c *compiler) addNodeEdge(w unresolved, at *yaml.Node, target, name string) {
	walk := w.output.Node.Walk
	n := walk.node(target)
	if _, elsewhere := c.names[target]; n == nil && elsewhere {
		c.errorf(at, "node %q is not in walk %q; reach it by persist, or by a stream", target, walk.Name)
		return
	} else if n == nil {
		c.unknown(at, "unknown destination", target, append([]string{toClient, toPersist, toNowhere}, c.Names...))
		return
	}
	back := !c.paths[w.member].precedes(c.paths[n])
	switch in := n.input(name); {
	case in == nil:
		var known []string
		for _, in := range n.Inputs {
			known = append(known, in.Name)
		}
		c.unknown(at, "node \""+n.Name+"\" has no input", name, known)
	case !n.Loop.Within(w.in):
		c.errorf(at, "the edge to %q leaves loop %q; make %q a \"final\" or \"accumulate\" output of the loop",
			n.Name, w.in.Name, w.output.Name)
	case back && w.in.Parent == nil:
		c.errorf(at, "node %q does not come after this one, and only a loop can have a back edge", n.Name)
	default:
		w.output.Slots = append(w.output.Slots, addSlot(n, in, w.output, w.in, back))
	}
}

func addSlot(n *Node, in *Input, from *Output, loop *Loop, back bool) *Slot {
	s := &Slot{Index: len(n.Walk.Slots), Node: n, Input: in, From: from, Loop: loop, Back: back}
	addTo(s, &n.Walk.Slots, &in.Slots, &loop.Slots)
	return s
}

// addTo appends an element to several lists.
func addTo[T any](element T, lists ...*[]T) {
	for _, list := range lists {
		*list = append(*list, element)
	}
}

package spec

import (
	"cmp"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Needs is what a node asks of its workers, in every walk.
type Needs struct {
	// Memory is in bytes, on each worker that runs the node. Its stages share it by their layers.
	Memory int64
	Layers int // zero if the node is not split
	Stages int // at least one
}

// needKeys are the keys of a node that hold in every walk.
var needKeys = []string{"memory", "layers", "stages"}

// readNeeds reads what a node states, with what it has stated in an earlier walk.
func (c *compiler) readNeeds(name string, f map[string]*yaml.Node) Needs {
	id, known := c.names[name]
	first := Needs{Stages: 1}
	if known {
		first = c.Needs[id]
	}
	needs := Needs{
		Memory: c.memoryOr(f["memory"], first.Memory),
		Layers: c.numberOr(f["layers"], "layers", 1, maxLayers, first.Layers),
		Stages: c.numberOr(f["stages"], "stages", 1, maxWorkers, first.Stages),
	}
	switch splitting := cmp.Or(f["stages"], f["carry"]); {
	case known && needs != first:
		c.errorf(f["node"], "node %q has other memory, layers or stages here than in an earlier walk; "+
			"state them where it first appears", name)
		return first
	case needs.Layers == 0 && splitting != nil:
		c.errorf(splitting, `node %q needs "layers", the number of layers that its stages share`, name)
	case f["stages"] != nil && needs.Stages > needs.Layers && len(c.mistakes) == 0:
		c.errorf(f["stages"], "node %q has %d stages, and each needs one of its %d layers",
			name, needs.Stages, needs.Layers)
	}
	return needs
}

func (c *compiler) memoryOr(at *yaml.Node, otherwise int64) int64 {
	if at == nil {
		return otherwise
	}
	size, err := units.ParseSize(at.Value)
	switch {
	case at.Kind != yaml.ScalarNode:
		c.errorf(at, "memory must be a size such as 8GiB")
	case err != nil:
		c.errorf(at, "memory: %v", err)
	case size < minMemory:
		c.errorf(at, "memory: %.80q is less than 1 MiB; give a size with its unit, such as 8GiB", at.Value)
	case size > maxMemory:
		c.errorf(at, "memory: %.80q is above the limit of %s", at.Value, units.Size(maxMemory))
	default:
		return size
	}
	return otherwise
}

// addNextStage adds the node that has the next layers after n, and the edges that carry signals to it.
func (c *compiler) addNextStage(n *Node, carry []*yaml.Node, at path) *Node {
	next := &Node{
		Name: n.Name, NameID: n.NameID, Walk: n.Walk, Loop: n.Loop, Speculates: n.Speculates, Part: n.Part + 1,
	}
	c.addNode(next, c.places[n], at)
	c.readInputs(next, carry)
	for i, in := range next.Inputs {
		out := &Output{Name: in.Name, Index: i, Node: n}
		out.Slots = []*Slot{addSlot(next, in, out, n.Loop, false)}
		n.Outputs = append(n.Outputs, out)
		c.unresolved = append(c.unresolved, unresolved{out, n, n.Loop, nil})
	}
	return next
}

// isLastStage reports whether the outputs that the file gives a node are n's.
func (g *Graph) isLastStage(n *Node) bool { return n.Part == g.Needs[n.NameID].Stages-1 }

// entryNeeds returns how the nodes of an entry of the placement are split, which must be alike.
func (c *compiler) entryNeeds(nodes []*yaml.Node) (layers, stages int) {
	var first *yaml.Node
	stages = 1
	for _, item := range nodes {
		id, known := c.names[item.Value]
		if !known {
			continue
		}
		needs := c.Needs[id]
		if first == nil {
			first = item
			layers, stages = needs.Layers, needs.Stages
		} else if needs.Layers != layers || needs.Stages != stages {
			c.errorf(item, "nodes %q and %q differ in their layers or stages, so each needs an entry of its own",
				first.Value, item.Value)
		}
	}
	return layers, stages
}

// entries returns the stages of each entry of the placement.
func (g *Graph) entries() (entries [][]*Stage) {
	for rest := g.Stages; len(rest) > 0; rest = rest[rest[0].Parts:] {
		entries = append(entries, rest[:rest[0].Parts])
	}
	return entries
}

// HasNeeds reports whether a node states its memory or its layers.
func (g *Graph) HasNeeds() bool {
	return slices.ContainsFunc(g.Needs, func(n Needs) bool { return n.Memory > 0 || n.Layers > 0 })
}

// giveLayers gives each stage that has layers the next of the counts.
func (g *Graph) giveLayers(counts []int) error {
	mismatch := wire.Errorf(wire.Invalid, "the layers that graph %q is given are not those of its file", g.Name)
	for _, stages := range g.entries() {
		total, start := stages[0].Layers.Total, 0
		if total == 0 {
			continue
		} else if len(counts) < len(stages) {
			return mismatch
		}
		for i, s := range stages {
			if counts[i] < 1 || counts[i] > total {
				return mismatch
			}
			s.Layers.Start, s.Layers.Stop = start, start+counts[i]
			start += counts[i]
		}
		if start != total {
			return mismatch
		}
		counts = counts[len(stages):]
	}
	if len(counts) > 0 {
		return mismatch
	}
	return nil
}

// Feeds returns, for each stage, the other stages that its nodes give tensors to.
func (g *Graph) Feeds() [][]int {
	type reader struct {
		partition *Partition
		signal    string
	}
	readers := make(map[reader][]int) // the stages that take a signal from earlier walks
	for _, w := range g.Walks {
		for _, in := range w.Inputs {
			for _, slot := range in.Slots {
				key := reader{w.Partition, in.Name}
				readers[key] = withStages(readers[key], slot.Node.Stage.Index)
			}
		}
	}
	feeds := make([][]int, len(g.Stages))
	var follow func(out *Output)
	follow = func(out *Output) {
		to := &feeds[out.Node.Stage.Index]
		for _, slot := range out.Slots {
			*to = withStages(*to, slot.Node.Stage.Index)
		}
		for _, stream := range out.Streams {
			*to = withStages(*to, stream.Stage.Index)
		}
		for _, name := range out.Persists {
			*to = withStages(*to, readers[reader{out.Node.Walk.Partition, name}]...)
		}
		for _, cache := range out.Caches {
			follow(cache)
		}
	}
	for _, n := range g.Nodes {
		for _, out := range n.Outputs {
			follow(out)
		}
	}
	for i := range feeds {
		feeds[i] = slices.DeleteFunc(feeds[i], func(to int) bool { return to == i })
	}
	return feeds
}

// withStages adds to a sorted set.
func withStages(set []int, more ...int) []int {
	for _, stage := range more {
		if i, found := slices.BinarySearch(set, stage); !found {
			set = slices.Insert(set, i, stage)
		}
	}
	return set
}

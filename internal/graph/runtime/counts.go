package runtime

import (
	"maps"
	"slices"

	"github.com/tensorferry/tensorferry/internal/spec"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// counter names one of a request's counts.
type counter struct {
	kind   counterKind
	index  uint64 // of the node, or of the stream
	output uint64
}

type counterKind uint64

const (
	newTokens counterKind = iota
	itemsGiven
	itemsConsumed
)

// countFigures is how many of a letter's Numbers make one count: the three of its counter, and the increase.
const countFigures = 4

// counts is what a request has made and consumed on this worker. At its conductor it also has what the others
// have reported. They report only with letters that go there anyway, so counting adds no letter to a loop's steps.
type counts struct {
	by         map[counter]count
	unreported []counter
}

type count struct{ total, reported uint64 }

func (c *counts) add(which counter, n uint64) {
	if n == 0 {
		return
	}
	if c.by == nil {
		c.by = make(map[counter]count)
	}
	one := c.by[which]
	if one.total == one.reported {
		c.unreported = append(c.unreported, which)
	}
	one.total += n
	c.by[which] = one
}

// report returns the increases since the last report, as a letter's Numbers.
func (c *counts) report() (numbers []uint64) {
	for _, which := range c.unreported {
		one := c.by[which]
		numbers = append(numbers, uint64(which.kind), which.index, which.output, one.total-one.reported)
		c.by[which] = count{one.total, one.total}
	}
	c.unreported = c.unreported[:0]
	return numbers
}

// addReport takes another worker's report, which validReport has checked.
func (c *counts) addReport(numbers []uint64) {
	for f := range slices.Chunk(numbers, countFigures) {
		c.add(counter{counterKind(f[0]), f[1], f[2]}, f[3])
	}
}

func validReport(g *spec.Graph, numbers []uint64) bool {
	for f := range slices.Chunk(numbers, countFigures) {
		if len(f) < countFigures || counterKind(f[0]) > itemsConsumed {
			return false
		}
		if counterKind(f[0]) == newTokens {
			if f[1] >= uint64(len(g.Nodes)) || f[2] >= uint64(len(g.Nodes[f[1]].Outputs)) {
				return false
			}
		} else if f[1] >= uint64(len(g.Streams)) || f[2] != 0 {
			return false
		}
	}
	return true
}

// countTokens counts what a task has given an output, where it is made and so once for all its edges.
// The ranks of a group make the same tokens, unless the output is sharded. What a node that is split by layers
// carries from stage to stage is no output of its own.
func (r *request) countTokens(out *spec.Output, tokens uint64) {
	if tokens == 0 || out.Node.Part < out.Node.Stage.Parts-1 {
		return
	}
	if out.Axis != 0 || r.routing.rankIn(out.Node) == 0 {
		r.counts.add(counter{newTokens, uint64(out.Node.ID), uint64(out.Index)}, tokens)
	}
}

// describe gives the counts under the names that the graph's file uses.
func (c *counts) describe(g *spec.Graph) (u wire.Usage) {
	tokens, streams := make(map[string]uint64), make(map[uint64]wire.StreamUsage)
	for which, one := range c.by {
		if which.kind == newTokens {
			node := g.Nodes[which.index]
			tokens[node.Name+"."+node.Outputs[which.output].Name] += one.total
			continue
		}
		stream := streams[which.index]
		stream.Stream = g.Streams[which.index].Name
		if which.kind == itemsGiven {
			stream.Items = one.total
		} else {
			stream.Consumed = one.total
		}
		streams[which.index] = stream
	}
	for _, name := range slices.Sorted(maps.Keys(tokens)) {
		u.Tokens = append(u.Tokens, wire.TokenCount{Output: name, Tokens: tokens[name]})
	}
	for _, index := range slices.Sorted(maps.Keys(streams)) {
		u.Streams = append(u.Streams, streams[index])
	}
	return u
}

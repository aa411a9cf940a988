package spec

import (
	"bytes"
	"maps"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

// compiler builds a Graph in phases. A phase runs only if those before it found
// no mistake, so that one mistake is not reported as many.
type compiler struct {
	*Graph
	file     *yamlfile.File
	mistakes []*yamlfile.Error

	places     map[any]*yaml.Node // where each walk, node, input and stream is declared
	paths      map[any]path       // of each node and loop
	unresolved []unresolved
	streams    map[string]*Stream
	names      map[string]NameID
}

// Load compiles the file at path. Its error has a line for each mistake.
func Load(path string) (*Graph, error) {
	source, err := yamlfile.Read(path)
	if err != nil {
		return nil, err
	}
	return Compile(path, source)
}

// Compile compiles a file's text. The name is for errors.
func Compile(name string, source []byte) (*Graph, error) {
	file, err := yamlfile.Parse(name, source)
	if err != nil {
		return nil, err
	}
	c := &compiler{
		file: file, Graph: &Graph{Source: bytes.Clone(source), axes: map[string]Axis{}},
		places: map[any]*yaml.Node{}, paths: map[any]path{}, streams: map[string]*Stream{}, names: map[string]NameID{},
	}
	if at := valueOf(file.Root, "version"); at != nil && at.Value != "1" {
		return nil, file.Errorf(at, "the file has format version %.20s, and this tensorferry reads version 1", at.Value)
	}
	top := c.fields(file.Root, "a graph file",
		"version", "name", "inputs", "walks", "partitions", "streams", "sharded", "placement", "workers", "admission")
	if file.Root.Kind != yaml.MappingNode {
		return nil, c.err()
	}
	c.readHead(top)
	c.readWalks(top["walks"])
	if len(c.mistakes) == 0 {
		c.readPartitions(top["partitions"])
		c.readStreams(top["streams"])
		c.readSharding(top["sharded"])
		c.readPlacement(top["placement"], top["workers"])
	}
	if len(c.mistakes) == 0 {
		c.connect()
	}
	if len(c.mistakes) == 0 {
		c.finish()
	}
	if err := c.err(); err != nil {
		return nil, err
	}
	return c.Graph, nil
}

func (c *compiler) readHead(top map[string]*yaml.Node) {
	for _, key := range []string{"name", "walks", "placement"} {
		if absent(top[key]) || top[key].Kind != yaml.ScalarNode && len(top[key].Content) == 0 {
			c.errorf(c.file.Root, "the file has no %q", key)
		}
	}
	if !absent(top["name"]) {
		c.Name = c.name(top["name"], "the graph's name")
	}
	for _, input := range items(top["inputs"]) {
		c.Inputs = append(c.Inputs, c.name(input, "an input"))
	}
	admission := c.fields(top["admission"], "admission", "active", "queued")
	c.MaxActive = c.numberOr(admission["active"], "active", 1, 1<<20, 1024)
	c.MaxQueued = c.numberOr(admission["queued"], "queued", 0, 1<<20, 16384)
}

func (c *compiler) walk(at *yaml.Node) *Walk {
	var known []string
	for _, w := range c.Walks {
		known = append(known, w.Name)
		if w.Name == at.Value {
			return w
		}
	}
	c.unknown(at, "there is no walk", at.Value, known)
	return nil
}

func (c *compiler) readPartitions(node *yaml.Node) {
	if absent(node) {
		c.Partitions = []*Partition{{Name: "main", Order: c.Walks}}
		for _, w := range c.Walks {
			w.Partition = c.Partitions[0]
		}
	}
	for i, p := range c.pairs(node, "partitions") {
		partition := &Partition{Index: i, Name: c.name(p.key, "a partition")}
		c.Partitions = append(c.Partitions, partition)
		if len(items(p.value)) == 0 {
			c.errorf(p.key, "partition %q has no walk", partition.Name)
		}
		for _, item := range items(p.value) {
			if w := c.walk(item); w != nil && w.Partition != nil && w.Partition != partition {
				c.errorf(item, "walk %q is in partition %q already", w.Name, w.Partition.Name)
			} else if w != nil {
				w.Partition = partition
				partition.Order = append(partition.Order, w)
			}
		}
	}
	for _, w := range c.Walks {
		if w.Partition == nil {
			c.errorf(c.places[w], "walk %q is in no partition", w.Name)
		}
	}
}

func (c *compiler) readStreams(node *yaml.Node) {
	inputs := make(map[string][]*Input)
	for _, n := range c.Nodes {
		for _, in := range n.Inputs {
			if n.Part == 0 {
				inputs[n.Name+"."+in.Name] = append(inputs[n.Name+"."+in.Name], in)
			}
		}
	}
	for i, p := range c.pairs(node, "streams") {
		s := &Stream{Index: i, Name: p.key.Value}
		c.Streams = append(c.Streams, s)
		c.streams[s.Name], c.places[s] = s, p.key
		if inputs[s.Name] == nil {
			c.unknown(p.key, "a stream is named NODE.INPUT, and there is no", s.Name, slices.Sorted(maps.Keys(inputs)))
		}
		for _, in := range inputs[s.Name] {
			in.Stream = s
		}
		c.readPolicy(s, p)
	}
}

func (c *compiler) readPolicy(s *Stream, p pair) {
	f := c.fields(p.value, "a stream", "fixed", "sliding", "context", "endless")
	s.Endless = c.flag(f["endless"], "endless")
	delete(f, "endless")
	two := func(node *yaml.Node, first, second string, least int) (a, b uint64) {
		if len(items(node)) != 2 {
			c.errorf(node, "expected [%s, %s]", first, second)
			return 1, 1
		}
		n := c.number(node.Content[0], "the "+first, 1, maxChunk)
		return uint64(n), uint64(c.number(node.Content[1], "the "+second, least, n))
	}
	switch {
	case len(f) != 1:
		c.errorf(p.key, "stream %q needs one of fixed, sliding and context", s.Name)
	case f["fixed"] != nil:
		n := uint64(c.number(f["fixed"], "fixed", 1, maxChunk))
		s.First, s.Rest = Cut{n, n}, Cut{n, n}
	case f["sliding"] != nil:
		window, stride := two(f["sliding"], "window", "stride", 1)
		s.First, s.Rest = Cut{window, stride}, Cut{window, stride}
	case f["context"] != nil:
		chunk, context := two(f["context"], "chunk", "context", 0)
		s.First, s.Rest = Cut{chunk, chunk - context}, Cut{chunk + context, chunk}
	}
}

func (c *compiler) readSharding(node *yaml.Node) {
	signals := make(map[string]bool)
	for _, w := range c.unresolved {
		signals[w.output.Name] = true
	}
	for _, p := range c.pairs(node, "sharded") {
		axis, given := c.number(p.value, "an axis", 0, 63), slices.Contains(c.Inputs, p.key.Value)
		c.axes[p.key.Value] = Axis(axis + 1)
		if !given && !signals[p.key.Value] {
			c.unknown(p.key, "there is no signal", p.key.Value, slices.Sorted(maps.Keys(signals)))
		} else if given && axis != 0 {
			c.errorf(p.value, "%q is an input of the request, which can be sharded only along axis 0", p.key.Value)
		}
	}
}

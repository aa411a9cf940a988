package runtime

import (
	"fmt"
	"hash/fnv"
	"slices"
)

// A value is a list of tensors, each of which is its rows. A sharded one has all ranks' rows.
type value struct {
	tensors [][]int64
	sharded bool
}

// A call is all that a node's function can see on one rank.
type call struct {
	params    string
	loops     []uint32
	rank      int
	inputs    []argument
	resources map[string][]byte
}

type argument struct {
	value
	final   bool
	overlap int
}

const shardRows = 12 // which any group here can divide

func digest(parts ...any) int64 {
	h := fnv.New64a()
	_, _ = fmt.Fprint(h, parts...)
	return int64(h.Sum64() >> 8)
}

// compute is the function of every node. Only sharded outputs and stops differ between ranks.
func (d *design) compute(n *member, c call) (outputs [][][]int64, stops []string) {
	var alike []any
	for _, in := range c.inputs {
		if alike = append(alike, len(in.tensors), in.final, in.overlap); !in.sharded {
			alike = append(alike, in.tensors)
		}
	}
	common := digest(n.name, c.params, c.loops, alike)
	own := digest(common, c.rank, c.inputs)
	for _, out := range n.outputs {
		var tensors [][]int64
		for i := range []int64{1, 1, 1, 2, 0}[digest(common, out.name)%5] {
			rows := []int64{digest(common, out.name, i)}
			if d.sharded[out.name] {
				rows = make([]int64, shardRows)
				for row := range rows {
					rows[row] = digest(own, out.name, i) + int64(row)
				}
			}
			tensors = append(tensors, rows)
		}
		outputs = append(outputs, tensors)
	}
	for _, loop := range n.around {
		if digest(own, loop.name)%11 == 0 {
			stops = append(stops, loop.name)
		}
	}
	return outputs, stops
}

// results lists what a client gets, by name and in order.
type results map[string][]string

func (r results) add(name string, loops []uint32, tensors [][]int64) {
	r[name] = append(r[name], fmt.Sprint(loops, tensors))
}

// figures is a request's usage, without what is zero.
type figures map[string]int

func (f figures) add(kind, name string, n int) {
	if n > 0 {
		f[kind+" "+name] += n
	}
}

// reference runs one request in one process, a node at a time, in the order of the file.
type reference struct {
	*design
	params    string
	results   results
	usage     figures
	persisted map[string]value
	items     map[*port]*buffer
	frames    []*frame // the walk, and then the loops that are running
}

type frame struct {
	loop      *member
	index     uint32
	now, last map[*outlet]value
	stopped   bool
}

type buffer struct {
	items           []value
	chunks, overlap int
	dry             bool
}

func (d *design) interpret(params string, inputs map[string]value) (results, figures) {
	r := &reference{design: d, params: params, results: results{}, usage: figures{}, items: map[*port]*buffer{}}
	for _, p := range d.streams {
		r.items[p] = new(buffer)
	}
	for _, walks := range d.partitions { // a stream's producer comes before its consumer
		r.persisted = map[string]value{}
		for name, v := range inputs {
			r.persisted[name] = v
		}
		for _, w := range walks {
			for again := true; again; {
				r.runWalk(w)
				again = slices.ContainsFunc(d.streams, func(p *port) bool { return slices.Contains(w.root.body, p.node) && !r.items[p].dry })
			}
		}
	}
	return r.results, r.usage
}

func (r *reference) runWalk(w *walkDesign) {
	root := &frame{loop: w.root}
	r.frames = []*frame{root}
	r.iterate(root)
	for out, v := range root.now {
		if out.persist != "" {
			r.persisted[out.persist] = v
		}
	}
}

func (r *reference) iterate(f *frame) {
	f.last, f.now = f.now, map[*outlet]value{}
	for _, m := range f.loop.body {
		run := r.runNode
		if len(m.body) > 0 {
			run = r.runLoop
		}
		for i, v := range run(m) {
			out := m.outputs[i]
			if f.now[out] = v; out.client {
				r.results.add(out.result(), r.indices(), v.tensors)
			}
			for _, p := range out.streams {
				r.usage.add("items", p.node.name+"."+p.name, len(v.tensors))
				for _, t := range v.tensors {
					r.items[p].items = append(r.items[p].items, value{[][]int64{t}, v.sharded})
				}
			}
		}
	}
}

func (r *reference) indices() (loops []uint32) {
	for _, f := range r.frames[1:] {
		loops = append(loops, f.index)
	}
	return loops
}

func (r *reference) runLoop(m *member) []value {
	f, outputs := &frame{loop: m}, make([]value, len(m.outputs))
	r.frames = append(r.frames, f)
	for ; int(f.index) < m.max && !f.stopped; f.index++ {
		r.iterate(f)
		for i, out := range m.outputs {
			if v := f.now[out.collects]; out.all {
				outputs[i] = value{slices.Concat(outputs[i].tensors, v.tensors), v.sharded}
			} else {
				outputs[i] = v
			}
		}
	}
	r.frames = r.frames[:len(r.frames)-1]
	return outputs
}

func (r *reference) read(p *port) value {
	for depth, f := range slices.Backward(r.frames) {
		if p.back[depth] != nil && f.index > 0 {
			return f.last[p.back[depth]]
		} else if v, made := f.now[p.first]; made {
			return v
		}
	}
	return r.persisted[p.name]
}

func (b *buffer) cut(p *port) (items []value, final bool, overlap int) {
	take, advance := p.a, p.a
	switch {
	case b.dry:
		return nil, false, 0
	case p.stream == "sliding":
		advance = p.b
	case p.stream == "context" && b.chunks == 0:
		advance = p.a - p.b
	case p.stream == "context":
		take = p.a + p.b
	}
	if overlap, b.chunks = b.overlap, b.chunks+1; len(b.items) < take {
		b.dry = true
		return b.items, !p.endless, overlap
	}
	items, b.items, b.overlap = b.items[:take], b.items[advance:], take-advance
	return items, false, overlap
}

func (r *reference) runNode(n *member) []value {
	calls := make([]call, n.ranks)
	streams, dry := 0, 0
	for _, p := range n.inputs {
		var in argument
		parts := []value{}
		if p.stream == "" {
			parts = append(parts, r.read(p))
		} else if parts, in.final, in.overlap = r.items[p].cut(p); !p.endless {
			if streams++; r.items[p].dry {
				dry++
			}
		}
		if p.stream != "" {
			r.usage.add("consumed", n.name+"."+p.name, len(parts)-in.overlap)
		}
		for rank := range calls {
			in.value = value{}
			for _, part := range parts {
				for _, t := range part.tensors {
					if part.sharded {
						in.sharded, t = true, t[rank*len(t)/n.ranks:(rank+1)*len(t)/n.ranks]
					}
					in.tensors = append(in.tensors, t)
				}
			}
			calls[rank].inputs = append(calls[rank].inputs, in)
		}
	}
	outputs := make([]value, len(n.outputs))
	for rank, c := range calls {
		c.params, c.loops, c.rank = r.params, r.indices(), rank
		made, stops := r.compute(n, c)
		r.usage.add("resource", fmt.Sprint(n.name, "/", rank), 1)
		for i, tensors := range made {
			if rank == 0 {
				outputs[i] = value{tensors, r.sharded[n.outputs[i].name]}
			} else if outputs[i].sharded {
				for j := range tensors {
					outputs[i].tensors[j] = append(outputs[i].tensors[j], tensors[j]...)
				}
			}
		}
		for _, f := range r.frames[1:] {
			f.stopped = f.stopped || slices.Contains(stops, f.loop.name) || streams > 0 && dry == streams
		}
	}
	for i, v := range outputs {
		r.usage.add("tokens", n.name+"."+n.outputs[i].name, len(slices.Concat(v.tensors...)))
	}
	return outputs
}

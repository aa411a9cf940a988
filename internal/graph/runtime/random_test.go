package runtime

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
)

// A design is a random graph. The reference interpreter reads it as it is, and
// the runtime gets it as a graph file.
type design struct {
	rng        *rand.Rand
	names      int
	speculate  bool
	partitions [][]*walkDesign
	nodes      []*member
	streams    []*port
	sharded    map[string]bool
}

type walkDesign struct {
	name string
	root *member
}

// A member is a node, or if it has a body, a loop.
type member struct {
	name    string
	inputs  []*port
	outputs []*outlet
	around  []*member // the loops, outermost first
	ranks   int

	max  int
	body []*member
}

// A port is an input.
type port struct {
	name  string
	node  *member
	first *outlet         // nil for an input of the walk
	back  map[int]*outlet // by the depth of the loop

	stream  string // its policy
	a, b    int
	endless bool
}

// An outlet is an output.
type outlet struct {
	name     string
	to       []string
	client   bool
	persist  string
	streams  []*port
	collects *outlet // for a loop's
	all      bool    // it accumulates
}

var requestInputs = []string{"in0", "in1", "wide"}

func (d *design) name(prefix string) string {
	d.names++
	return fmt.Sprint(prefix, d.names)
}

func pick[T any](rng *rand.Rand, list []T) T { return list[rng.IntN(len(list))] }

func newDesign(rng *rand.Rand, speculate bool) *design {
	d := &design{rng: rng, speculate: speculate, sharded: map[string]bool{"wide": true}}
	for p := range 1 + rng.IntN(3) {
		var walks []*walkDesign
		outside, first := slices.Clone(requestInputs), len(d.nodes)
		for range 1 + rng.IntN(3) {
			w := &walkDesign{d.name("w"), &member{max: 1}}
			before := len(d.nodes)
			d.fill(w.root, nil, nil, outside)
			if p > 0 && first == before {
				for range 1 + rng.IntN(2) {
					d.addStream(pick(rng, d.nodes[before:]), pick(rng, d.partitions))
				}
			}
			outside, walks = d.persistSome(w.root, outside), append(walks, w)
		}
		d.partitions = append(d.partitions, walks)
	}
	return d
}

// fill gives a loop its body. earlier has the outputs that a forward edge may come from.
func (d *design) fill(loop *member, around []*member, earlier []*outlet, outside []string) {
	var ports [][]*port // by member
	for range 1 + d.rng.IntN(3) {
		m, before := &member{around: around}, len(d.nodes)
		if len(around) < 3 && d.rng.IntN(3+len(around)) == 0 {
			m.name, m.max = d.name("l"), 1+d.rng.IntN(4)
			d.fill(m, append(slices.Clone(around), m), earlier, outside)
		} else {
			d.makeNode(m, earlier, outside)
		}
		var own []*port
		for _, n := range d.nodes[before:] {
			own = append(own, n.inputs...)
		}
		loop.body, earlier, ports = append(loop.body, m), slices.Concat(earlier, m.outputs), append(ports, own)
	}
	for i, m := range loop.body {
		for _, out := range m.outputs {
			if out.client = d.rng.IntN(2) == 0; len(around) == 0 {
				continue
			}
			if d.rng.IntN(2) == 0 || len(loop.outputs) == 0 {
				loop.outputs = append(loop.outputs, &outlet{name: out.name, collects: out, all: d.rng.IntN(2) == 0})
			}
			for _, p := range ports[d.rng.IntN(i+1)] {
				fromOutside := p.first == nil || !slices.ContainsFunc(loop.body, func(m *member) bool { return m.has(p.first) })
				if fromOutside && p.back[len(around)] == nil && d.rng.IntN(3) > 0 {
					p.back[len(around)], out.to = out, append(out.to, p.node.name+"."+p.name)
				}
			}
		}
	}
}

func (m *member) has(out *outlet) bool {
	return slices.Contains(m.outputs, out) || slices.ContainsFunc(m.body, func(inner *member) bool { return inner.has(out) })
}

func (d *design) makeNode(m *member, earlier []*outlet, outside []string) {
	m.name, d.nodes = d.name("n"), append(d.nodes, m)
	for range 1 + d.rng.IntN(2) {
		p := &port{name: pick(d.rng, outside), node: m, back: map[int]*outlet{}}
		if len(earlier) > 0 && d.rng.IntN(4) > 0 {
			p.name, p.first = d.name("i"), pick(d.rng, earlier)
			p.first.to = append(p.first.to, m.name+"."+p.name)
		}
		if !slices.ContainsFunc(m.inputs, func(other *port) bool { return other.name == p.name }) {
			m.inputs = append(m.inputs, p)
		}
	}
	for range 1 + d.rng.IntN(3) {
		out := &outlet{name: d.name("s")}
		m.outputs, d.sharded[out.name] = append(m.outputs, out), d.rng.IntN(4) == 0
	}
}

// persistSome persists some of a walk's outputs, at times under a name that is taken.
func (d *design) persistSome(root *member, outside []string) []string {
	var taken []string
	for _, m := range root.body {
		name := pick(d.rng, []string{"in0", "kept0", "kept1"})
		if !slices.Contains(taken, name) {
			pick(d.rng, m.outputs).persist, taken = name, append(taken, name)
		}
	}
	return slices.Concat(outside, taken)
}

func (d *design) addStream(consumer *member, producers []*walkDesign) {
	p := &port{name: d.name("c"), node: consumer, stream: pick(d.rng, []string{"fixed", "sliding", "context"}), a: 1 + d.rng.IntN(4)}
	p.b, p.endless = 1+d.rng.IntN(p.a), len(consumer.around) > 0 && d.rng.IntN(2) == 0
	consumer.inputs, d.streams = append(consumer.inputs, p), append(d.streams, p)
	for i, w := range producers {
		m := pick(d.rng, w.root.body)
		for len(m.body) > 0 && d.rng.IntN(4) > 0 {
			m = pick(d.rng, m.body)
		}
		if out := pick(d.rng, m.outputs); i == 0 || d.rng.IntN(2) == 0 {
			out.streams, out.to = append(out.streams, p), append(out.to, consumer.name+"."+p.name)
		}
	}
}

// file writes the design out, with a random placement on the workers.
func (d *design) file(workers []string) string {
	var b strings.Builder
	fmt.Fprintf(&b, "name: g\ninputs: [%s]\nadmission: {active: 4}\nwalks:\n", strings.Join(requestInputs, ", "))
	partitions := "partitions:\n"
	for i, walks := range d.partitions {
		var names []string
		for _, w := range walks {
			fmt.Fprintf(&b, "  %s: %s\n", w.name, d.sections(w.root.body))
			names = append(names, w.name)
		}
		partitions += fmt.Sprintf("  p%d: [%s]\n", i, strings.Join(names, ", "))
	}
	b.WriteString(partitions + "streams:\n")
	for _, p := range d.streams {
		sizes := fmt.Sprintf("[%d, %d]", p.a, p.b)
		if p.stream == "fixed" {
			sizes = fmt.Sprint(p.a)
		}
		fmt.Fprintf(&b, "  %s.%s: {%s: %s, endless: %t}\n", p.node.name, p.name, p.stream, sizes, p.endless)
	}
	b.WriteString("sharded:\n  wide: 0\n")
	for _, n := range d.nodes {
		for _, out := range n.outputs {
			if d.sharded[out.name] {
				fmt.Fprintf(&b, "  %s: 0\n", out.name)
			}
		}
	}
	fmt.Fprintf(&b, "workers: {%s}\nplacement:\n", strings.Join(workers, ", "))
	for nodes := d.nodes; len(nodes) > 0; {
		count, ranks := min(1+d.rng.IntN(4), len(nodes)), pick(d.rng, []int{1, 1, 1, 2, 2, 3, 4})
		var names []string
		for _, n := range nodes[:count] {
			names, n.ranks = append(names, n.name), ranks
		}
		d.rng.Shuffle(len(workers), func(i, j int) { workers[i], workers[j] = workers[j], workers[i] })
		used := workers[:ranks*(1+d.rng.IntN(min(len(workers)/ranks, 2)))]
		fmt.Fprintf(&b, "  - {nodes: [%s], workers: [%s], group: %d}\n", strings.Join(names, ", "), strings.Join(used, ", "), ranks)
		nodes = nodes[count:]
	}
	return b.String()
}

func (d *design) sections(body []*member) string {
	var sections []string
	for _, m := range body {
		var inputs []string
		for _, p := range m.inputs {
			inputs = append(inputs, p.name)
		}
		if len(m.body) == 0 {
			sections = append(sections, fmt.Sprintf("{node: %s, speculate: %t, inputs: [%s], outputs: %s}", m.name, d.speculate, strings.Join(inputs, ", "), edges(m.outputs, false)))
		} else {
			sections = append(sections, fmt.Sprintf("{loop: %s, max: %d, body: %s, final: %s, accumulate: %s}", m.name, m.max, d.sections(m.body), edges(m.outputs, false), edges(m.outputs, true)))
		}
	}
	if n := len(body); n > 1 && !body[n-1].reads(body[n-2]) {
		sections = append(sections[:n-2], "{parallel: ["+strings.Join(sections[n-2:], ", ")+"]}")
	}
	return "[" + strings.Join(sections, ",\n    ") + "]"
}

func (m *member) reads(other *member) bool {
	return slices.ContainsFunc(m.inputs, func(p *port) bool { return slices.Contains(other.outputs, p.first) }) ||
		slices.ContainsFunc(m.body, func(inner *member) bool { return inner.reads(other) })
}

func edges(outputs []*outlet, accumulated bool) string {
	var entries []string
	for _, out := range outputs {
		to := slices.Clone(out.to)
		if out.client {
			to = append(to, "client."+out.result())
		}
		if out.persist != "" {
			to = append(to, "persist."+out.persist)
		}
		if out.all == accumulated {
			entries = append(entries, fmt.Sprintf("%s: [%s]", out.name, strings.Join(to, ", ")))
		}
	}
	return "{" + strings.Join(entries, ", ") + "}"
}

// result is the name under which the client gets it.
func (out *outlet) result() string {
	if out.collects != nil {
		return out.collects.result() + "_"
	}
	return out.name
}

package spec

import (
	"fmt"
	"slices"
	"strings"
)

// Mermaid draws the graph as a flowchart. Back edges and persisted signals are
// dotted, and streams are thick.
func (g *Graph) Mermaid() string {
	d := &drawing{Graph: g}
	d.line(0, "flowchart TD")
	d.line(1, `request(["request"])`)
	d.line(1, `client(["client"])`)
	for _, w := range g.Walks {
		d.line(1, `subgraph w%d ["walk %s, of %s"]`, w.Index, w.Name, w.Partition.Name)
		d.members(w, w.Loops[0], 2)
		d.line(1, "end")
	}
	for _, w := range g.Walks {
		for _, in := range w.Inputs {
			d.walkInput(w, in)
		}
		for _, l := range w.Loops {
			for _, n := range l.Nodes {
				d.edges(n.Outputs)
			}
			d.edges(l.Outputs)
		}
	}
	return d.text.String()
}

var mermaidText = strings.NewReplacer("#", "#35;", `"`, "#quot;", "<", "#lt;", ">", "#gt;", "&", "#amp;")

type drawing struct {
	*Graph
	text strings.Builder
}

func (d *drawing) line(indent int, format string, args ...any) {
	fmt.Fprintf(&d.text, strings.Repeat("  ", indent)+format+"\n", args...)
}

func (d *drawing) members(w *Walk, l *Loop, indent int) {
	for _, n := range l.Nodes {
		var replicas []string
		for _, group := range n.Stage.Replicas {
			var ranks []string
			for _, worker := range group {
				ranks = append(ranks, d.Workers[worker].Name)
			}
			replicas = append(replicas, strings.Join(ranks, " + "))
		}
		if n.Stage.Labels != nil {
			replicas = []string{mermaidText.Replace(n.Stage.describeWorkers())}
		}
		name := n.Name
		if n.Stage.Parts > 1 {
			name += fmt.Sprintf(", stage %d of %d", n.Part+1, n.Stage.Parts)
		}
		d.line(indent, `n%d["%s<br>on %s"]`, n.ID, name, strings.Join(replicas, " or "))
	}
	for _, inner := range l.Loops {
		d.line(indent, `subgraph w%dl%d ["loop %s, up to %d times"]`, w.Index, inner.Index, inner.Name, inner.Max)
		d.members(w, inner, indent+1)
		d.line(indent, "end")
	}
}

func (d *drawing) walkInput(w *Walk, in *WalkInput) {
	for _, s := range in.Slots {
		if slices.Contains(d.Inputs, in.Name) {
			d.line(1, `request -->|"%s"| n%d`, in.Name, s.Node.ID)
		}
		for _, other := range d.Walks {
			if out := other.Persists[in.Name]; out != nil && other.Partition == w.Partition {
				d.line(1, `n%d -.->|"%s, persisted"| n%d`, out.Node.ID, in.Name, s.Node.ID)
			}
		}
	}
}

func (d *drawing) edges(outputs []*Output) {
	for _, out := range outputs {
		label := out.Name
		if out.Accumulates {
			label += ", accumulated"
		} else if out.Loop != nil {
			label += ", final"
		}
		if out.Axis != 0 {
			label += ", sharded"
		}
		edge := func(arrow, to string) { d.line(1, `n%d %s|"%s"| %s`, out.Node.ID, arrow, label, to) }
		for _, s := range out.Slots {
			edge(map[bool]string{false: "-->", true: "-.->"}[s.Back], fmt.Sprint("n", s.Node.ID))
		}
		readsStream := func(in *Input) bool { return slices.Contains(out.Streams, in.Stream) }
		for _, n := range d.Nodes {
			if len(out.Streams) > 0 && slices.ContainsFunc(n.Inputs, readsStream) {
				edge("==>", fmt.Sprint("n", n.ID))
			}
		}
		if len(out.Results) > 0 {
			edge("-->", "client")
		}
	}
}

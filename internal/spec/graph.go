// Package spec compiles a graph file into the tables that the runtime follows.
// docs/reference/graph-file.md describes the file.
//
// A Graph never changes once it is placed. The same text and placement always give the same
// numbering, so workers that have both can speak in ids. Each kind of id has its own type.
package spec

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

type (
	// WorkerID indexes Graph.Workers.
	WorkerID uint32
	// NameID indexes Graph.Names. A runner serves a name, in every walk.
	NameID uint32
	// NodeID indexes Graph.Nodes.
	NodeID uint32
)

// Graph is a compiled graph file.
type Graph struct {
	Name   string
	Source []byte
	Inputs []string // that a request may bring

	Placement wire.Placement // that Place was given

	Workers    []Worker
	Names      []string
	Needs      []Needs // by NameID
	Nodes      []*Node
	Walks      []*Walk
	Partitions []*Partition
	Streams    []*Stream
	Stages     []*Stage
	Results    []*Result

	MaxActive, MaxQueued int // requests, for each conductor

	axes map[string]Axis
}

// Worker is a worker that runs nodes, or only takes requests.
type Worker struct {
	Name  string
	Flags []string // for `graph run`, as is
	Spill string
	Taker bool // the placement added it, to take requests
}

// Axis is the axis along which a signal is sharded, plus one. Zero is replicated.
type Axis uint8

// AxisOf returns how the signals of a name are spread over a group.
func (g *Graph) AxisOf(signal string) Axis { return g.axes[signal] }

// Partition returns the named partition, or nil.
func (g *Graph) Partition(name string) *Partition {
	return find(g.Partitions, func(p *Partition) bool { return p.Name == name })
}

// find returns the first element that matches, or nil.
func find[T any](list []*T, matches func(*T) bool) *T {
	if i := slices.IndexFunc(list, matches); i >= 0 {
		return list[i]
	}
	return nil
}

// Stage is an entry of the placement. An entry whose nodes are split by layers has several in a row.
type Stage struct {
	Index    int
	Replicas [][]WorkerID // each a group, by rank
	Names    []NameID
	Command  []string

	// Labels is nil if the entry names its workers. Otherwise it has no Replicas until the graph is placed.
	Labels      *label.Selector
	Size, Group int // its workers, and the ranks of a replica

	Part, Parts int // its position among the stages of its entry, and their number
	// Layers is zero if its nodes have none. They are shared evenly until Place is told otherwise.
	Layers wire.Layers
}

// Partition runs one of its walks at a time for a request.
type Partition struct {
	Index int
	Name  string
	Order []*Walk
}

// Walk is the graph of one phase.
type Walk struct {
	Index     int
	Name      string
	Partition *Partition

	Nodes  []*Node
	Loops  []*Loop // the first is the walk itself, which runs once
	Slots  []*Slot
	Caches int // loop outputs

	Inputs   []*WalkInput
	Persists map[string]*Output
	Feeds    []*Stream // that it produces for
	Drives   []*Stream // that it consumes outside any loop; it repeats until they end
}

// Takes reports whether a signal is one of the walk's inputs.
func (w *Walk) Takes(name string) bool { return w.input(name) != nil }

func (w *Walk) input(name string) *WalkInput {
	return find(w.Inputs, func(in *WalkInput) bool { return in.Name == name })
}

// AnyTakes reports whether one of the walks takes a signal.
func AnyTakes(walks []*Walk, name string) bool {
	return slices.ContainsFunc(walks, func(w *Walk) bool { return w.Takes(name) })
}

// AnyPersists reports whether one of the walks persists a signal.
func AnyPersists(walks []*Walk, name string) bool {
	return slices.ContainsFunc(walks, func(w *Walk) bool { return w.Persists[name] != nil })
}

// Loop returns the named loop, or nil.
func (w *Walk) Loop(name string) *Loop {
	return find(w.Loops[1:], func(l *Loop) bool { return l.Name == name })
}

func (w *Walk) node(name string) *Node {
	return find(w.Nodes, func(n *Node) bool { return n.Name == name })
}

// WalkInput is a signal that a walk takes from the request, or from an earlier walk.
type WalkInput struct {
	Name  string
	Slots []*Slot
}

// Loop is a loop of a walk, or the walk itself at depth 0.
type Loop struct {
	Index  int // in its walk
	Name   string
	Max    uint32
	Parent *Loop
	Chain  []*Loop // from depth 1 down to this one

	Nodes   []*Node // its direct members
	Loops   []*Loop
	Outputs []*Output

	Slots []*Slot // of the edges between its members
	Holds []*Slot // that enter it, and last until it ends
}

// Within reports whether l is outer, or nested in it.
func (l *Loop) Within(outer *Loop) bool {
	depth := len(outer.Chain)
	return depth == 0 || len(l.Chain) >= depth && l.Chain[depth-1] == outer
}

// Node is a node as it appears in one walk. One that is split by layers is a chain of these, with one name.
type Node struct {
	ID     NodeID
	Index  int // in its walk
	Name   string
	NameID NameID
	Walk   *Walk
	Loop   *Loop
	Stage  *Stage
	Part   int // its position in that chain

	Inputs  []*Input
	Outputs []*Output

	Speculates bool
	Ahead      []*Slot // one edge to each node whose step may be built while this one's runs
}

func (n *Node) input(name string) *Input {
	return find(n.Inputs, func(in *Input) bool { return in.Name == name })
}

// Input is fed by a stream, or else by edges.
type Input struct {
	Name   string
	Stream *Stream
	// Slots has the back edges, innermost first, and last the edge that gives the first value.
	Slots []*Slot
}

// Slot is where one edge meets an input.
type Slot struct {
	Index int // in its walk
	Node  *Node
	Input *Input
	From  *Output // nil for an input of the walk
	Loop  *Loop   // between whose members the edge runs
	Back  bool    // it feeds the next iteration
	Held  bool    // a deeper loop reads it more than once
}

// Output is an output of a node or of a loop.
type Output struct {
	Name  string
	Index int   // among its node's outputs; for a loop's, in the walk's caches
	Node  *Node // that makes its tensors
	Axis  Axis

	Slots    []*Slot
	Streams  []*Stream
	Results  []*Result
	Persists []string
	Caches   []*Output // the enclosing loop's outputs that it feeds

	Loop        *Loop // whose output it is; nil for a node's
	Accumulates bool
}

// Result is an edge to the client.
type Result struct {
	Index   int
	Name    string
	From    *Output
	Loop    *Loop // in which it is emitted
	Repeats bool  // a request may give more than one
}

// Stream joins two partitions.
type Stream struct {
	Index       int
	Name        string // NODE.INPUT
	First, Rest Cut
	Endless     bool // after its items come empty chunks, and no final one

	Reader   NameID
	Stage    *Stage // the reader's
	Producer *Partition
	Consumer *Partition
}

// Cut says how many items a chunk takes, and how far the stream then advances.
type Cut struct{ Take, Advance uint64 }

// Limits on a graph.
const (
	maxDepth   = wire.MaxLoopDepth
	maxPorts   = 64 // inputs of a node, and outputs
	maxNodes   = 4096
	maxWorkers = wire.MaxGraphWorkers
	maxChunk   = 1 << 16
	maxLayers  = 1024

	minMemory = 1 << 20 // a smaller number of bytes lacks its unit
	maxMemory = 1 << 46
)

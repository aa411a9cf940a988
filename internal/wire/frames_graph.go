package wire

// Limits on graphs' frames.
const (
	MaxLoopDepth    = 8
	MaxGraphWorkers = 1024
	MaxParams       = 1 << 20 // bytes of a request's parameters
)

// Indices is the iterations of the enclosing loops, outermost first.
type Indices struct {
	Depth uint8
	At    [MaxLoopDepth]uint32 // zero from Depth on
}

// List returns the indices that count.
func (x *Indices) List() []uint32 { return x.At[:x.Depth] }

// Parcel is one tensor of a graph, or one shard of it.
type Parcel struct {
	// Delivery is a pass of that one tensor. It is zero if the runner has the
	// tensor itself, under Resident.
	Delivery Delivery
	Resident Resident
	// Axis, if not zero, is one more than the axis that was moved to the front.
	Axis uint8
	// Continues says that these are further rows of the parcel before.
	Continues bool
}

// Resident names a tensor that a runner has kept.
type Resident struct {
	Run              uint64 // the task that made it
	Output, Position uint32
}

// Deploy gives a worker a graph file. From a client it is answered by a Reply.
// Workers pass it on to the graph's other workers, with an instance.
type Deploy struct {
	ID       uint64
	Source   []byte
	Instance uint64 // of two with one name, the higher stays
	// Replace lets the lower one serve until this one is ready, and then finish its requests.
	Replace   bool
	Placement Placement // between workers
}

// Placement is the workers of an instance that its file does not name.
type Placement struct {
	Workers []string `limit:"MaxGraphWorkers"` // of the entries that give labels: by entry, replica and rank
	Takers  []string `limit:"MaxGraphWorkers"` // that only take requests
	// Layers has a count for each stage of the entries whose nodes have layers. Without it they are shared evenly.
	Layers []int `limit:"4096"`
}

// Layers is the part of a model that a stage runs: the layers from Start up to, and without, Stop.
type Layers struct {
	Start int `json:"start"`
	Stop  int `json:"stop"`
	Total int `json:"total"` // of the model; zero if the node states none
}

// Undeploy removes a graph, and fails its requests. It spreads as Deploy does.
type Undeploy struct {
	ID       uint64
	Graph    string
	Instance uint64
}

// Submit is enclosed in the pass that holds a request's inputs. The pass is done
// when the request is, its ttl is the deadline, and cancelling it cancels the request.
type Submit struct {
	ID      uint64 // of the frames about the request
	Graph   string
	Params  []byte
	Steer   []string // the partitions whose walks the client chooses
	Timings bool
}

// Submitted tells a client the name by which runners and status know its request.
type Submitted struct {
	ID      uint64
	Request string
}

// Output is a signal that reaches the client.
type Output struct {
	ID               uint64
	Name, Node, Walk string
	Loops            Indices
	Repeats          bool     // the request may give more of this name
	Parcels          []Parcel `limit:"MaxTensors"`
}

// Turn asks a client for the next walk of a partition that it steers.
type Turn struct {
	ID        uint64
	Partition string
	After     string // the walk that has ended; empty at the start
}

// Steer answers a Turn. It is enclosed in a pass, whose tensors are persisted.
type Steer struct {
	ID        uint64
	Partition string
	Walk      string   // empty to end the partition
	Drop      []string // persisted signals that are needed no more, once this walk has them
}

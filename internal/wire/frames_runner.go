package wire

// Attach makes a client the runner of those of the nodes that are placed on its
// worker. The Reply's body is a Duties as JSON. A Cancel with the same id detaches it.
type Attach struct {
	ID    uint64
	Graph string
	Nodes []Offer
}

// Offer is a node that a runner can serve.
type Offer struct {
	Node     string
	MaxBatch int
}

// Duties describes the nodes that a runner serves, by the number in Work.
type Duties map[uint32]Duty

// Duty is a node in one walk.
type Duty struct {
	Node       string   `json:"node"`
	Walk       string   `json:"walk"`
	Loops      []string `json:"loops"` // outermost first
	Inputs     []string `json:"inputs"`
	Streams    []bool   `json:"streams"` // by input
	Outputs    []string `json:"outputs"`
	Axes       []int    `json:"axes"` // by output, as in Parcel
	Rank       int      `json:"rank"`
	Ranks      int      `json:"ranks"`
	Speculates bool     `json:"speculates"`
	Layers     Layers   `json:"layers,omitzero"`
}

// Work is a step: a batch for a runner, which must take its frames in order.
type Work struct {
	ID      uint64
	Number  uint64
	Node    uint32
	Tasks   []Task
	Inputs  []Input  `limit:"MaxTensors"` // for each task that has not failed, one for each of the node's inputs
	Parcels []Parcel `limit:"MaxTensors"` // of those inputs, in order
	// Duty, if not empty, is JSON that says what Node means from now on. A replacement of the graph brings new ones.
	Duty []byte
}

// Task is one request in a step.
type Task struct {
	Request string
	Run     uint64
	New     bool   // the runner has not seen the request, and will be told when it is gone
	Params  []byte // if it is new
	Loops   Indices
	// Failed says that it has no inputs, and is here only to keep a group in step.
	Failed bool
	// These have a bit for each output: it leaves the process; it does so if the
	// task stops a loop; the runner must keep it.
	Stage, StageOnStop, Keep uint64
	Traceparent              string     // empty for none
	Resources                []Resource // the request's that have changed since the runner was last told
}

// Input is one input of a Task.
type Input struct {
	Parcels uint32
	// Run, if not zero, is an earlier task of the request, whose Output this will
	// be. If that task has not given it, this one is skipped.
	Run    uint64
	Output uint32

	Final   bool   // it is a stream's last chunk
	Overlap uint32 // items that were in an earlier chunk too
	// LastReader says that nothing else needs those of its tensors that the runner has kept.
	LastReader bool
}

// Complete answers a Work. It is enclosed in the pass of the staged outputs, if there are any.
type Complete struct {
	ID      uint64
	Number  uint64
	Compute uint64 // microseconds
	Results []TaskResult
	Error   Error // if set, every task failed
}

// TaskOutcome is how a task ended.
type TaskOutcome uint8

// The outcomes of a task.
const (
	TaskDone    TaskOutcome = iota
	TaskFailed              // and with it the request
	TaskNotYet              // offer it again later
	TaskSkipped             // an input that it was promised did not come
)

// TaskResult answers a Task.
type TaskResult struct {
	Outcome   TaskOutcome
	Reason    string
	Stops     []string   // loops
	Counts    []uint32   `limit:"64"` // by output: its tensors plus one, or zero if it was left out
	Staged    uint64     // a bit for each output whose tensors are in the pass
	Tokens    []uint64   `limit:"64"` // by output, as far as any has some
	Resources []Resource // that the task attaches
}

// Stage asks a runner for tensors that it has kept. It answers with the same
// frame, enclosed in a pass of them, or alone with an Error.
type Stage struct {
	ID        uint64
	Residents []Resident `limit:"MaxTensors"`
	Error     Error
}

// Forget tells a runner what it no longer needs.
type Forget struct {
	ID        uint64
	Residents []Resident `limit:"MaxTensors"`
	Requests  []string   `limit:"MaxTensors"` // that are gone
}

// Detached is the last frame to a runner. All its requests are gone.
type Detached struct {
	ID    uint64
	Error Error
}

package wire

// Attach makes a client the runner of those of the nodes that are placed on its
// worker. The Reply's body is a Duties as JSON. A Cancel with the same id detaches it.
type Attach struct {
	ID    uint64
	Graph string
	Nodes []Offer
}

func (*Attach) kind() kind { return 53 }

func (f *Attach) fields(c *Codec) {
	unsigned(c, &f.ID)
	text(c, &f.Graph)
	list(c, &f.Nodes, MaxPasses, nested[Offer])
}

// Offer is a node that a runner can serve.
type Offer struct {
	Node     string
	MaxBatch int
}

func (f *Offer) fields(c *Codec) {
	text(c, &f.Node)
	unsigned(c, &f.MaxBatch)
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
}

// Work is a step: a batch for a runner, which must take its frames in order.
type Work struct {
	ID      uint64
	Number  uint64
	Node    uint32
	Tasks   []Task
	Inputs  []Input  // for each task that has not failed, one for each of the node's inputs
	Parcels []Parcel // of those inputs, in order
	// Duty, if not empty, is JSON that says what Node means from now on. A replacement of the graph brings new ones.
	Duty []byte
}

func (*Work) kind() kind { return 54 }

func (f *Work) fields(c *Codec) {
	unsigned(c, &f.ID)
	unsigned(c, &f.Number)
	unsigned(c, &f.Node)
	list(c, &f.Tasks, MaxPasses, nested[Task])
	list(c, &f.Inputs, MaxTensors, nested[Input])
	list(c, &f.Parcels, MaxTensors, nested[Parcel])
	blob(c, &f.Duty)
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
}

func (f *Task) fields(c *Codec) {
	text(c, &f.Request)
	unsigned(c, &f.Run)
	flag(c, &f.New)
	blob(c, &f.Params)
	indices(c, &f.Loops)
	flag(c, &f.Failed)
	unsigned(c, &f.Stage)
	unsigned(c, &f.StageOnStop)
	unsigned(c, &f.Keep)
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

func (f *Input) fields(c *Codec) {
	unsigned(c, &f.Parcels)
	unsigned(c, &f.Run)
	unsigned(c, &f.Output)
	flag(c, &f.Final)
	unsigned(c, &f.Overlap)
	flag(c, &f.LastReader)
}

// Complete answers a Work. It is enclosed in the pass of the staged outputs, if there are any.
type Complete struct {
	ID      uint64
	Number  uint64
	Compute uint64 // microseconds
	Results []TaskResult
	Error   Error // if set, every task failed
}

func (*Complete) kind() kind { return 55 }

func (f *Complete) fields(c *Codec) {
	unsigned(c, &f.ID)
	unsigned(c, &f.Number)
	unsigned(c, &f.Compute)
	list(c, &f.Results, MaxPasses, nested[TaskResult])
	failure(c, &f.Error)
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
	Outcome TaskOutcome
	Reason  string
	Stops   []string // loops
	Counts  []uint32 // by output: its tensors plus one, or zero if it was left out
	Staged  uint64   // a bit for each output whose tensors are in the pass
}

func (f *TaskResult) fields(c *Codec) {
	unsigned(c, &f.Outcome)
	text(c, &f.Reason)
	list(c, &f.Stops, MaxPasses, text[string])
	list(c, &f.Counts, 64, unsigned[uint32])
	unsigned(c, &f.Staged)
}

// Stage asks a runner for tensors that it has kept. It answers with the same
// frame, enclosed in a pass of them, or alone with an Error.
type Stage struct {
	ID        uint64
	Residents []Resident
	Error     Error
}

func (*Stage) kind() kind { return 56 }

func (f *Stage) fields(c *Codec) {
	unsigned(c, &f.ID)
	list(c, &f.Residents, MaxTensors, nested[Resident])
	failure(c, &f.Error)
}

// Forget tells a runner what it no longer needs.
type Forget struct {
	ID        uint64
	Residents []Resident
	Requests  []string // that are gone
}

func (*Forget) kind() kind { return 57 }

func (f *Forget) fields(c *Codec) {
	unsigned(c, &f.ID)
	list(c, &f.Residents, MaxTensors, nested[Resident])
	list(c, &f.Requests, MaxTensors, text[string])
}

// Detached is the last frame to a runner. All its requests are gone.
type Detached struct {
	ID    uint64
	Error Error
}

func (*Detached) kind() kind { return 58 }

func (f *Detached) fields(c *Codec) {
	unsigned(c, &f.ID)
	failure(c, &f.Error)
}

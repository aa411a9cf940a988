package wire

// Frames between a worker and the clients that submit jobs or run them.

// Attempt names one try at a job.
type Attempt struct {
	Job    string // OWNER/NAME
	Number int    // from 1
}

// Demand says who may take a job. It has a Channel or a Graph.
type Demand struct {
	Channel string     `json:"channel,omitempty"`
	Graph   string     `json:"graph,omitempty"`
	Labels  [][]string `json:"labels,omitempty"` // alternative sets
	Exclude []string   `json:"exclude,omitempty"`
	// Weights has the hashes of the weights that the worker must get before the job begins.
	Weights []string `json:"weights,omitempty"`
	// SecretNames is filled in by the owner. A job that has any goes only to a runner.
	SecretNames []string `json:"secret_names,omitempty"`
}

// MaxJobWeights bounds a demand's weights.
const MaxJobWeights = 16

// Job is enclosed in the pass that is its input, whose ttl is its deadline. It has the id of its Send.
type Job struct {
	ID       uint64
	Demand   Demand
	Attempts int    // the most that may be lost; zero for the default
	NoWait   bool   // fail if all are full
	Patience int64  // microseconds to wait for something to match
	Keep     int64  // if not zero, the job outlives its client, and its result stays under a key for these microseconds
	Run      string // names the jobs that are listed and cancelled together
	Secrets  []Secret
}

// JobNews tells a job's client what has changed.
type JobNews struct {
	ID      uint64
	Body    []byte   // a JobAnswer, as JSON
	Last    bool     // the job has ended,
	Parcels []Parcel // with this whole pass as its result, if there is one
}

// Urge is how firmly a job is to be stopped.
type Urge uint8

// The urges.
const (
	IfWaiting  Urge = iota + 1 // unless it has begun
	Gracefully                 // after its current step
	AtOnce
)

// JobQuery asks a job's owner about it. The Reply's body is a JobAnswer, as JSON.
type JobQuery struct {
	ID     uint64
	Job    string // or WORKER/*, for the latest of a worker's
	Logs   bool   // give the lines too,
	After  int    // from this number
	Cancel Urge
	Reason string // for cancelling
	// Run, with WORKER/*, asks about that worker's jobs of a run, and with Everywhere, about all workers'.
	Run        string
	Everywhere bool
}

// GraphJobs is the channel of a worker's own runner, which takes the jobs for graphs.
const GraphJobs = "(graph jobs)"

// Enlist makes a client a runner of jobs. The Reply's count is how many it gets at
// once. A Cancel ends that, and Detached is the last frame.
type Enlist struct {
	ID                uint64
	Channel           string
	Labels, Mandatory []string
	Limit             int
	Runner            string // $TENSORFERRY_RUNNER; the worker's configuration then says the rest
}

// Assign gives a runner a job, which it must end by a JobReport.
type Assign struct {
	ID      uint64
	Attempt Attempt
	Graph   string
	Parcels []Parcel // one, the whole input
	Run     string
	Weights []string
	Secrets []Secret
}

// JobSecrets goes from a job's owner to the worker that has accepted it, just before the input.
type JobSecrets struct {
	Attempt Attempt
	Secrets []Secret
}

// Phase is what a JobReport says of its attempt. Zero says that nothing has changed.
type Phase uint8

// The phases. All but Began, Requeued and Prepared end the attempt. A runner may say the three after Began.
const (
	Began       Phase = iota + 1
	Completed         // it was run
	Failed            // it was run, and would fail again
	Interrupted       // it may be tried again
	Returned          // it never began
	Refused           // likewise, and should not come back
	Requeued          // its consumer has put it back, and it waits as it did before it began
	Prepared          // its weights are there, so its input may follow
	Unprepared        // the worker could not get them
)

// JobReport goes from a runner to its worker, and in batches from there to the job's owner.
type JobReport struct {
	Attempt  Attempt
	Phase    Phase
	Error    Error
	Progress JobProgress // of the job, unless it is zero
	Step     JobProgress // of its current step, likewise
	Logs     []LogLine   `limit:"MaxLogBatch"`
	Dropped  int         // lines
	Runner   string      // with Began
	Result   string      // with Completed, the address of a key
	// Steps has those that the runner has begun since the worker's last report, but for DroppedSteps older ones.
	Steps        []StepStart
	DroppedSteps int
}

// StepStart says that a runner has begun a step.
type StepStart struct {
	Name string
	Age  int64 // microseconds before the report, so that the workers' clocks need not agree
}

// JobResult is enclosed in the pass that is a job's result.
type JobResult struct {
	Attempt Attempt
}

// Halt goes from a job's owner to the worker that has it, and on to its runner.
type Halt struct {
	ID      uint64 // of the runner's Enlist
	Attempt Attempt
	Urge    Urge
	Reason  string // that whoever cancelled it gave
}

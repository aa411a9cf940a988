package wire

import "time"

// The states of a job. The last three are its outcome.
const (
	JobPending   = "pending"   // no worker has it
	JobPreparing = "preparing" // one has, and is getting its weights
	JobQueued    = "queued"    // it waits for a runner there
	JobRunning   = "running"
	JobCompleted = "completed"
	JobFailed    = "failed"
	JobCancelled = "cancelled"
)

// What a queued job waits for.
const (
	WaitsForRunner   = "runner"
	WaitsForConsumer = "consumer" // its channel has no runner
)

// JobStatus describes a job.
type JobStatus struct {
	ID    string `json:"id"`
	State string `json:"state"`
	Run   string `json:"run,omitempty"`
	Demand

	// These are of its latest attempt.
	Attempt  int         `json:"attempt"`
	Requeues int         `json:"requeues,omitempty"` // by its consumers
	Worker   string      `json:"worker,omitempty"`
	Runner   string      `json:"runner,omitempty"`
	Progress JobProgress `json:"progress,omitzero"`
	Step     JobProgress `json:"step,omitzero"`

	Code   Code   `json:"code,omitempty"`   // the kind of its failure
	Reason string `json:"reason,omitempty"` // why it has failed, or what it waits for
	Result string `json:"result,omitempty"` // the key of a detached job's result

	WaitsFor string `json:"waits_for,omitempty"` // while it is queued

	Submitted time.Time `json:"submitted"`
	Ended     time.Time `json:"ended,omitzero"`

	LogLines     int `json:"log_lines,omitempty"` // so far
	DroppedLines int `json:"dropped_lines,omitempty"`

	Moves        int       `json:"moves,omitempty"`   // preparations that have failed, and cost no attempt
	History      []JobStep `json:"history,omitempty"` // its latest steps, of all attempts
	DroppedSteps int       `json:"dropped_steps,omitempty"`
}

// Over reports whether the job has its outcome.
func (s *JobStatus) Over() bool { return !s.Ended.IsZero() }

// Err returns why the job has failed or was cancelled, or else nil.
func (s *JobStatus) Err() error {
	if s.Code == "" {
		return nil
	}
	return Errorf(s.Code, "job %s: %s", s.ID, s.Reason)
}

// JobProgress is how far a job, or its named step, has come.
type JobProgress struct {
	Name  string `json:"name,omitempty"`
	Done  uint64 `json:"done"`
	Total uint64 `json:"total"` // zero if it is not known
}

// MaxLogBatch bounds the lines of one JobReport.
const MaxLogBatch = 4096

// LogLine is a line that a job's runner has logged.
type LogLine struct {
	Text    string `json:"text"`
	Micros  int64  `json:"unix_micros"` // by the clock of the runner's worker
	Step    string `json:"step,omitempty"`
	Attempt int    `json:"attempt"` // the owner adds it
	Stream  string `json:"stream"`
}

// The streams of a job's log.
const (
	Stdout = "stdout"
	Stderr = "stderr"
)

// JobAnswer is what an owner says of its jobs.
type JobAnswer struct {
	Jobs []JobStatus `json:"jobs"`
	Logs []LogLine   `json:"logs,omitempty"`
	// Unanswered has each worker that could not be asked about a run, with the reason.
	Unanswered []string `json:"unanswered,omitempty"`
}

// JobsStatus counts a worker's jobs.
type JobsStatus struct {
	// Those that it runs, whoever owns them.
	Active int `json:"active"`
	Limit  int `json:"limit"`

	// Those that it owns: now, and since it started.
	Pending   int    `json:"pending"`
	Placed    int    `json:"placed"`
	Completed uint64 `json:"completed"`
	Failed    uint64 `json:"failed"`
	Cancelled uint64 `json:"cancelled"`
	Retries   uint64 `json:"retries"`
	// Unrecorded counts those whose state the pool has yet to acknowledge.
	Unrecorded int `json:"unrecorded"`
}

// The statuses of a runner.
const (
	RunnerSpare       = "spare" // a configured one that has no process
	RunnerRejected    = "rejected"
	RunnerStarting    = "starting"
	RunnerDownloading = "downloading"
	RunnerRunning     = "running"
	RunnerFailed      = "failed"
)

// RunnerStatus describes a runner of jobs, or a supervised one of a graph's nodes.
type RunnerStatus struct {
	Name    string `json:"name"`
	Status  string `json:"status"`
	Reason  string `json:"reason,omitempty"`
	Channel string `json:"channel,omitempty"`
	Graph   string `json:"graph,omitempty"`

	Labels          []string `json:"labels"`
	MandatoryLabels []string `json:"mandatory_labels,omitempty"`

	Active   int `json:"active"` // jobs
	Limit    int `json:"limit"`
	Restarts int `json:"restarts"`

	// While it is downloading.
	DoneBytes  int64 `json:"done_bytes,omitempty"`
	TotalBytes int64 `json:"total_bytes,omitempty"`
}

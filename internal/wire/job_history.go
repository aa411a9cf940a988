package wire

import (
	"encoding/json"
	"slices"
	"time"
)

// The steps that are not named by a runner.
const (
	StepPrepare = "prepare" // a worker gets the job's weights
	StepRun     = "run"     // an attempt that named no step, and did not complete
)

// StepLost is the outcome of a step whose runner or worker went away. The other outcomes are those of a job.
const StepLost = "lost"

// Limits on a job's history.
const (
	MaxSteps      = 64
	MaxStepReason = 512     // bytes
	briefHistory  = 4 << 10 // bytes of JSON
)

// JobStep is an entry of a job's history. Its times are by the clock of the job's owner.
type JobStep struct {
	Name    string `json:"name"`
	Attempt int    `json:"attempt"`
	Worker  string `json:"worker"`
	// Preparation numbers the job's preparations from 1. It is zero for any other step.
	Preparation int       `json:"preparation,omitempty"`
	Began       time.Time `json:"began"`
	Ended       time.Time `json:"ended,omitzero"`
	Outcome     string    `json:"outcome,omitempty"` // once it has ended
	Reason      string    `json:"reason,omitempty"`  // unless it completed
}

// Copies of a status share its history, so the methods below never change that in place.

// BeginStep adds a step to the history.
func (s *JobStatus) BeginStep(step JobStep) {
	if len(s.History) >= MaxSteps {
		s.dropStep()
	}
	s.History = append(slices.Clip(s.History), step)
}

// InStep reports whether the last step of the history has yet to end.
func (s *JobStatus) InStep() bool {
	return len(s.History) > 0 && s.History[len(s.History)-1].Outcome == ""
}

// EndStep ends the step that is under way, if there is one.
func (s *JobStatus) EndStep(at time.Time, outcome, reason string) {
	if !s.InStep() {
		return
	}
	s.History = slices.Clone(s.History)
	last := &s.History[len(s.History)-1]
	last.Ended, last.Outcome, last.Reason = at, outcome, Clip(reason, MaxStepReason)
}

// dropStep drops the oldest step. It spares the latest preparation, which a pool's saga needs.
func (s *JobStatus) dropStep() {
	oldest := 0
	isPreparation := func(step JobStep) bool { return step.Preparation > 0 }
	if len(s.History) > 1 && isPreparation(s.History[0]) && !slices.ContainsFunc(s.History[1:], isPreparation) {
		oldest = 1
	}
	s.History = slices.Concat(s.History[:oldest], s.History[oldest+1:])
	s.DroppedSteps++
}

// Abridge drops the oldest steps, until the history is short enough for a list of jobs or a pool's record.
func (s *JobStatus) Abridge() {
	size := 0
	for i, step := range slices.Backward(s.History) {
		encoded, _ := json.Marshal(step)
		size += len(encoded)
		if size > briefHistory {
			for range i + 1 {
				s.dropStep()
			}
			return
		}
	}
}

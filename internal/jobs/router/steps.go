package router

import (
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func (j *Job) beginStep(name string, preparation int, at time.Time) {
	j.BeginStep(wire.JobStep{Name: name, Attempt: j.Attempt, Worker: j.Worker, Preparation: preparation, Began: at})
}

// addSteps records the steps that a runner has begun. Each completes the one before it.
func (r *Router) addSteps(j *Job, f *wire.JobReport) {
	j.DroppedSteps += f.DroppedSteps
	for _, step := range f.Steps {
		if at := r.now.Add(-wire.Duration(step.Age)); at.After(j.stepBegan) {
			j.stepBegan = at
		}
		j.EndStep(j.stepBegan, wire.JobCompleted, "")
		j.beginStep(wire.Clip(step.Name, wire.MaxName), 0, j.stepBegan)
	}
}

// endSteps ends the last step of an attempt. An attempt that named none gets an entry unless it
// has completed, so that the history says what became of it.
func (r *Router) endSteps(j *Job, outcome, reason string) {
	if !j.InStep() && !j.stepBegan.IsZero() && outcome != wire.JobCompleted {
		j.beginStep(wire.StepRun, 0, j.stepBegan)
	}
	j.EndStep(r.now, outcome, reason)
	j.stepBegan = time.Time{}
}

// historySize is what a job's history counts for, against the limit on what ended jobs keep.
func (j *Job) historySize() (bytes int) {
	const stepOverhead = 128
	for _, step := range j.History {
		bytes += stepOverhead + len(step.Name) + len(step.Reason)
	}
	return bytes
}

package jobs

import (
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Pin is weights that the worker is getting for a job, or keeps for it.
type Pin interface {
	// Progress returns the bytes that have come, and those that are known to be needed.
	Progress() (done, total int64)
	Release()
}

// prepare begins to get an attempt's weights. Its owner sends the input only once they are here.
func (a *assignment) prepare() {
	a.f.preparing[a] = true
	a.pin = a.f.config.PinWeights(a.Demand.Weights, a.weightsChanged)
}

// weightsChanged learns that the weights are all here, or else why they are not.
func (a *assignment) weightsChanged(failure wire.Error) {
	switch {
	case failure.Code == "":
		delete(a.f.preparing, a)
		a.report(wire.Prepared, failure)
	case a.f.preparing[a]:
		a.end(wire.Unprepared, failure)
	case !a.begun:
		a.end(wire.Returned, failure)
	}
}

// reportPreparation tells the owner how many bytes have come.
func (a *assignment) reportPreparation() {
	if done, total := a.pin.Progress(); total > 0 {
		a.gathered.Step = wire.JobProgress{Name: wire.StepPrepare, Done: uint64(done), Total: uint64(total)}
		a.report(0, wire.Error{})
	}
}

// WeightsChanged tells the owners of jobs that Config.Weights has changed. It needs the lock.
func (f *Feature) WeightsChanged() {
	for worker := range f.watchers {
		f.capacityChanged(worker)
	}
}

package core

import (
	"cmp"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// These are for whoever starts runners. Config.Wake says when one may be needed.

// AddCrew advertises runners that can be started.
func (c *Core) AddCrew(spec Crew) error {
	c.lock()
	defer c.unlock()
	_, err := c.addCrew(spec)
	return err
}

// RemoveCrew gives a crew's waiting jobs back to their owners, and dismisses each of its runners once it is idle.
func (c *Core) RemoveCrew(name string) {
	c.lock()
	defer c.unlock()
	if crew := c.supervised(name); crew != nil {
		c.retire(crew)
	}
}

// SetTrouble says why a crew's runners cannot be started, or with "", that they
// may be again. While it has none, its jobs are refused with that reason.
func (c *Core) SetTrouble(name, trouble string) {
	c.lock()
	defer c.unlock()
	if crew := c.supervised(name); crew != nil {
		if crew.trouble = clip(trouble); trouble != "" && len(crew.runners) == 0 {
			c.giveUpWaiting(crew)
		}
		c.capacityChanged("")
	}
}

// JobsOf counts the jobs of the named crew, which may be wire.GraphJobs.
func (c *Core) JobsOf(name string) int {
	c.lock()
	defer c.unlock()
	if crew := c.supervised(name); crew != nil {
		return crew.active
	}
	return 0
}

// RunnerEnded says whether a process that has ended had enlisted, or why it could not.
func (c *Core) RunnerEnded(of, name string) (enlisted bool, rejection string) {
	c.lock()
	defer c.unlock()
	if crew := c.supervised(of); crew != nil {
		enlisted, rejection, crew.rejection = crew.proven[name], crew.rejection, ""
		delete(crew.proven, name)
	}
	return enlisted, rejection
}

// Duty is the work of a runner.
type Duty struct {
	Jobs   int
	Idle   time.Duration // for how long it has had none
	Halted time.Duration // for how long it has kept one that was given up
}

// Duties returns the work of each runner that has enlisted, by name.
func (c *Core) Duties() map[string]Duty {
	c.lock()
	defer c.unlock()
	duties := make(map[string]Duty)
	for r := range c.jobRunners {
		duty := Duty{Jobs: len(r.jobs)}
		if duty.Jobs == 0 {
			duty.Idle = c.now.Sub(r.idle)
		}
		for a := range r.jobs {
			duty.Halted = max(duty.Halted, c.now.Sub(cmp.Or(a.halted, c.now)))
		}
		duties[r.name] = duty
	}
	return duties
}

// DischargeIdle dismisses the named runner unless it has a job, and reports whether it is without one.
func (c *Core) DischargeIdle(name string) bool {
	c.lock()
	defer c.unlock()
	for r := range c.jobRunners {
		if r.name == name && len(r.jobs) > 0 {
			return false
		} else if r.name == name {
			c.discharge(r, wire.Errorf(wire.Closed, "it is not needed"))
		}
	}
	return true
}

// DischargeStuck dismisses a runner that is about to be killed. Its other jobs lose no attempt by that.
func (c *Core) DischargeStuck(name string) {
	c.lock()
	defer c.unlock()
	for r := range c.jobRunners {
		if r.name == name {
			c.returnJobs(r)
			c.discharge(r, wire.Errorf(wire.Cancelled, "kept a job that was given up"))
		}
	}
}

func (c *Core) jobRunners(yield func(*jobRunner) bool) {
	for s := range c.sessions {
		for _, r := range s.enlisted {
			if !yield(r) {
				return
			}
		}
	}
}

// Volunteers describes the runners of jobs that this worker has not started itself.
func (c *Core) Volunteers() []wire.RunnerStatus {
	c.lock()
	defer c.unlock()
	runners := []wire.RunnerStatus{}
	for r := range c.jobRunners {
		if r.crew.Name == "" {
			runners = append(runners, wire.RunnerStatus{
				Name: r.name, Status: wire.RunnerRunning, Channel: r.crew.Channel,
				Labels: r.crew.Labels, MandatoryLabels: r.crew.Mandatory, Active: len(r.jobs), Limit: r.limit,
			})
		}
	}
	slices.SortFunc(runners, func(a, b wire.RunnerStatus) int {
		return cmp.Or(cmp.Compare(a.Channel, b.Channel), cmp.Compare(a.Name, b.Name))
	})
	return runners
}

func (c *Core) jobsStatus() wire.JobsStatus {
	status := c.jobs.router.Totals()
	status.Active, status.Limit = len(c.jobs.assignments), c.jobs.limit
	return status
}

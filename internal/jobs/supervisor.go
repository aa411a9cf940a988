package jobs

import (
	"cmp"
	"slices"
	"time"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/jobs/redact"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// The methods in this file are for whoever starts runners. Config.Wake says when one may be needed.

// AddGroup advertises runners that can be started.
func (f *Feature) AddGroup(spec Group) (err error) {
	f.c.Do(func() { _, err = f.addGroup(spec) })
	return err
}

func (f *Feature) withGroup(name string, do func(*group)) {
	f.c.Do(func() {
		if g := f.supervised(name); g != nil {
			do(g)
		}
	})
}

func (f *Feature) eachRunner(do func(*runner)) {
	f.c.Do(func() {
		for _, runners := range f.runners {
			for _, r := range runners {
				do(r)
			}
		}
	})
}

// RemoveGroup gives a group's waiting jobs back to their owners, and dismisses each of its runners once it is idle.
func (f *Feature) RemoveGroup(name string) { f.withGroup(name, (*group).retire) }

// SetTrouble says why a group's runners cannot be started, or with "", that they
// may be again. While it has none, its jobs are refused with that reason.
func (f *Feature) SetTrouble(name, trouble string) {
	f.withGroup(name, func(g *group) {
		g.trouble = core.Clip(trouble)
		if trouble != "" && len(g.runners) == 0 {
			g.giveUpWaiting()
		}
		f.capacityChanged("")
	})
}

// AddFilter returns a filter that gets each secret before the named runner does, until RemoveFilter.
func (f *Feature) AddFilter(name string) *redact.Filter {
	filter := new(redact.Filter)
	f.c.Do(func() { f.filters[name] = filter })
	return filter
}

// RemoveFilter forgets the secrets of a runner whose last process has ended.
func (f *Feature) RemoveFilter(name string) { f.c.Do(func() { delete(f.filters, name) }) }

// JobsOf counts the jobs of the named group, which may be wire.GraphJobs.
func (f *Feature) JobsOf(name string) (count int) {
	f.withGroup(name, func(g *group) { count = g.active })
	return count
}

// RunnerEnded says whether a process that has ended had enlisted, or why it could not.
func (f *Feature) RunnerEnded(of, name string) (enlisted bool, rejection string) {
	f.withGroup(of, func(g *group) {
		enlisted, rejection = g.enlisted[name], g.rejection
		g.rejection = ""
		delete(g.enlisted, name)
	})
	return enlisted, rejection
}

// Activity is what a runner is doing.
type Activity struct {
	// Enlistment tells the runner from the earlier processes of its name. It is never zero.
	Enlistment uint64

	Jobs   int
	Idle   time.Duration // for how long it has had none
	Halted time.Duration // for how long it has kept one that was given up
}

// Activities describes each runner that has enlisted, by name.
func (f *Feature) Activities() map[string]Activity {
	all := make(map[string]Activity)
	f.eachRunner(func(r *runner) {
		now, activity := f.c.Now, Activity{Enlistment: r.enlistment, Jobs: len(r.jobs)}
		if activity.Jobs == 0 {
			activity.Idle = now.Sub(r.idleSince)
		}
		for a := range r.jobs {
			activity.Halted = max(activity.Halted, now.Sub(cmp.Or(a.halted, now)))
		}
		all[r.name] = activity
	})
	return all
}

// DismissIdle dismisses the named runner unless it has a job, and reports whether it is without one.
func (f *Feature) DismissIdle(name string) bool {
	idle := true
	f.eachRunner(func(r *runner) {
		if r.name == name && len(r.jobs) > 0 {
			idle = false
		} else if r.name == name {
			r.dismiss(wire.Errorf(wire.Closed, "it is not needed"))
		}
	})
	return idle
}

// DismissStuck dismisses a runner that is about to be killed. Its other jobs lose no attempt by that.
func (f *Feature) DismissStuck(name string) {
	f.eachRunner(func(r *runner) {
		if r.name == name {
			r.returnJobs()
			r.dismiss(wire.Errorf(wire.Cancelled, "kept a job that was given up"))
		}
	})
}

// Unsupervised describes the runners of jobs that this worker has not started itself.
func (f *Feature) Unsupervised() []wire.RunnerStatus {
	runners := []wire.RunnerStatus{}
	f.eachRunner(func(r *runner) {
		if g := r.group; g.Name == "" {
			runners = append(runners, wire.RunnerStatus{
				Name: r.name, Status: wire.RunnerRunning, Channel: g.Channel,
				Labels: g.Labels, MandatoryLabels: g.Mandatory, Active: len(r.jobs), Limit: r.limit,
			})
		}
	})
	slices.SortFunc(runners, func(a, b wire.RunnerStatus) int {
		return cmp.Or(cmp.Compare(a.Channel, b.Channel), cmp.Compare(a.Name, b.Name))
	})
	return runners
}

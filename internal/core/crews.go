package core

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxConcurrency = 1 << 16

// Crew describes runners of jobs that the worker can start.
type Crew struct {
	// Name is unique. Its runners enlist as NAME#N.
	Name, Channel string
	label.Profile
	Concurrency, Max int
}

// crew is the runners that are alike, and the queue that they share. One that is
// not supervised has no name, and lasts as long as it has a runner.
type crew struct {
	Crew
	whole   label.Profile // with the worker's labels
	queue   *queue
	runners []*jobRunner
	active  int // assignments

	trouble   string // why no further runner can be started
	rejection string // why one could not enlist
	retired   bool
	proven    map[string]bool // the runners that have enlisted, until their end is heard of
}

// jobRunner is a client that has enlisted.
type jobRunner struct {
	crew    *crew
	session *Session
	id      uint64
	name    string
	limit   int
	jobs    map[*assignment]struct{}
	idle    time.Time // since when, if it has no job
}

func (c *Core) newCrew(spec Crew) *crew {
	crew := &crew{Crew: spec, whole: c.jobs.profile.With(spec.Profile), proven: make(map[string]bool)}
	crew.queue = &queue{name: spec.Channel, holder: c.store.NewHolder("runners of " + spec.Channel), crew: crew}
	return crew
}

// hands is how many jobs the runners that are there can take.
func (crew *crew) hands() (hands int) {
	for _, r := range crew.runners {
		hands += r.limit
	}
	return hands
}

func (crew *crew) advert() wire.RunnerGroup {
	advert, room := wire.RunnerGroup{Channel: crew.Channel, Labels: crew.whole.Labels, Mandatory: crew.whole.Mandatory}, crew.hands()
	if crew.trouble == "" {
		room = max(room, crew.Max*crew.Concurrency)
	} else if room == 0 {
		advert.Trouble = crew.trouble
	}
	advert.Free, advert.Warm = max(room-crew.active, 0), max(crew.hands()-crew.active, 0)
	return advert
}

// warmest prefers a crew that has a runner free to the one at index, which may have to start one.
func (c *Core) warmest(index int, d *wire.Demand) *crew {
	for _, crew := range c.jobs.crews {
		if crew.hands() > crew.active && router.FitOf(&wire.Advert{Groups: []wire.RunnerGroup{crew.advert()}}, d).Group == 0 {
			return crew
		}
	}
	return c.jobs.crews[index]
}

func (c *Core) supervised(name string) *crew {
	if name == wire.GraphJobs {
		return c.jobs.graphCrew
	} else if i := slices.IndexFunc(c.jobs.crews, func(crew *crew) bool { return crew.Name == name }); i >= 0 && name != "" {
		return c.jobs.crews[i]
	}
	return nil
}

// enlist returns how many jobs the runner will get at once.
func (c *Core) enlist(s *Session, f *wire.Enlist) (int, error) {
	if s.leaving || s.enlisted[f.ID] != nil || len(s.enlisted) >= wire.MaxAdvertised {
		return 0, wire.Errorf(wire.Invalid, "%s is closing, has enlisted too often, or uses id %d already", s.name, f.ID)
	}
	r := &jobRunner{session: s, id: f.ID, name: s.name, limit: cmp.Or(f.Limit, 1), jobs: make(map[*assignment]struct{}), idle: c.now}
	var err error
	if name, ours := strings.CutPrefix(f.Runner, c.config.Name+"/"); f.Channel == wire.GraphJobs {
		r.crew, r.name, r.limit = c.jobs.graphCrew, "its graph", maxConcurrency
	} else if ours {
		err = c.enlistSupervised(r, wire.Clip(name, wire.MaxName), f.Channel)
	} else {
		r.crew, err = c.crewLike(f)
	}
	if err != nil {
		return 0, err
	}
	r.crew.runners, s.enlisted[f.ID] = append(r.crew.runners, r), r
	c.agenda.queues.add(r.crew.queue)
	c.capacityChanged("")
	return r.limit, nil
}

func (c *Core) enlistSupervised(r *jobRunner, name, channel string) error {
	of, _, _ := strings.Cut(name, "#")
	if r.crew = c.supervised(of); r.crew == nil {
		return wire.Errorf(wire.Closed, "worker %q has no runner of jobs %q in its configuration", c.config.Name, of)
	} else if channel != "" && channel != r.crew.Channel {
		r.crew.rejection = fmt.Sprintf("it serves channel %.80q, and is configured for %q", channel, r.crew.Channel)
		return wire.Errorf(wire.Invalid, "runner %s is rejected: %s", name, r.crew.rejection)
	}
	r.name, r.limit, r.crew.trouble, r.crew.rejection = name, r.crew.Concurrency, "", ""
	if len(r.crew.proven) < maxConcurrency {
		r.crew.proven[name] = true
	}
	return nil
}

func (c *Core) crewLike(f *wire.Enlist) (*crew, error) {
	profile := label.Profile{Labels: f.Labels, Mandatory: f.Mandatory}
	if err := cmp.Or(wire.CheckName("channel", f.Channel), profile.Check()); err != nil {
		return nil, err
	} else if f.Limit > maxConcurrency {
		return nil, wire.Errorf(wire.TooLarge, "a runner's concurrency of %d is above the limit of %d", f.Limit, maxConcurrency)
	}
	profile = profile.With(label.Profile{})
	for _, crew := range c.jobs.crews {
		if crew.Name == "" && crew.Channel == f.Channel && slices.Equal(crew.Labels, profile.Labels) && slices.Equal(crew.Mandatory, profile.Mandatory) {
			return crew, nil
		}
	}
	return c.addCrew(Crew{Channel: f.Channel, Profile: profile})
}

func (c *Core) addCrew(spec Crew) (*crew, error) {
	if len(c.jobs.crews) >= wire.MaxAdvertised {
		return nil, wire.Errorf(wire.TooLarge, "worker %q has %d kinds of runner, which is the limit", c.config.Name, wire.MaxAdvertised)
	}
	crew := c.newCrew(spec)
	c.jobs.crews = append(c.jobs.crews, crew)
	c.capacityChanged("")
	return crew, nil
}

// assign hands a crew's jobs to its runners. It fills the first before the next, so that spare ones go idle.
func (c *Core) assign(crew *crew) {
	for _, r := range crew.runners {
		for crew.queue.Waiting() > 0 && len(r.jobs) < r.limit {
			e, to := crew.queue.Take().Value, &r.session.party
			_, described := c.deliver(to, c.hold(to.holder, e.grip))
			c.tell(to, &wire.Assign{ID: r.id, Attempt: e.job.Attempt, Graph: e.job.Demand.Graph, Parcels: []wire.Parcel{{Delivery: described}}})
			c.scratch.resetFrame()
			c.countDelivery(e.pass)
			e.job.runner, r.jobs[e.job] = r, struct{}{}
			c.began(e.job, r.name)
		}
	}
	if crew.retired && crew.active == 0 && crew.queue.holder != 0 {
		c.store.CloseHolder(crew.queue.holder, nil)
		crew.queue.holder = 0
	}
}

// discharge ends a runner. The jobs that it has are tried again.
func (c *Core) discharge(r *jobRunner, why wire.Error) {
	if r.session.enlisted[r.id] != r {
		return
	}
	delete(r.session.enlisted, r.id)
	crew := r.crew
	crew.runners = without(crew.runners, r)
	for a := range r.jobs {
		c.conclude(a, wire.Interrupted, wire.Errorf(wire.Lost, "%s %s", r.name, why.Message))
	}
	c.tell(&r.session.party, &wire.Detached{ID: r.id, Error: why})
	if crew.Name == "" && len(crew.runners) == 0 {
		c.retire(crew)
	} else if crew.active > 0 {
		c.config.Wake()
	}
	c.capacityChanged("")
}

// resign ends a runner at its own wish. With undo, it has reported on every job
// that it began, so the others go back to their owners and lose no attempt.
func (c *Core) resign(r *jobRunner, undo bool) {
	if undo {
		c.returnJobs(r)
	}
	c.discharge(r, wire.Errorf(wire.Cancelled, "has stopped serving"))
}

func (c *Core) returnJobs(r *jobRunner) {
	for a := range r.jobs {
		c.conclude(a, wire.Returned, wire.Error{})
	}
}

// retire takes a crew off the advert. Its runners finish the jobs that they have.
func (c *Core) retire(crew *crew) {
	crew.retired, c.jobs.crews = true, without(c.jobs.crews, crew)
	c.giveUpWaiting(crew)
	for _, r := range slices.Clone(crew.runners) {
		if len(r.jobs) == 0 {
			c.discharge(r, wire.Errorf(wire.Closed, "its configuration has changed"))
		}
	}
	c.agenda.queues.add(crew.queue)
	c.capacityChanged("")
}

// giveUpWaiting returns a crew's jobs to their owners, as refused if that is all that this worker can say to them.
func (c *Core) giveUpWaiting(crew *crew) {
	own := c.advert(c.config.Name)
	for _, a := range c.jobs.assignments {
		if a.crew != crew || a.runner != nil {
			continue
		} else if refusal := router.FitOf(own, &a.Demand).Refusal; refusal != "" {
			c.conclude(a, wire.Refused, wire.Errorf(wire.Unavailable, "%s", refusal))
		} else {
			c.conclude(a, wire.Returned, wire.Error{})
		}
	}
}

// leaveJobs ends a session's runners, and its interest in its jobs.
func (c *Core) leaveJobs(s *Session) {
	for _, r := range s.enlisted {
		c.discharge(r, wire.Errorf(wire.Cancelled, "went away"))
	}
	for _, o := range s.jobs {
		c.disown(o)
	}
}

func without[T comparable](list []T, element T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == element })
}

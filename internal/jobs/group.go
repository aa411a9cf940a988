package jobs

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/bookkeeping"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/jobs/redact"
	"github.com/tensorferry/tensorferry/internal/jobs/router"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const maxConcurrency = 1 << 16

// Group describes runners of jobs that the worker can start.
type Group struct {
	// Name is unique. Its runners enlist as NAME#N.
	Name, Channel string
	label.Profile
	Concurrency, Max int
}

// group is the runners that are alike, and the inputs that wait for them. One that is
// not supervised has no name, and lasts as long as it has a runner.
type group struct {
	core.Listed
	Group
	f         *Feature
	allLabels label.Profile // with the worker's
	holder    bookkeeping.Holder
	waiting   fifo.List[*assignment]
	runners   []*runner
	active    int // assignments

	trouble   string // why no further runner can be started
	rejection string // why one could not enlist
	retired   bool
	enlisted  map[string]bool // the supervised runners that have, until their process has ended
}

// runner is a client that has enlisted.
type runner struct {
	group      *group
	session    *core.Session
	id         uint64
	name       string
	enlistment uint64 // its number among the worker's
	limit      int
	jobs       map[*assignment]struct{}
	idleSince  time.Time      // if it has no job
	filter     *redact.Filter // has the secrets that it has been given, since it may print them later
}

func (f *Feature) newGroup(spec Group) *group {
	return &group{
		Group: spec, f: f, allLabels: f.config.Profile.With(spec.Profile), enlisted: make(map[string]bool),
		holder: f.c.Holds.Store.NewHolder("runners of " + spec.Channel),
	}
}

func (f *Feature) addGroup(spec Group) (*group, error) {
	if len(f.groups) >= wire.MaxAdvertised {
		return nil, wire.Errorf(wire.TooLarge,
			"worker %q has %d kinds of runner, which is the limit", f.c.Name, wire.MaxAdvertised)
	}
	g := f.newGroup(spec)
	f.groups = append(f.groups, g)
	f.capacityChanged("")
	return g, nil
}

// capacity is how many jobs the runners that are there can take.
func (g *group) capacity() (jobs int) {
	for _, r := range g.runners {
		jobs += r.limit
	}
	return jobs
}

func (g *group) advert() wire.RunnerGroup {
	advert := wire.RunnerGroup{Channel: g.Channel, Labels: g.allLabels.Labels, Mandatory: g.allLabels.Mandatory}
	room := g.capacity()
	advert.Warm = max(room-g.active, 0)
	if g.trouble == "" {
		room = max(room, g.Max*g.Concurrency)
	} else if room == 0 {
		advert.Trouble = g.trouble
	}
	advert.Free = max(room-g.active, 0)
	return advert
}

// warmest prefers a group that has a runner free to the one at index, which may have to start one.
func (f *Feature) warmest(index int, d *wire.Demand) *group {
	for _, g := range f.groups {
		if g.capacity() > g.active && router.FitOf(&wire.Advert{Groups: []wire.RunnerGroup{g.advert()}}, d).Group == 0 {
			return g
		}
	}
	return f.groups[index]
}

func (f *Feature) supervised(name string) *group {
	if name == wire.GraphJobs {
		return f.graphGroup
	}
	if i := slices.IndexFunc(f.groups, func(g *group) bool { return g.Name == name }); i >= 0 && name != "" {
		return f.groups[i]
	}
	return nil
}

// enlist returns how many jobs the runner will get at once.
func (f *Feature) enlist(s *core.Session, e *wire.Enlist) (_ int, err error) {
	if s.Leaving || f.runners[s][e.ID] != nil || len(f.runners[s]) >= wire.MaxAdvertised {
		return 0, wire.Errorf(wire.Invalid,
			"%s is closing, has enlisted too often, or uses id %d already", s.Name, e.ID)
	}
	r := &runner{
		session: s, id: e.ID, name: s.Name, limit: cmp.Or(e.Limit, 1),
		jobs: make(map[*assignment]struct{}), idleSince: f.c.Now, filter: new(redact.Filter),
	}
	switch name, ours := strings.CutPrefix(e.Runner, f.c.Name+"/"); {
	case e.Channel == wire.GraphJobs:
		r.group, r.name, r.limit = f.graphGroup, "its graph", maxConcurrency
	case ours:
		err = f.enlistSupervised(r, wire.Clip(name, wire.MaxName), e.Channel)
	default:
		r.group, err = f.groupLike(e)
	}
	if err != nil {
		return 0, err
	}
	f.enlistments++
	r.enlistment = f.enlistments
	f.runners.Add(s, e.ID, r)
	r.group.runners = append(r.group.runners, r)
	r.group.wake()
	f.capacityChanged("")
	return r.limit, nil
}

func (f *Feature) enlistSupervised(r *runner, name, channel string) error {
	of, _, _ := strings.Cut(name, "#")
	g := f.supervised(of)
	if g == nil {
		return wire.Errorf(wire.Closed, "worker %q has no runner of jobs %q in its configuration", f.c.Name, of)
	}
	if channel != "" && channel != g.Channel {
		g.rejection = fmt.Sprintf("it serves channel %.80q, and is configured for %q", channel, g.Channel)
		return wire.Errorf(wire.Invalid, "runner %s is rejected: %s", name, g.rejection)
	}
	r.group, r.name, r.limit = g, name, g.Concurrency
	r.filter = cmp.Or(f.filters[name], r.filter)
	g.trouble, g.rejection = "", ""
	if len(g.enlisted) < maxConcurrency {
		g.enlisted[name] = true
	}
	return nil
}

func (f *Feature) groupLike(e *wire.Enlist) (*group, error) {
	profile := label.Profile{Labels: e.Labels, Mandatory: e.Mandatory}
	if err := cmp.Or(wire.CheckName("channel", e.Channel), profile.Check()); err != nil {
		return nil, err
	}
	if e.Limit > maxConcurrency {
		return nil, wire.Errorf(wire.TooLarge,
			"a runner's concurrency of %d is above the limit of %d", e.Limit, maxConcurrency)
	}
	profile = profile.With(label.Profile{})
	for _, g := range f.groups {
		sameLabels := slices.Equal(g.Labels, profile.Labels) && slices.Equal(g.Mandatory, profile.Mandatory)
		if g.Name == "" && g.Channel == e.Channel && sameLabels {
			return g, nil
		}
	}
	return f.addGroup(Group{Channel: e.Channel, Profile: profile})
}

// wake has assign called in the feature's next step.
func (g *group) wake() {
	g.f.assignable.Add(g)
	g.f.due = true
}

// assign hands a group's jobs to its runners. It fills the first before the next, so that spare ones go idle.
func (g *group) assign() {
	holds := &g.f.c.Holds
	for _, r := range g.runners {
		for g.waiting.Len() > 0 && len(r.jobs) < r.limit {
			a := g.waiting.Front().Value
			a.inGroup.Remove()
			r.give(a)
		}
	}
	if g.retired && g.active == 0 {
		holds.Store.CloseHolder(g.holder, nil)
	}
}

// give hands a job to a runner.
func (r *runner) give(a *assignment) {
	if wasFull := r.filter.Add(a.secrets); wasFull {
		for running := range r.jobs {
			r.filter.Add(running.secrets)
		}
	}
	input := []wire.Parcel{{Delivery: r.session.Deliver(0, a.input)}}
	input[0].Delivery.Traceparent = a.traceparent
	r.session.Tell(&wire.Assign{
		ID: r.id, Attempt: a.Attempt, Graph: a.Demand.Graph, Parcels: input,
		Run: a.Run, Weights: a.Demand.Weights, Secrets: a.secrets,
	})
	a.runner = r
	r.jobs[a] = struct{}{}
	a.begin(r.name)
}

// dismiss ends a runner. The jobs that it has are tried again.
func (r *runner) dismiss(why wire.Error) {
	g, f := r.group, r.group.f
	if f.runners[r.session][r.id] != r {
		return
	}
	delete(f.runners[r.session], r.id)
	g.runners = slices.DeleteFunc(g.runners, func(other *runner) bool { return other == r })
	for a := range r.jobs {
		a.end(wire.Interrupted, wire.Errorf(wire.Lost, "%s %s", r.name, why.Message))
	}
	r.session.Tell(&wire.Detached{ID: r.id, Error: why})
	if g.Name == "" && len(g.runners) == 0 {
		g.retire()
	} else if g.active > 0 {
		f.config.Wake()
	}
	f.capacityChanged("")
}

func (r *runner) dismissIfRetired() {
	if r.group.retired && len(r.jobs) == 0 {
		r.dismiss(wire.Errorf(wire.Closed, "its configuration has changed"))
	}
}

func (r *runner) returnJobs() {
	for a := range r.jobs {
		a.end(wire.Returned, wire.Error{})
	}
}

// retire takes a group off the advert. Its runners finish the jobs that they have.
func (g *group) retire() {
	g.retired = true
	g.f.groups = slices.DeleteFunc(g.f.groups, func(other *group) bool { return other == g })
	g.giveUpWaiting()
	for _, r := range slices.Clone(g.runners) {
		r.dismissIfRetired()
	}
	g.wake()
	g.f.capacityChanged("")
}

// giveUpWaiting returns a group's jobs to their owners, as refused if that is all that this worker can say to them.
func (g *group) giveUpWaiting() {
	own := g.f.advert(g.f.c.Name)
	for _, a := range g.f.assignments {
		if a.group != g || a.runner != nil {
			continue
		}
		if refusal := router.FitOf(own, &a.Demand).Refusal; refusal != "" {
			a.end(wire.Refused, wire.Errorf(wire.Unavailable, "%s", refusal))
		} else {
			a.end(wire.Returned, wire.Error{})
		}
	}
}

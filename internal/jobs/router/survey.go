package router

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	surveyEvery   = 500 * time.Millisecond // while jobs go to peers, or wait
	surveyTimeout = 2 * time.Second
	// firstSurveyWait is how long jobs wait for the first survey before they go to the peers that have answered.
	firstSurveyWait = 250 * time.Millisecond
)

// place is a worker that may take jobs.
type place struct {
	name   string
	advert *wire.Advert // nil until it has answered
	jobs   map[*Job]bool
	offers map[*Job]bool // those of its jobs whose offer it has not answered

	sameHost map[*place]bool // itself included; nil if its advert names no host

	backoff    backoff.ExponentialBackOff
	backoffEnd time.Time
}

func (p *place) fit(d *wire.Demand) Fit {
	if p.advert == nil {
		return Fit{Group: -1}
	}
	return FitOf(p.advert, d)
}

// take counts a job that the worker has accepted, ahead of its next advert.
func (p *place) take(d *wire.Demand) {
	if fit := p.fit(d); fit.Free > 0 {
		p.advert.Free--
		if fit.Group >= 0 {
			p.advert.Groups[fit.Group].Free--
			p.advert.Groups[fit.Group].Warm--
		}
	}
}

// survey is what a worker knows of the others. It asks only once it has a job
// that it cannot run itself, and a job fails only on answers that are newer than it.
type survey struct {
	self   *place
	places map[string]*place
	hosts  map[string]map[*place]bool

	round, surveyed uint64 // the latest round that has begun, and the latest that has ended
	began           time.Time
	awaited         map[*place]bool // nil until the names are known
	another         bool            // another round must follow this one
}

func (r *Router) place(worker string) *place {
	if r.places[worker] == nil {
		delays := backoff.ExponentialBackOff{InitialInterval: firstBackoff, Multiplier: 2, MaxInterval: maxBackoff}
		r.places[worker] = &place{name: worker, jobs: map[*Job]bool{}, offers: map[*Job]bool{}, backoff: delays}
	}
	return r.places[worker]
}

func (r *Router) startSurvey() {
	r.another = r.round > r.surveyed
	if !r.another {
		r.round, r.began, r.awaited = r.round+1, r.now, nil
		r.host.ListPeers()
	}
}

// surveyedSince reports whether a survey that is newer than a job has ended, and starts one if needed.
func (r *Router) surveyedSince(j *Job) bool {
	if r.round < j.neededRound {
		r.startSurvey()
	}
	return r.surveyed >= j.neededRound
}

// knowsPeers reports whether enough is known to choose a peer, and starts a survey if the last is old.
func (r *Router) knowsPeers() bool {
	if r.round == r.surveyed && r.now.Sub(r.began) >= surveyEvery {
		r.startSurvey()
	}
	return r.surveyed > 0 || r.now.Sub(r.began) >= firstSurveyWait
}

// Survey answers Host.ListPeers.
func (r *Router) Survey(others []string) {
	r.awaited = make(map[*place]bool)
	for _, name := range append(others, r.self.name) {
		r.awaited[r.place(name)] = true
		r.host.Post(name, &wire.Survey{Round: r.round})
	}
}

// Advert takes what a worker says of itself, and keeps it.
func (r *Router) Advert(worker string, f *wire.Advert) {
	p := r.place(worker)
	r.setHost(p, f.Host)
	p.advert = f
	r.dirty = true
	if f.Round == r.round {
		r.answered(p)
	}
}

// setHost moves a worker from the host that its advert names to another, or with "", to none.
func (r *Router) setHost(p *place, host string) {
	if p.sameHost != nil {
		if p.advert.Host == host {
			return
		}
		delete(p.sameHost, p)
		if len(p.sameHost) == 0 {
			delete(r.hosts, p.advert.Host)
		}
		p.sameHost = nil
	}
	if host == "" {
		return
	}
	if r.hosts[host] == nil {
		r.hosts[host] = make(map[*place]bool)
	}
	p.sameHost = r.hosts[host]
	p.sameHost[p] = true
}

func (r *Router) answered(p *place) {
	awaited := r.awaited[p]
	delete(r.awaited, p)
	if awaited && len(r.awaited) == 0 {
		r.endSurvey()
	}
}

func (r *Router) endSurvey() {
	r.surveyed, r.awaited = r.round, nil
	r.dirty = true
	r.recall()
	if r.another {
		r.startSurvey()
	}
}

func (r *Router) tickSurvey() {
	if r.awaited != nil && r.now.Sub(r.began) >= surveyTimeout {
		r.endSurvey()
		return
	}
	for _, alike := range r.parked {
		for j, since := range alike {
			if j.plain || r.now.Sub(since) >= startTimeout {
				r.knowsPeers()
				return
			}
		}
	}
}

// Lost says that the link to a worker has ended, or could not be made.
func (r *Router) Lost(worker string, why wire.Error) {
	p := r.places[worker]
	if p == nil {
		return
	}
	delete(r.places, worker)
	r.setHost(p, "")
	newestFirst := func(a, b *Job) int { return cmp.Compare(b.number, a.number) }
	for _, j := range slices.SortedFunc(maps.Keys(p.jobs), newestFirst) {
		switch j.State {
		case wire.JobPending:
			r.leave(j)
			r.wait(j)
		case wire.JobPreparing:
			r.setback(j, wire.StepLost, why)
		default: // even if it was not known to have begun, the report of that may be what was lost
			r.lose(j, why.Message)
		}
	}
	r.answered(p)
	r.dirty = true
}

package router

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// demandQueue has the jobs that wait with one demand. Only its first job is tried, so a
// change of capacity costs the same however many wait.
type demandQueue struct {
	jobs    fifo.List[*Job]
	noWait  int        // how many of the jobs fail, and do not wait, if all workers are full
	why     wire.Error // why the first job has not been placed
	matched time.Time  // when a worker last matched the demand
}

// wait queues a job for placement. A new job goes last, and one that was offered before goes first.
func (r *Router) wait(j *Job) {
	if r.queues[j.key] == nil {
		r.queues[j.key] = new(demandQueue)
	}
	j.queue = r.queues[j.key]
	var before *fifo.Node[*Job]
	if j.number < r.count {
		before = j.queue.jobs.Front()
	}
	j.link.Value = j
	j.queue.jobs.InsertBefore(&j.link, before)
	if j.order.NoWait {
		j.queue.noWait++
	}
	j.neededRound = r.round + 1
	j.waitBegan = r.now
	r.dirty = true
}

// Advance places the jobs that can be, and fails those that never will.
func (r *Router) Advance() {
	if !r.dirty {
		return
	}
	var waiting []*demandQueue
	for key, l := range r.queues {
		if l.jobs.Len() > 0 {
			waiting = append(waiting, l)
		} else if r.now.Sub(l.matched) >= rematchTimeout {
			delete(r.queues, key)
		}
	}
	oldestFirst := func(a, b *demandQueue) int {
		return cmp.Compare(a.jobs.Front().Value.number, b.jobs.Front().Value.number)
	}
	for _, l := range slices.SortedFunc(slices.Values(waiting), oldestFirst) {
		for l.jobs.Len() > 0 && r.dispatch(l.jobs.Front().Value) {
		}
		if l.noWait == 0 || l.why.Code != wire.Full {
			continue
		}
		for j := range l.jobs.All() {
			if j.order.NoWait && r.surveyedSince(j) {
				r.end(j, l.why)
			}
		}
	}
	r.dirty = false
}

// dispatch reports whether a job has left its queue.
func (r *Router) dispatch(j *Job) bool {
	l := j.queue
	notRefused := func(p *place) bool { return r.mayOffer(j, p) }
	elsewhere := func(p *place) bool { return notRefused(p) && p != j.avoid }
	least := r.neededMatch(&j.Demand)
	var to *place
	if j.recalled {
		warm := func(p *place) bool { return notRefused(p) && p.fit(&j.Demand).Warm > len(p.offers) }
		to = r.choose(&j.Demand, least, warm)
	}
	here := func(p *place) bool { return p == r.self && elsewhere(p) && p.hasWeights(&j.Demand) }
	to = cmp.Or(to, r.choose(&j.Demand, Runner, here))
	if to == nil {
		if !r.knowsPeers() {
			return false
		}
		to = cmp.Or(r.choose(&j.Demand, least, elsewhere), r.choose(&j.Demand, least, notRefused))
		// A worker that has only just got the weights is worth a short wait for news.
		if to != nil && !to.hasWeights(&j.Demand) && !r.surveyedSince(j) && r.now.Sub(j.waitBegan) < firstSurveyWait {
			return false
		}
	}
	if to == nil && least == Consumer && !r.anyConsumer(&j.Demand) {
		least = NoConsumer
		if !r.surveyedSince(j) {
			return false
		}
		to = r.choose(&j.Demand, NoConsumer, notRefused)
	}
	if to != nil {
		l.why, l.matched = wire.Error{}, r.now
		j.tried, j.recalled = nil, false
		r.offer(j, to)
		return true
	}
	l.why = r.explain(j, least)
	if l.why.Code == wire.Full {
		l.matched = r.now
		return false
	}
	mayMatchSoon := r.now.Before(j.matchDeadline) || r.now.Sub(l.matched) < rematchTimeout
	if !r.surveyedSince(j) || l.why.Code == wire.NotFound && mayMatchSoon {
		return false
	}
	why := l.why
	if j.lastLoss != "" {
		why.Message += "; its last attempt ended because " + j.lastLoss
	}
	r.end(j, why)
	return true
}

// choose returns a worker that has room. It prefers the one whose host has most of the demand's
// weights, then this worker, and then the one that has most room.
func (r *Router) choose(d *wire.Demand, least Match, allowed func(*place) bool) (best *place) {
	var mostFree int
	var mostHeld int64
	for _, p := range r.places {
		if !allowed(p) || r.now.Before(p.backoffEnd) {
			continue
		}
		fit := p.fit(d)
		free := fit.Free - len(p.offers)
		if fit.Match < least || fit.Refusal != "" || free <= 0 {
			continue
		}
		held, all := p.held(d)
		if p == r.self && all {
			return p
		} else if p == r.self {
			free = math.MaxInt
		}
		better := cmp.Or(cmp.Compare(held, mostHeld), cmp.Compare(free, mostFree))
		if better > 0 || better == 0 && p.name < best.name {
			best, mostHeld, mostFree = p, held, free
		}
	}
	return best
}

// neededMatch returns the match that a demand needs. A channel that has runners anywhere is not for plain consumers.
func (r *Router) neededMatch(d *wire.Demand) Match {
	for _, p := range r.places {
		if p.advert != nil && indexOf(p.advert.Groups, d.Channel) >= 0 {
			return Runner
		}
	}
	return Consumer
}

// anyConsumer reports whether a worker that matches has a consumer, or the graph.
func (r *Router) anyConsumer(d *wire.Demand) bool {
	for _, p := range r.places {
		if p.fit(d).Match >= Consumer {
			return true
		}
	}
	return false
}

// explain tells apart the three reasons why no worker was chosen.
func (r *Router) explain(j *Job, least Match) wire.Error {
	var full, refusing, others []string
	for _, p := range r.places {
		fit := p.fit(&j.Demand)
		if refusal := j.refusals[p.name]; refusal != "" || fit.Match >= least && fit.Refusal != "" {
			refusing = append(refusing, p.name+": "+cmp.Or(refusal, fit.Refusal))
		} else if last := j.postponed[p.name]; fit.Match >= least && r.now.Before(last.until) {
			full = append(full, p.name+", which could not prepare the job lately: "+last.why)
		} else if fit.Match >= least && r.now.Before(p.backoffEnd) {
			full = append(full, p.name+", which has refused an offer lately")
		} else if fit.Match >= least {
			full = append(full, p.name)
		} else if len(full)+len(refusing) == 0 {
			others = append(others, p.describeMismatch(&j.Demand))
		}
	}
	switch {
	case len(full) > 0:
		return wire.Errorf(wire.Full, "all are full that match %s: %s", describe(&j.Demand), summarize(full))
	case len(refusing) > 0:
		return wire.Errorf(wire.Unavailable, "all refused that match %s: %s", describe(&j.Demand), summarize(refusing))
	}
	return wire.Errorf(wire.NotFound, "nothing matches %s: %s", describe(&j.Demand), summarize(others))
}

// describeMismatch says what a worker that does not match has instead.
func (p *place) describeMismatch(d *wire.Demand) string {
	if p.advert == nil {
		return p.name + " has not answered"
	} else if d.Graph != "" && !slices.Contains(p.advert.Graphs, d.Graph) {
		return p.name + " has no such graph that is ready"
	}
	var groups []string
	for _, c := range p.advert.Groups {
		if c.Channel == d.Channel {
			groups = append(groups, fmt.Sprintf("[%v]", label.Profile{Labels: c.Labels, Mandatory: c.Mandatory}))
		}
	}
	if len(groups) > 0 {
		return p.name + " has runners with " + strings.Join(groups, " and ")
	}
	own := label.Profile{Labels: p.advert.Labels, Mandatory: p.advert.Mandatory}
	if selector(d).Matches(own) {
		return p.name + " has no runner for the channel"
	}
	return fmt.Sprintf("%s has [%v]", p.name, own)
}

func summarize(all []string) string {
	const shown = 6
	slices.Sort(all)
	if len(all) > shown {
		all = append(all[:shown], fmt.Sprintf("and %d more", len(all)-shown))
	}
	return wire.Clip(strings.Join(all, "; "), wire.MaxReason)
}

func (r *Router) unpark(j *Job) {
	delete(r.parked[j.key], j)
	if len(r.parked[j.key]) == 0 {
		delete(r.parked, j.key)
	}
}

// recall takes back the jobs that have not begun, and have a better place: those in a channel
// that has no consumer, and those whose runner is slow to start while another is free.
func (r *Router) recall() {
	taken := make(map[*place]int)
	for _, alike := range r.parked {
		for j, since := range alike {
			least := r.neededMatch(&j.Demand)
			if r.choose(&j.Demand, least, func(*place) bool { return true }) == nil {
				break // nor is there room for the other jobs with this demand
			}
			hasConsumer := j.plain && least == Consumer && j.at.fit(&j.Demand).Match == Consumer
			if j.recalled || hasConsumer || !j.plain && r.now.Sub(since) < startTimeout {
				continue
			}
			to := r.choose(&j.Demand, least, func(p *place) bool {
				ready := p.fit(&j.Demand).Warm > len(p.offers)+taken[p] && p.hasWeights(&j.Demand)
				return r.mayOffer(j, p) && (j.plain || ready)
			})
			if to != nil {
				j.recalled = true
				taken[to]++
				r.halt(j, wire.IfWaiting)
			}
		}
	}
}

// halt asks the worker that has a job to stop its current attempt.
func (r *Router) halt(j *Job, urge wire.Urge) {
	r.host.Post(j.at.name, &wire.Halt{Attempt: j.Current(), Urge: urge, Reason: j.stopReason})
}

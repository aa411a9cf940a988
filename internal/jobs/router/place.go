package router

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tensorferry/tensorferry/internal/fifo"
	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// line is the jobs that wait with one demand. Only its first is tried, so a
// change of capacity costs the same however many wait.
type line struct {
	jobs      fifo.List[*Job]
	impatient int
	why       wire.Error // the first is not placed
	matched   time.Time  // when something last did
}

// wait puts a job in line: a new one last, and one that has been out first.
func (r *Router) wait(j *Job) {
	if j.line = r.lines[j.key]; j.line == nil {
		j.line = new(line)
		r.lines[j.key] = j.line
	}
	var before *fifo.Node[*Job]
	if j.number < r.count {
		before = j.line.jobs.Front()
	}
	j.inLine.Value = j
	if j.line.jobs.InsertBefore(&j.inLine, before); j.order.NoWait {
		j.line.impatient++
	}
	j.needs, r.dirty = r.round+1, true
}

// Advance places the jobs that can be, and fails those that never will.
func (r *Router) Advance() {
	if !r.dirty {
		return
	}
	maps.DeleteFunc(r.lines, func(_ string, l *line) bool { return l.jobs.Len() == 0 && r.now.Sub(l.matched) >= rematchPatience })
	waiting := slices.DeleteFunc(slices.Collect(maps.Values(r.lines)), func(l *line) bool { return l.jobs.Len() == 0 })
	oldestFirst := func(a, b *line) int { return cmp.Compare(a.jobs.Front().Value.number, b.jobs.Front().Value.number) }
	for _, l := range slices.SortedFunc(slices.Values(waiting), oldestFirst) {
		for l.jobs.Len() > 0 && r.dispatch(l.jobs.Front().Value) {
		}
		if l.impatient == 0 || l.why.Code != wire.Full {
			continue
		}
		for j := range l.jobs.All() {
			if j.order.NoWait && r.informed(j) {
				r.end(j, l.why)
			}
		}
	}
	r.dirty = false
}

// dispatch reports whether a job has left its line.
func (r *Router) dispatch(j *Job) bool {
	l := j.line
	willing := func(p *place) bool { return j.refusals[p.name] == "" }
	elsewhere := func(p *place) bool { return willing(p) && p != j.avoid }
	least := r.least(&j.Demand)
	var to *place
	if j.recalled {
		to = r.choose(&j.Demand, least, func(p *place) bool { return willing(p) && p.fit(&j.Demand).Warm > p.offers })
	}
	if to = cmp.Or(to, r.choose(&j.Demand, Runner, func(p *place) bool { return p == r.self && elsewhere(p) })); to == nil {
		if !r.acquainted() {
			return false
		}
		to = cmp.Or(r.choose(&j.Demand, least, elsewhere), r.choose(&j.Demand, least, willing))
	}
	if to == nil && least == Consumer && !r.heard(&j.Demand) {
		if least = Unheard; !r.informed(j) {
			return false
		}
		to = r.choose(&j.Demand, Unheard, willing)
	}
	if to != nil {
		l.why, l.matched, j.tried, j.recalled = wire.Error{}, r.now, nil, false
		r.offer(j, to)
		return true
	}
	switch l.why = r.explain(j, least); {
	case l.why.Code == wire.Full:
		l.matched = r.now
		return false
	case !r.informed(j), l.why.Code == wire.NotFound && (r.now.Before(j.patient) || r.now.Sub(l.matched) < rematchPatience):
		return false
	}
	why := l.why
	if j.lastLoss != "" {
		why.Message += "; its last attempt ended because " + j.lastLoss
	}
	r.end(j, why)
	return true
}

// choose returns this worker if it has room, or else the one that has most.
func (r *Router) choose(d *wire.Demand, least Match, allowed func(*place) bool) (best *place) {
	most := 0
	for _, p := range r.places {
		if !allowed(p) || r.now.Before(p.resting) {
			continue
		}
		fit := p.fit(d)
		if free := fit.Free - p.offers; fit.Match < least || fit.Refusal != "" || free <= 0 {
			continue
		} else if p == r.self {
			return p
		} else if free > most || free == most && p.name < best.name {
			best, most = p, free
		}
	}
	return best
}

// least returns the match that a demand needs. A channel that has runners anywhere is not for plain consumers.
func (r *Router) least(d *wire.Demand) Match {
	for _, p := range r.places {
		if p.advert != nil && slices.ContainsFunc(p.advert.Groups, func(c wire.RunnerGroup) bool { return c.Channel == d.Channel }) {
			return Runner
		}
	}
	return Consumer
}

// heard reports whether a worker that matches has a consumer, or the graph.
func (r *Router) heard(d *wire.Demand) bool {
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
		} else if fit.Match >= least && r.now.Before(p.resting) {
			full = append(full, p.name+", which has refused an offer lately")
		} else if fit.Match >= least {
			full = append(full, p.name)
		} else if len(full)+len(refusing) == 0 {
			others = append(others, p.offering(&j.Demand))
		}
	}
	switch {
	case len(full) > 0:
		return wire.Errorf(wire.Full, "all are full that match %s: %s", describe(&j.Demand), some(full))
	case len(refusing) > 0:
		return wire.Errorf(wire.Unavailable, "all refused that match %s: %s", describe(&j.Demand), some(refusing))
	}
	return wire.Errorf(wire.NotFound, "nothing matches %s: %s", describe(&j.Demand), some(others))
}

// offering says what a worker that does not match has instead.
func (p *place) offering(d *wire.Demand) string {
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

func some(all []string) string {
	const shown = 6
	if slices.Sort(all); len(all) > shown {
		all = append(all[:shown], fmt.Sprintf("and %d more", len(all)-shown))
	}
	return wire.Clip(strings.Join(all, "; "), wire.MaxReason)
}

func (r *Router) park(j *Job) {
	if r.parked[j.key] == nil {
		r.parked[j.key] = make(map[*Job]time.Time)
	}
	r.parked[j.key][j] = r.now
}

func (r *Router) unpark(j *Job) {
	delete(r.parked[j.key], j)
	if len(r.parked[j.key]) == 0 {
		delete(r.parked, j.key)
	}
}

// recall takes back the jobs that have not begun, and have a better place: those in a channel
// that nobody listens to, and those whose runner is slow to start while another is free.
func (r *Router) recall() {
	taken := make(map[*place]int)
	for _, alike := range r.parked {
		r.recallAlike(alike, taken)
	}
}

func (r *Router) recallAlike(parked map[*Job]time.Time, taken map[*place]int) {
	for j, since := range parked {
		least := r.least(&j.Demand)
		if r.choose(&j.Demand, least, func(*place) bool { return true }) == nil {
			return // nor is there room for any of the others
		}
		if j.recalled || j.plain && least == Consumer && j.at.fit(&j.Demand).Match == Consumer || !j.plain && r.now.Sub(since) < startPatience {
			continue
		}
		to := r.choose(&j.Demand, least, func(p *place) bool {
			return j.refusals[p.name] == "" && (j.plain || p.fit(&j.Demand).Warm > p.offers+taken[p])
		})
		if to != nil {
			j.recalled = true
			taken[to]++
			r.host.Post(j.at.name, &wire.Halt{Attempt: j.Current(), Urge: wire.IfWaiting})
		}
	}
}

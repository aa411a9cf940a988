package soak

import (
	"fmt"
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// maxDeliveries is how many consumers may die with a pass before it fails.
const maxDeliveries = 3

// ledger reads the journal, and accounts for all that was sent. It does no IO.
// Its clock is the position in the journal.
type ledger struct {
	layout
	report *Report
	now    int

	// Of this round.
	began    int
	accounts map[route]*account
	views    map[string]int // since when each is held
	rested   map[processID]bool
	deaths   []death
	unlinks  []unlink

	// earlier has the accounts of the last round. What failed with a link may still arrive.
	earlier      map[route]*account
	everDied     map[string]bool // the workers that have ever died
	everUnlinked map[[2]string]bool
	jobs         map[string]*ownedJobs // of each worker, since it last did
	unlinked     map[processID]uint64  // how many ends of links each life of a worker has logged
	tasks        map[string]outcome    // the pool's records, at the last rest
}

// route is a pass at one destination, or a request, or a job.
type route struct{ id, to string }

type account struct {
	route
	sent           entry
	at             int
	accepted, done *entry

	told     map[event]int // how many entries there are of each event
	again    int           // deliveries with the mark of a redelivery
	attempts map[int]bool  // of a job, that a runner has begun
}

type death struct {
	processID
	at int
}

// unlink is the end of a link between two hosts, as one of its workers saw it.
type unlink struct {
	workers [2]string
	at      int
}

func newLedger(layout layout, report *Report) *ledger {
	l := &ledger{
		layout: layout, report: report,
		accounts: map[route]*account{}, views: map[string]int{}, rested: map[processID]bool{},
		everDied: map[string]bool{}, jobs: map[string]*ownedJobs{}, unlinked: map[processID]uint64{},
		everUnlinked: map[[2]string]bool{},
	}
	for _, s := range sites {
		l.jobs[s.name] = new(ownedJobs)
	}
	return l
}

func (l *ledger) enter(e entry) {
	l.now++
	key := route{e.ID, e.To}
	switch e.Event {
	case sent:
		l.accounts[key] = &account{route: key, sent: e, at: l.now, told: map[event]int{}}
		if e.To == toJobs {
			l.jobs[e.Who.Worker].sent++
		}
	case corrupted:
		l.report.Corrupted++
		l.report.breakf("corrupted: %s, %s", e.Who, e.Detail)
	case held:
		l.views[e.ID] = l.now
	case rechecked:
		if n := len(l.deaths); n > 0 && l.deaths[n-1].at > l.views[e.ID] {
			l.report.HeldAcrossDeaths++
			if e.To == toCache {
				l.report.Entries.HeldAcrossDeaths++
			}
		}
		delete(l.views, e.ID)
	case loaded:
		l.enterWeightsAnswer(e)
	case unlinked:
		l.unlinked[e.Who]++
		if l.apart(e.Who.Worker, e.To) {
			l.unlinks = append(l.unlinks, unlink{[2]string{e.Who.Worker, e.To}, l.now})
			l.everUnlinked[[2]string{e.Who.Worker, e.To}] = true
			l.report.LinksEnded++
		}
	case stored, matched, got:
		l.enterCacheAnswer(e)
	case rested:
		l.rested[e.Who] = true
	case died:
		l.deaths = append(l.deaths, death{e.Who, l.now})
		if e.Who.Role == workerRole {
			l.everDied[e.Who.Worker] = true
			l.jobs[e.Who.Worker] = new(ownedJobs)
		}
	default:
		l.enterStep(e)
	}
}

// enterStep enters what has become of something that was sent.
func (l *ledger) enterStep(e entry) {
	key := route{e.ID, e.To}
	a := l.accounts[key]
	if a == nil {
		if !l.pool || l.earlier[key] == nil {
			l.report.breakf("%s has %s %s, which nobody sent there in this round", e.Who, e.Event, e.ID)
		}
		return
	}
	a.enter(e)
	switch isAccepted := e.Event == accepted && e.Code == ""; {
	case e.Event == ran:
		l.enterAttempt(a, e)
	case isAccepted && e.To == toJobs:
		l.jobs[e.Who.Worker].accepted++
	case e.Who.Role == pythonRole && (isAccepted || e.Event == received):
		l.report.PythonPasses++
	}
}

func (l *ledger) enterWeightsAnswer(e entry) {
	switch e.Code {
	case "":
		l.report.Weights.Loaded++
	case wire.NotFound, wire.Full:
		l.report.Weights.Missed++
	default:
		l.report.breakf("weights %s failed %s: %s", e.ID, e.Who, e.Detail)
	}
}

func (l *ledger) enterCacheAnswer(e entry) {
	switch entries := &l.report.Entries; {
	case e.Code != "":
		l.report.breakf("a cache failed %s, which should have %s entries or missed them: %s", e.Who, e.Event, e.Detail)
	case e.Event == stored:
		entries.Put += e.Count
	case e.Event == matched:
		entries.Matched += e.Count
	default:
		entries.Got += e.Count
	}
}

func (a *account) enter(e entry) {
	a.told[e.Event]++
	switch {
	case e.Event == accepted:
		a.accepted = &e
	case e.Event == done:
		a.done = &e
	case e.Redelivered && e.Event == received:
		a.again++
	}
}

// settle closes the accounts of a round. Nothing may be under way any more.
func (l *ledger) settle() {
	for _, a := range l.accounts {
		l.settleAccount(a)
	}
	l.earlier = l.accounts
	l.accounts = map[route]*account{}
	clear(l.views)
	clear(l.rested)
	l.began = l.now
	l.deaths, l.unlinks = nil, nil
}

func (l *ledger) settleAccount(a *account) {
	tally := l.report.Outcomes.of(a.to)
	abandoned := l.count(a.at, func(who processID) bool { return who == a.sent.Who }) > 0
	if a.isPass() {
		l.checkCertainty(a)
	}
	switch {
	case a.accepted == nil && abandoned:
		return
	case a.accepted == nil:
		l.report.breakf("%s was neither accepted nor refused", a)
		return
	case a.accepted.Code != "":
		tally.Refused++
		if !l.explainsRefusal(a) {
			l.report.breakf("%s was refused for no reason: %s", a, a.accepted.Detail)
		}
		return
	}

	tally.Accepted++
	if a.isPass() {
		l.report.Passes++
		l.report.Bytes += a.sent.Bytes
		l.report.Redelivered += a.again
	} else if a.to == toJobs {
		l.settleJob(a)
	}
	fresh, requeues := a.told[received]-a.again, a.told[requeued]
	if fresh > 1+requeues || fresh+a.again > maxDeliveries+requeues {
		l.report.breakf("%s came %d times as new and %d as redelivered, after %d requeues", a, fresh, a.again, requeues)
	}
	switch {
	case a.done == nil && !abandoned:
		l.lose(a, "its sender never heard of it again")
	case a.done == nil && a.told[finished] > 0:
		tally.Delivered++
	case a.done == nil && (!a.isPass() || a.sent.Revocable || l.explains(a, wire.Rejected) || l.explains(a, wire.Lost)):
		tally.Abandoned++
	case a.done == nil:
		l.lose(a, "no consumer finished it after its sender had gone, though its workers lived")
	case a.done.Code == "" && a.isPass() && a.told[finished] == 0:
		l.lose(a, "its sender was told that it was finished, but no consumer did that")
	case a.done.Code == "":
		tally.Delivered++
	case a.done.Code == incomplete:
		l.lose(a, a.done.Detail)
	default:
		tally.Reported++
		if !l.explains(a, a.done.Code) {
			l.report.breakf("%s failed for no reason: %s", a, a.done.Detail)
		}
	}
}

func (l *ledger) lose(a *account, how string) {
	l.report.Lost++
	l.report.breakf("lost: %s was accepted, and %s", a, how)
}

// checkCertainty checks that no consumer has finished a pass whose sender was told that none ever will.
// A consumer records its verdict before it gives it, so its death or its worker's may come in between.
func (l *ledger) checkCertainty(a *account) {
	involved := func(who processID) bool { return who.consumes(a.to) || who.is(workerRole, a.to) }
	for _, answer := range []*entry{a.accepted, a.done} {
		if answer != nil && answer.Certain && a.told[finished] > 0 && l.count(a.at, involved) == 0 {
			l.report.breakf("%s was finished, but its sender was told it could send it again: %s", a, answer.Detail)
			return
		}
	}
}

// isLinkFailure reports whether a code is what a sender gets while a link is down.
func isLinkFailure(code wire.Code) bool {
	return code == wire.Lost || code == wire.Unreachable || code == wire.Unavailable
}

// explainsRefusal is explains for a refusal, which may also come of a worker or a link that is not back yet.
func (l *ledger) explainsRefusal(a *account) bool {
	from, code := a.sent.Who.Worker, a.accepted.Code
	unlinked := l.everUnlinked[[2]string{from, a.to}] || l.everUnlinked[[2]string{a.to, from}]
	return l.explains(a, code) || l.everDied[a.to] || l.everDied[from] || unlinked && isLinkFailure(code)
}

// explains reports whether anything has happened that may fail a route with that code.
func (l *ledger) explains(a *account, code wire.Code) bool {
	if a.sent.Revocable && slices.Contains([]wire.Code{wire.Cancelled, wire.Expired, wire.Full}, code) {
		return true
	}
	if a.sent.Weights && code == wire.Unavailable {
		return true // they may not have been published yet
	}
	if !a.isPass() {
		// It may go to any worker, and to a runner whose death is not yet known.
		roles := []role{workerRole, graphRole}
		if a.to == toJobs {
			roles = []role{workerRole, jobsRole, supervisedRole}
		}
		involved := func(who processID) bool { return slices.Contains(roles, who.Role) }
		return code != wire.Rejected && (l.count(l.began, involved) > 0 || len(l.unlinks) > 0)
	}
	from := a.sent.Who.Worker
	workers := l.count(a.at, func(who processID) bool { return who.is(workerRole, a.to) || who.is(workerRole, from) })
	consumers := l.count(a.at, func(who processID) bool { return who.consumes(a.to) })
	return workers > 0 || isLinkFailure(code) && l.unlinkedSince(a.at, from, a.to) ||
		code == wire.Rejected && (a.told[failed] > 0 || consumers >= maxDeliveries)
}

// unlinkedSince reports whether a link between two workers has ended after a moment of this round.
func (l *ledger) unlinkedSince(after int, one, other string) bool {
	return slices.ContainsFunc(l.unlinks, func(u unlink) bool {
		return u.at > after && (u.workers == [2]string{one, other} || u.workers == [2]string{other, one})
	})
}

// count returns how many of some processes have died after a moment of this round.
func (l *ledger) count(after int, among func(processID) bool) (n int) {
	for _, d := range l.deaths {
		if d.at > after && among(d.processID) {
			n++
		}
	}
	return n
}

func (r route) isPass() bool { return r.to != toGraph && r.to != toJobs }

func (r route) String() string { return fmt.Sprintf("%s to %s", r.id, r.to) }

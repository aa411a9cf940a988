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
	report *Report
	now    int

	// Of this round.
	began    int
	accounts map[route]*account
	views    map[string]int // since when each is held
	rested   map[processID]bool
	deaths   []death

	everDied map[string]bool // the workers that have ever died
	jobs     map[string]int  // that each worker has accepted since it last did
}

// route is a pass at one destination, or a request, or a job.
type route struct{ id, to string }

type account struct {
	route
	sent           entry
	at             int
	accepted, done *entry

	told  map[event]int // how many entries there are of each event
	again int           // deliveries with the mark of a redelivery
}

type death struct {
	processID
	at int
}

func newLedger(report *Report) *ledger {
	return &ledger{
		report: report, accounts: map[route]*account{}, views: map[string]int{}, rested: map[processID]bool{},
		everDied: map[string]bool{}, jobs: map[string]int{},
	}
}

func (l *ledger) enter(e entry) {
	l.now++
	key := route{e.ID, e.To}
	switch e.Event {
	case sent:
		l.accounts[key] = &account{route: key, sent: e, at: l.now, told: map[event]int{}}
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
	case stored, matched, got:
		l.enterCacheAnswer(e)
	case rested:
		l.rested[e.Who] = true
	case died:
		l.deaths = append(l.deaths, death{e.Who, l.now})
		if e.Who.Role == workerRole {
			l.everDied[e.Who.Worker] = true
			l.jobs[e.Who.Worker] = 0
		}
	default:
		if e.Event == accepted && e.To == toJobs && e.Code == "" {
			l.jobs[e.Who.Worker]++
		}
		if a := l.accounts[key]; a != nil {
			a.enter(e)
		} else {
			l.report.breakf("%s has %s %s, which nobody sent there in this round", e.Who, e.Event, e.ID)
		}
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
	clear(l.accounts)
	clear(l.views)
	clear(l.rested)
	l.began, l.deaths = l.now, nil
}

func (l *ledger) settleAccount(a *account) {
	tally := l.report.Outcomes.of(a.to)
	abandoned := l.count(a.at, func(who processID) bool { return who == a.sent.Who }) > 0
	switch {
	case a.accepted == nil && abandoned:
		return
	case a.accepted == nil:
		l.report.breakf("%s was neither accepted nor refused", a)
		return
	case a.accepted.Code != "":
		tally.Refused++
		if !l.explains(a, a.accepted.Code) && !l.everDied[a.to] && !l.everDied[a.sent.Who.Worker] {
			l.report.breakf("%s was refused for no reason: %s", a, a.accepted.Detail)
		}
		return
	}

	tally.Accepted++
	if a.isPass() {
		l.report.Passes++
		l.report.Bytes += a.sent.Bytes
		l.report.Redelivered += a.again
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
	case a.done == nil && (!a.isPass() || l.explains(a, wire.Rejected) || a.sent.Revocable):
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

// explains reports whether anything has happened that may fail a route with that code.
func (l *ledger) explains(a *account, code wire.Code) bool {
	if a.sent.Revocable && slices.Contains([]wire.Code{wire.Cancelled, wire.Expired, wire.Full}, code) {
		return true
	}
	if !a.isPass() {
		// It may go to any worker, and to a runner whose death is not yet known.
		runner := map[string]role{toGraph: graphRole, toJobs: jobsRole}[a.to]
		involved := func(who processID) bool { return who.Role == workerRole || who.Role == runner }
		return code != wire.Rejected && l.count(l.began, involved) > 0
	}
	workers := l.count(a.at, func(who processID) bool {
		return who.Role == workerRole && (who.Worker == a.to || who.Worker == a.sent.Who.Worker)
	})
	consumers := l.count(a.at, func(who processID) bool { return who.Role == consumerRole && who.Worker == a.to })
	return workers > 0 || code == wire.Rejected && (a.told[failed] > 0 || consumers >= maxDeliveries)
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

package soak

import (
	"github.com/tensorferry/tensorferry/internal/wire"
)

// This file is the part of the ledger that checks that every job ends once.

// outcome is how a job has ended, in the pool's records.
type outcome struct {
	state   string
	code    wire.Code
	attempt int
}

// mostTasks is how many jobs a round may have, for the pool to be sure to remember them all.
const mostTasks = 4096

// ownedJobs counts the jobs of a worker's life.
type ownedJobs struct{ sent, accepted int }

// enterAttempt takes note that a runner has begun an attempt.
func (l *ledger) enterAttempt(a *account, e entry) {
	if a.attempts[e.Attempt] {
		l.report.breakf("attempt %d of %s has run twice", e.Attempt, a)
	} else if a.attempts == nil {
		a.attempts = map[int]bool{}
	}
	a.attempts[e.Attempt] = true
	l.report.Jobs.Attempts++
	if e.Who.Role == supervisedRole {
		l.report.Jobs.Supervised++
	}
}

// settleJob checks a job that its worker has accepted.
func (l *ledger) settleJob(a *account) {
	if len(a.attempts) > 1 {
		l.report.Jobs.RanAgain++
	}
	if a.sent.Weights && a.done != nil && a.done.Code == "" {
		l.report.Jobs.Prepared++
	}
	if a.told[ended] > 1 {
		l.report.breakf("the sender of %s was told of %d outcomes", a, a.told[ended])
	}
	if a.done != nil && a.done.Code == "" && !a.attempts[a.done.Attempt] {
		l.report.breakf("%s has the result of attempt %d, which no runner began", a, a.done.Attempt)
	}
}

// compareEnded checks how many jobs a worker says have ended, when it has none under way.
// Only a worker that has never died is checked, since the journal does not say which life had a job.
func (l *ledger) compareEnded(worker string, status wire.JobsStatus) {
	count, owned := int(status.Completed+status.Failed+status.Cancelled), l.jobs[worker]
	if !l.everDied[worker] && (count < owned.accepted || count > owned.sent) {
		l.report.breakf("worker %s has ended %d jobs, but was sent %d and accepted at least %d",
			worker, count, owned.sent, owned.accepted)
	}
}

// compareTasks checks that the pool has the outcomes that the senders got, and that it has changed none.
func (l *ledger) compareTasks(tasks map[string]outcome) {
	for id, before := range l.tasks {
		if now, kept := tasks[id]; kept && now != before {
			l.report.breakf("job %s has ended twice in the pool's records: as %v, and then as %v", id, before, now)
		}
	}
	l.tasks = tasks
	var jobs []*account
	for _, a := range l.accounts {
		if a.to == toJobs && a.accepted != nil && a.accepted.Code == "" {
			jobs = append(jobs, a)
		}
	}
	for _, a := range jobs {
		task, recorded := tasks[a.accepted.Job]
		ownerDied := l.count(a.at, func(who processID) bool { return who.is(workerRole, a.sent.Who.Worker) }) > 0
		switch {
		case ownerDied:
			// It may have told either the sender or the pool, and not the other.
		case !recorded && len(jobs) <= mostTasks:
			l.report.breakf("the pool has no record of %s, which is job %s", a, a.accepted.Job)
		case !recorded || a.done == nil:
		case a.done.Code == "" && task != outcome{wire.JobCompleted, "", a.done.Attempt}:
			l.report.breakf("%s gave the result of attempt %d, but the pool has %v", a, a.done.Attempt, task)
		case a.done.Code != "" && task.state == wire.JobCompleted && !a.sent.Revocable:
			l.report.breakf("%s completed in the pool's records, but its sender was told: %s", a, a.done.Detail)
		default:
			l.report.Jobs.Compared++
		}
	}
}

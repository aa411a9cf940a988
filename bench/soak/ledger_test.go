package soak

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// entered enters a script about something that a's producer sends, in a pool. Its steps are EVENT, EVENT:CODE,
// died:ROLE@WORKER, unlinked:WORKER@PEER, revocable (for sent), again (for received), certain:CODE (for done),
// and ran:ATTEMPT and result:ATTEMPT (for done).
func entered(to, script string) *ledger {
	l := newLedger(fullLayout, new(Report))
	for step := range strings.FieldsSeq(script) {
		name, detail, _ := strings.Cut(step, ":")
		left, right, _ := strings.Cut(detail, "@")
		attempt, _ := strconv.Atoi(detail)
		e := entry{Event: event(name), Who: processID{producerRole, "a", 0}, ID: "p", To: to, Code: wire.Code(detail), Job: "a/1"}
		switch name {
		case "died":
			e.Who = processID{role(left), right, 0}
		case "unlinked":
			e.Who, e.To = processID{workerRole, left, 0}, right
		case "revocable":
			e.Event, e.Revocable = sent, true
		case "again":
			e.Event, e.Redelivered = received, true
		case "certain":
			e.Event, e.Certain = done, true
		case "ran":
			e.Code, e.Attempt = "", attempt
		case "result":
			e.Event, e.Code, e.Attempt = done, "", attempt
		}
		l.enter(e)
	}
	return l
}

func settled(to, script string) *Report {
	l := entered(to, script)
	l.settle()
	return l.report
}

func TestLedgerAcceptsWhatThePromisesAllow(t *testing.T) {
	delivered, reported, abandoned := Tally{Accepted: 1, Delivered: 1}, Tally{Accepted: 1, Reported: 1}, Tally{Accepted: 1, Abandoned: 1}
	for _, c := range []struct {
		to, script string
		want       Tally
	}{
		{"b", "sent received finished accepted done", delivered},
		{"b", "sent accepted received requeued received finished done", delivered},
		{"b", "sent accepted received finished died:consumer@b again finished done", delivered},
		{"b", "sent accepted died:producer@a received finished", delivered},
		{"b", "sent accepted received failed done:rejected", reported},
		{"b", "sent accepted died:consumer@b died:consumer@b died:consumer@b done:rejected", reported},
		{"b", "sent accepted died:worker@b done:lost", reported},
		{"b", "sent accepted died:worker@a done:lost", reported},
		{"b", "revocable accepted done:expired", reported},
		{"b", "sent accepted died:producer@a died:worker@b", abandoned},
		{"b", "sent died:producer@a", Tally{}},
		{"b", "died:worker@b sent accepted:unreachable", Tally{Refused: 1}},
		{toGraph, "sent accepted done", delivered},
		{toGraph, "died:graph-runner@d sent accepted done:lost", reported},
		{toJobs, "sent accepted died:producer@a", abandoned},
		{"b", "sent accepted unlinked:a@b done:lost received finished", reported},
		{"b", "sent accepted unlinked:b@a died:producer@a", abandoned},
		{"b", "unlinked:a@b sent accepted:unreachable", Tally{Refused: 1}},
		{toJobs, "sent accepted ran:1 unlinked:a@b ran:2 ended result:2", delivered},
	} {
		r := settled(c.to, c.script)
		assert.Empty(t, r.Broken, c.script)
		assert.Equal(t, c.want, *r.Outcomes.of(c.to), c.script)
	}
}

func TestLedgerFindsWhatThePromisesForbid(t *testing.T) {
	for _, c := range [][3]string{
		{"b", "sent accepted", "lost: "},
		{"b", "sent accepted received finished", "lost: "},
		{"b", "sent accepted died:worker@b", "lost: "},
		{"b", "sent accepted received died:consumer@b done", "lost: "},
		{"b", "sent accepted died:producer@a", "lost: "},
		{"b", "died:worker@b sent accepted died:producer@a died:worker@c", "lost: "},
		{"b", "sent accepted died:producer@a received died:consumer@b", "lost: "},
		{toGraph, "sent accepted died:graph-runner@a", "lost: "},
		{toJobs, "sent accepted done:incomplete", "lost: "},
		{"b", "sent", "neither accepted nor refused"},
		{"b", "sent accepted:unreachable", "refused for no reason"},
		{"b", "sent accepted died:worker@c done:lost", "failed for no reason"},
		{"b", "sent accepted done:expired", "failed for no reason"},
		{"b", "sent accepted died:consumer@b died:consumer@b died:consumer@c done:rejected", "failed for no reason"},
		{toJobs, "sent accepted died:graph-runner@a done:lost", "failed for no reason"},
		{"b", "sent accepted received received finished done", "2 times as new"},
		{"b", "sent accepted received again again again finished done", "3 as redelivered"},
		{"b", "sent accepted unlinked:a@d done:lost", "failed for no reason"},
		{"b", "unlinked:a@b sent accepted done:lost", "failed for no reason"},
		{"c", "sent accepted unlinked:a@c done:lost", "failed for no reason"},
		{"b", "sent accepted unlinked:a@b", "lost: "},
		{"b", "sent accepted unlinked:a@b certain:lost received finished", "could send it again"},
		{toJobs, "sent accepted ran:1 ran:1 result:1", "has run twice"},
		{toJobs, "sent accepted ran:1 ended ended result:1", "told of 2 outcomes"},
		{toJobs, "sent accepted ran:1 result:2", "no runner began"},
		{"b", "loaded:internal", "weights p failed"},
		{"b", "received", "nobody sent"},
		{"b", "corrupted", "corrupted: "},
	} {
		r := settled(c[0], c[1])
		require.Len(t, r.Broken, 1, c[1])
		assert.Contains(t, r.Broken[0], c[2], c[1])
		assert.Equal(t, c[2] == "lost: ", r.Lost == 1, c[1])
		assert.Equal(t, c[2] == "corrupted: ", r.Corrupted == 1, c[1])
	}
}

func TestTheSenderTheOwnerAndThePoolMustAgreeOnAJob(t *testing.T) {
	const completed = "sent accepted ran:1 ran:2 result:2"
	second, lost := outcome{wire.JobCompleted, "", 2}, outcome{wire.JobFailed, wire.Lost, 2}
	broken := func(script string, records ...map[string]outcome) string {
		l := entered(toJobs, script)
		for _, tasks := range records {
			l.compareTasks(tasks)
			l.settle()
		}
		return strings.Join(l.report.Broken, "\n")
	}
	assert.Empty(t, broken(completed, map[string]outcome{"a/1": second}, nil))
	assert.Empty(t, broken(completed+" died:worker@a", map[string]outcome{"a/1": lost}))
	assert.Contains(t, broken(completed, nil), "no record")
	assert.Contains(t, broken(completed, map[string]outcome{"a/1": lost}), "but the pool has")
	assert.Contains(t, broken(completed, map[string]outcome{"a/1": {wire.JobCompleted, "", 1}}), "but the pool has")
	assert.Contains(t, broken("sent accepted unlinked:a@b done:lost", map[string]outcome{"a/1": second}), "but its sender was told")
	assert.Contains(t, broken(completed, map[string]outcome{"a/1": second}, map[string]outcome{"a/1": lost}), "ended twice")

	for ended, problems := range []int{1, 0, 1} {
		l := entered(toJobs, completed)
		l.compareEnded("a", wire.JobsStatus{Completed: uint64(ended)})
		assert.Len(t, l.report.Broken, problems, "the owner has ended %d jobs", ended)
	}
}

func TestOnlyGrowthThatGoesOnBreaksAPromise(t *testing.T) {
	broken := func(at func(i int64) Sample) string {
		r := &Report{Workers: []*Worker{{Name: "a"}}}
		for i := range int64(120) {
			r.Workers[0].Samples = append(r.Workers[0].Samples, at(i))
		}
		r.checkGrowth()
		return strings.Join(r.Broken, "\n")
	}
	assert.Empty(t, broken(func(i int64) Sample {
		return Sample{MemoryBytes: min(i, 50) << 20, OpenFiles: 50 + i%20, Jobs: int(i) * 330}
	}))
	assert.Contains(t, broken(func(i int64) Sample { return Sample{MemoryBytes: i << 18, Jobs: int(i) * 330} }), "memory of worker a")
	assert.Contains(t, broken(func(i int64) Sample { return Sample{OpenFiles: i / 2} }), "files of worker a")
}

func TestVerifyFindsEveryKindOfDamage(t *testing.T) {
	good := sealed("p", minTensor, 100_000, 100_000)
	require.NoError(t, verify("p", good, 0))
	assert.Error(t, verify("q", good, 0), "another pass")
	assert.Error(t, verify("p", good[:2], 0), "a tensor is missing")
	assert.Error(t, verify("p", nil, 0), "all are")
	swapped := slices.Clone(good)
	swapped[1], swapped[2] = good[2], good[1]
	assert.Error(t, verify("p", swapped, 0), "two have changed places")
	for _, at := range []int{0, 70_000, 99_999} {
		good[2].Data[at] ^= 1
		assert.Error(t, verify("p", good, 0), "a bit of byte %d", at)
		good[2].Data[at] ^= 1
	}
	clear(good[0].Data)
	assert.Error(t, verify("p", good, 0), "its pages were punched out")
	assert.NoError(t, verify("p", good, 1), "but it has been released")
}

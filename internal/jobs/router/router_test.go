package router

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// bench is the router of worker a, whose frames the test answers itself.
type bench struct {
	*Router
	t        *testing.T
	adverts  map[string]wire.Advert
	posts    []post
	shipped  []string
	outcomes []wire.JobStatus
	listing  bool
}

type post struct {
	to    string
	frame wire.Frame
}

func free(n int) wire.Advert {
	return wire.Advert{Free: 100, Groups: []wire.RunnerGroup{{Channel: "work", Free: n}}}
}

func newBench(t *testing.T, adverts map[string]wire.Advert) *bench {
	b := &bench{t: t, adverts: adverts}
	b.Router = New("a", 1<<63, b)
	b.SetTime(time.Unix(1000, 0))
	return b
}

func (b *bench) Post(to string, f wire.Frame) { b.posts = append(b.posts, post{to, f}) }
func (b *bench) Ship(j *Job)                  { b.shipped = append(b.shipped, j.Worker) }
func (b *bench) ListPeers()                   { b.listing = true }

func (b *bench) Changed(j *Job, _ []wire.LogLine) {
	if j.Over() {
		b.outcomes = append(b.outcomes, j.JobStatus)
	}
}

// settle answers surveys, and returns the other frames.
func (b *bench) settle() (rest []post) {
	for b.Advance(); b.listing || len(b.posts) > 0; b.Advance() {
		if b.listing {
			var others []string
			for name := range b.adverts {
				others = append(others, name)
			}
			b.listing = false
			b.Survey(others)
		}
		posts := b.posts
		b.posts = nil
		for _, p := range posts {
			if survey, ok := p.frame.(*wire.Survey); ok {
				advert := b.adverts[p.to]
				advert.Round, advert.Groups = survey.Round, append([]wire.RunnerGroup{}, advert.Groups...)
				b.Advert(p.to, &advert)
			} else {
				rest = append(rest, p)
			}
		}
	}
	return rest
}

func (b *bench) submit() *Job { return b.Submit(&wire.Job{Demand: wire.Demand{Channel: "work"}}, nil) }

func (b *bench) offeredTo(worker string) *wire.JobOffer {
	b.t.Helper()
	posts := b.settle()
	require.Len(b.t, posts, 1)
	require.Equal(b.t, worker, posts[0].to)
	return posts[0].frame.(*wire.JobOffer)
}

func (b *bench) accept(worker string) wire.Attempt {
	b.t.Helper()
	attempt := b.offeredTo(worker).Attempt
	b.Ack(worker, &wire.JobAck{Attempt: attempt})
	return attempt
}

func (b *bench) pass(d time.Duration) {
	b.SetTime(b.now.Add(d))
	b.Tick()
}

func TestAJobStaysAtHomeOrGoesWhereMostIsFree(t *testing.T) {
	draining := free(9)
	draining.Draining = true
	b := newBench(t, map[string]wire.Advert{"a": free(1), "b": free(1), "c": free(3), "d": draining})
	for _, worker := range []string{"a", "c", "c", "b", "c"} {
		b.submit()
		b.accept(worker)
		advert := b.places[worker].advert
		b.adverts[worker] = *advert
	}
	last := b.submit()
	require.Empty(t, b.settle())
	require.Contains(t, b.Status(last).Reason, "all are full")
}

func TestARoutingLoopIsStoppedByTheHopLimit(t *testing.T) {
	// Each of a ring of workers cannot start its runner, and believes that the next can.
	ring := []string{"b", "c", "d", "e", "f"}
	peers := make(map[string]*bench)
	for i, name := range ring {
		peers[name] = &bench{}
		peers[name].Router = New(name, 1, peers[name])
		peers[name].Advert(ring[(i+1)%len(ring)], new(free(1)))
	}
	broken := free(1)
	broken.Groups[0].Trouble = "no runner starts"
	b := newBench(t, map[string]wire.Advert{"b": free(1)})
	j := b.submit()
	var path []string
	for posts := b.settle(); len(posts) > 0 && len(path) < 20; posts = b.settle() {
		to, offer := posts[0].to, posts[0].frame.(*wire.JobOffer)
		require.Equal(t, path, offer.Tried)
		require.Equal(t, j.ID, offer.Attempt.Job)
		_, ack := peers[to].AnswerOffer(&broken, offer)
		require.NotEmpty(t, ack.Next)
		path = append(path, to)
		b.Ack(to, ack)
	}
	require.Equal(t, []string{"b", "c", "d"}, path)
	require.ErrorIs(t, j.Err(), wire.Unavailable)
	require.Contains(t, j.Reason, "all refused")
	require.Contains(t, j.Reason, "hop limit of 3, by b, c, d")
	require.Empty(t, b.shipped)

	// A worker that could take it still refuses an offer that has been round, or too far.
	for _, tried := range [][]string{{"e"}, {"b", "c", "d"}} {
		_, ack := peers["e"].AnswerOffer(new(free(1)), &wire.JobOffer{Demand: j.Demand, Tried: tried})
		require.ErrorIs(t, ack.Error, wire.Unavailable)
		require.Empty(t, ack.Next)
	}
}

func TestARerouteIsFollowed(t *testing.T) {
	b := newBench(t, map[string]wire.Advert{"b": free(1)})
	b.submit()
	b.Ack("b", &wire.JobAck{Attempt: b.offeredTo("b").Attempt, Error: wire.Errorf(wire.Full, "full"), Next: "unheard-of"})
	require.Equal(t, 1, b.accept("unheard-of").Number)
	require.Equal(t, []string{"unheard-of"}, b.shipped)
}

func TestALateReportOfAnOldAttemptIsIgnored(t *testing.T) {
	b := newBench(t, map[string]wire.Advert{"b": free(2), "c": free(1)})
	j := b.submit()
	first := b.accept("b")
	b.Lost("b", wire.Errorf(wire.Lost, "cut off"))
	second := b.accept("c")
	b.Report("c", &wire.JobReport{Attempt: second, Phase: wire.Interrupted})
	b.Advert("b", new(free(2)))
	third := b.accept("b")

	late := []wire.LogLine{{Text: "late"}}
	b.Report("b", &wire.JobReport{Attempt: first, Phase: wire.Completed, Logs: late})
	b.Report("c", &wire.JobReport{Attempt: third, Phase: wire.Failed})
	require.Nil(t, b.Current("b", first), "which would let its result in")
	require.Empty(t, b.outcomes)
	require.Empty(t, j.Logs(0))

	b.Report("b", &wire.JobReport{Attempt: third, Phase: wire.Completed})
	b.Report("b", &wire.JobReport{Attempt: third, Phase: wire.Failed})
	b.Cancel(j, wire.AtOnce, "")
	b.Expire(j, time.Second)
	require.Len(t, b.outcomes, 1)
	require.Equal(t, []any{wire.JobCompleted, 3}, []any{j.State, j.Attempt})
}

func TestASilentWorkerIsBackedOffAndNeverGetsTheInput(t *testing.T) {
	b := newBench(t, map[string]wire.Advert{"b": free(9), "c": free(2)})
	b.submit()
	unanswered := b.offeredTo("b")
	b.pass(ackTimeout)
	b.accept("c")
	b.Ack("b", &wire.JobAck{Attempt: unanswered.Attempt})
	require.Equal(t, []post{{"b", &wire.Halt{Attempt: unanswered.Attempt, Urge: wire.AtOnce}}}, b.settle())
	b.submit()
	b.accept("c")
	b.pass(firstBackoff)
	b.submit()
	b.accept("b")
	require.Equal(t, []string{"c", "c", "b"}, b.shipped)
}

func TestAStateStaysUntilThatVeryOneIsAcknowledged(t *testing.T) {
	b := newBench(t, map[string]wire.Advert{"b": free(1)})
	b.Record()
	b.submit()
	pending := b.Unrecorded(10)
	b.Report("b", &wire.JobReport{Attempt: b.accept("b"), Phase: wire.Completed})
	b.Recorded(pending)
	left := b.Unrecorded(10)
	require.Equal(t, b.outcomes, left)
	b.Recorded(left)
	require.Empty(t, b.Unrecorded(10))
}

func TestOnlyTheLatestLinesAndJobsAreKept(t *testing.T) {
	b := newBench(t, map[string]wire.Advert{"b": free(1)})
	j := b.submit()
	attempt := b.accept("b")
	for range 3 {
		b.Report("b", &wire.JobReport{Attempt: attempt, Logs: make([]wire.LogLine, maxLog/lineOverhead)})
	}
	require.Len(t, j.Logs(0), maxLog/lineOverhead)
	require.Len(t, j.Logs(j.LogLines-2), 2)
	require.Empty(t, j.Logs(j.LogLines+1))
	for b.Cancel(j, wire.AtOnce, ""); len(b.outcomes) <= maxEnded; {
		b.Cancel(b.submit(), wire.Gracefully, "")
	}
	_, err := b.Find(j.ID)
	require.ErrorIs(t, err, wire.NotFound)
	require.Len(t, b.jobs, maxEnded)
}

func TestWeightsCountForEveryWorkerOfTheirHost(t *testing.T) {
	on := func(host string, room int, weights ...wire.HeldWeights) wire.Advert {
		advert := free(room)
		advert.Host, advert.Weights = host, weights
		return advert
	}
	one, two := wire.HeldWeights{Hash: "1", Bytes: 10}, wire.HeldWeights{Hash: "2", Bytes: 6}
	leaving := on("x", 0, one, two)
	leaving.Draining = true
	for name, test := range map[string]struct {
		adverts    map[string]wire.Advert
		lost, want string
	}{
		"a lender":              {map[string]wire.Advert{"b": on("x", 1), "c": on("x", 0, one), "d": on("y", 9)}, "", "b"},
		"the owner's own host":  {map[string]wire.Advert{"a": on("x", 1), "c": on("x", 0, one, two), "d": on("y", 9, one, two)}, "", "a"},
		"two lenders add up":    {map[string]wire.Advert{"b": on("x", 1, two), "c": on("x", 0, one), "d": on("y", 9, one)}, "", "b"},
		"two copies count once": {map[string]wire.Advert{"b": on("x", 1, two), "c": on("x", 0, two), "d": on("y", 1, one)}, "", "d"},
		"unknown hosts differ":  {map[string]wire.Advert{"b": on("", 1), "c": on("", 0, one), "d": on("y", 9)}, "", "d"},
		"a draining lender":     {map[string]wire.Advert{"b": on("x", 1), "c": leaving, "d": on("y", 9)}, "", "d"},
		"a lost lender":         {map[string]wire.Advert{"b": on("x", 1), "c": on("x", 0, one), "d": on("y", 9)}, "c", "d"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, test.adverts)
			b.startSurvey()
			b.settle()
			b.Lost(test.lost, wire.Error{})
			delete(b.adverts, test.lost)
			b.Submit(&wire.Job{Demand: wire.Demand{Channel: "work", Weights: []string{"1", "2"}}}, nil)
			b.offeredTo(test.want)
		})
	}
}

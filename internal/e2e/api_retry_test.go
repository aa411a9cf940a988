package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tmaxmax/go-sse"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

const keyHeader = "Idempotency-Key"

// afterEachKindOfLoss runs a test with a way to kill the coordinator, which returns the one that serves next.
func afterEachKindOfLoss(t *testing.T, test func(t *testing.T, p *pool, kill func() *pool)) {
	t.Parallel()
	t.Run("restart", func(t *testing.T) {
		p := newPool(newHost(t), anyPort, withAPI)
		test(t, p, func() *pool {
			p.coordinator.kill()
			p.startCoordinator()
			return p
		})
	})
	t.Run("failover", func(t *testing.T) {
		h := plainHost(t)
		_, flags := h.startEtcd()
		p := newPool(h, anyPort, withAPI+" "+flags)
		other := newPool(h.another(), anyPort, withAPI+" "+flags)
		test(t, p, func() *pool {
			p.coordinator.kill()
			return other
		})
	})
}

func TestAKeyHasACommandCarriedOutOnce(t *testing.T) {
	afterEachKindOfLoss(t, func(t *testing.T, p *pool, kill func() *pool) {
		a, b := p.join("a"), p.join("b")
		a.jobRunner("work 1")
		operator := p.as("operator")
		p.writeVersion(1, "[{nodes: p, workers: a}]", "p")
		input, _ := jobFile(t, 1, kib, "")
		const submit = "POST /v1/jobs?channel=work&worker=a"
		commands := func() []string {
			return []string{
				fromJSON[madeByAPI](t, operator.call(201, "POST /v1/tokens", []byte("{}"), keyHeader, "token")).Token,
				operator.call(200, "POST /v1/graphs", p.read("v1"), keyHeader, "graph"),
				operator.call(202, submit, input, keyHeader, "job"),
				operator.call(200, "POST /v1/workers/b/drain", nil, keyHeader, "drain"),
			}
		}
		first := commands()
		b.exits(0)
		b = b.host.member("b", "")
		b.status()
		operator.call(200, "DELETE /v1/graphs/"+p.status().Instances[0].Name, nil)
		tokens := len(fromJSON[[]state.Grant](t, operator.call(200, "GET /v1/tokens", nil)))

		operator.pool = kill()
		require.Equal(t, first, commands())
		require.Len(t, fromJSON[[]state.Grant](t, operator.call(200, "GET /v1/tokens", nil)), tokens)
		require.Empty(t, operator.pool.status().Instances)
		require.Equal(t, 1, jobsOf(a))
		b.keepsRunning()
		p.another().member("c", first[0]).status()

		other, _ := jobFile(t, 2, kib, "")
		require.Contains(t, operator.call(422, submit, other, keyHeader, "job"), "another request")
		operator.call(422, submit+"&attempts=1", input, keyHeader, "job")
		operator.call(422, "POST /v1/tokens", []byte(`{"uses":2}`), keyHeader, "token")
		require.NotEqual(t, first[2], operator.pool.as("operator").call(202, submit, input, keyHeader, "job"), "a key is its token's own")
	})
}

func jobsOf(w *worker) int {
	jobs, err := w.dial("lister").Jobs(soon(w.t), w.name)
	require.NoError(w.t, err)
	return len(jobs)
}

func TestACommandWhoseCoordinatorDiedUnderItIsNotRepeated(t *testing.T) {
	afterEachKindOfLoss(t, func(t *testing.T, p *pool, kill func() *pool) {
		a, b := p.join("a"), p.join("b")
		operator := p.as("operator")
		const reload, drain = "POST /v1/workers/a/reload?drain=true", "POST /v1/workers/b/drain"
		for line, w := range map[string]*worker{reload: a, drain: b} { // each waits for this pass
			require.NoError(t, w.dial("sender").Send(soon(t), message(w.at("inbox"), 1, kib)))
			go func(request *http.Request) { _, _ = operator.http.Do(request) }(operator.request(line, nil, keyHeader, w.name))
		}
		b.stderr.await(t, "draining")
		probe := a.dial("probe")
		eventually(t, "a holds new passes back", func() (bool, any) {
			err := probe.TrySend(soon(t), message(a.at("inbox"), 2, 8))
			return err != nil, err
		})

		operator.pool = kill()
		for _, w := range []*worker{a, b} {
			w.host.run("purge " + w.at("inbox"))
		}
		require.Contains(t, operator.call(200, reload, nil, keyHeader, "a"), `"ok":true`)
		a.stderr.await(t, "msg=reloaded")
		b.exits(0)
		b = b.host.member("b", "")
		b.await("is back", func(s *client.Status) bool { return s.Pool.Coordinator != "" })
		require.Contains(t, operator.call(410, drain, nil, keyHeader, "b"), "outcome is unknown")
		b.keepsRunning()
		require.Equal(t, 1, strings.Count(a.stderr.String(), "msg=reloaded"))
	})
}

func TestRepeatsThatRaceMakeOneJob(t *testing.T) {
	p := newPool(newHost(t), anyPort, withAPI)
	a := p.join("a")
	operator := p.as("operator")
	input, _ := jobFile(t, 1, 300*kib, "")
	answers := make([]string, 8)
	var all sync.WaitGroup
	for i := range answers {
		all.Go(func() { answers[i] = operator.call(202, "POST /v1/jobs?channel=work", input, keyHeader, "job") })
	}
	all.Wait()
	require.Len(t, slices.Compact(answers), 1)
	require.Equal(t, 1, jobsOf(a))
}

func TestTheLogResumesFromAnIndexAndPastCompaction(t *testing.T) {
	h := newHost(t)
	p := newPool(h, anyPort, withAPI)
	operator := p.as("operator")
	operator.http.Transport.(*http.Transport).DisableKeepAlives = false
	change := func(i int) { // it makes two events
		operator.call(200, "PATCH /v1/settings", fmt.Appendf(nil, `{"values":{"max-jobs":"%d"}}`, i), keyHeader, strconv.Itoa(i))
	}
	requireRecords := func(next func() (sse.Event, bool), after, upTo uint64) {
		for index := after + 1; index <= upTo; index++ {
			event, _ := next()
			require.Equal(t, fmt.Sprint("record ", index), event.Type+" "+event.LastEventID)
			require.Equal(t, index, fromJSON[state.Record](t, event.Data).Index)
		}
	}
	start := p.status().Index
	live := operator.events("/v1/events")
	first, _ := live()
	require.Equal(t, fmt.Sprint("state ", start), first.Type+" "+first.LastEventID)
	for i := 1; i <= 40; i++ {
		change(i)
	}
	requireRecords(live, start, start+80)
	requireRecords(operator.events("/v1/events?after=0"), 0, start+80)
	requireRecords(operator.events("/v1/events?after=0", "Last-Event-ID", "70"), 70, start+80)
	require.Contains(t, operator.call(404, "GET /v1/events?after=9999", nil), "ends at index")

	following := h.start("cluster events --state state --follow --after " + fmt.Sprint(start+79))
	following.stdout.await(t, "CommandAccepted")
	p.coordinator.kill()
	p.startCoordinator()
	change(41)
	following.stdout.await(t, fmt.Sprint("\n", start+82, " "))
	require.Equal(t, 3, strings.Count(following.stdout.String(), "\n"), "it resumes with no gap and no repeat")
	following.kill()

	for i := 42; i <= 500; i++ {
		change(i)
	}
	eventually(t, "the log is compacted", func() (bool, any) {
		return strings.Contains(operator.call(200, "GET /v1/events?after=70&once=true", nil), "event: state\n"), nil
	})
	end, late := p.status().Index, operator.events("/v1/events?after=70")
	whole, _ := late()
	require.Equal(t, fmt.Sprint("state ", end), whole.Type+" "+whole.LastEventID)
	require.Contains(t, whole.Data, `"max-jobs":"500"`)
	change(501)
	requireRecords(late, end, end+2)

	p.coordinator.kill()
	p.startCoordinator()
	change(1)
	require.Equal(t, end+2, p.status().Index, "the snapshot has the keys too")
}

package e2e

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func parseEvents(t *testing.T, lines string) (events []client.Event) {
	for line := range strings.Lines(lines) {
		var e client.Event
		require.NoError(t, json.Unmarshal([]byte(line), &e))
		events = append(events, e)
	}
	return events
}

func (w *worker) events() []client.Event {
	return parseEvents(w.t, w.host.run("events --json --worker "+w.name))
}

func kinds(events []client.Event) (kinds []string) {
	for _, e := range events {
		kinds = append(kinds, e.Kind)
	}
	return kinds
}

func (w *worker) awaitEvents(want ...string) {
	w.t.Helper()
	eventually(w.t, "the events have "+strings.Join(want, ", "), func() (bool, any) {
		seen := kinds(w.events())
		return !slices.ContainsFunc(want, func(kind string) bool { return !slices.Contains(seen, kind) }), seen
	})
}

// subscribeAndNeverRead leaves a subscriber's socket to fill.
func (w *worker) subscribeAndNeverRead() {
	dir, err := rundir.Open(w.host.dir)
	require.NoError(w.t, err)
	defer dir.Close()
	conn, _, _, err := rundir.Greet[*wire.Events](soon(w.t), dir, w.name, &wire.Subscribe{Version: wire.Version, Follow: true}, nil)
	require.NoError(w.t, err)
	w.t.Cleanup(conn.Close)
}

// plainHost is a host whose memory the race detector does not inflate.
func plainHost(t *testing.T) *host {
	h := newHost(t)
	var err error
	h.binary, err = plainBinary()
	require.NoError(t, err)
	return h
}

func TestAMillionPassesEndOnceEachAtFlatMemory(t *testing.T) {
	const batch = 1000
	total := either(300_000, 1_000_000)
	a := plainHost(t).worker("a")
	c, messages := a.dial("client"), slices.Repeat([]client.Message{{To: []string{"a/inbox"}}}, batch)
	var early int64
	for sent := 0; sent < total; sent += batch {
		if sent%(total/10) == 0 {
			a.subscribeAndNeverRead()
		}
		if sent == total/5 {
			early = residentBytes(t, a.pid())
		}
		send(t, c, messages...)
		passes, err := c.RecvMany(soon(t), "inbox", batch)
		require.NoError(t, err)
		require.Len(t, passes, batch)
		require.NoError(t, client.CloseAll(passes))
	}
	awaitEmpty(a)
	events := a.status().Events
	require.Equal(t, map[string]uint64{"request.completed": uint64(total)}, events.Terminals)
	require.EqualValues(t, []uint64{uint64(total), 0, 10}, []uint64{events.Published["terminal"], events.Lost["terminal"], events.SubscribersCut})
	late := residentBytes(t, a.pid())
	t.Logf("resident: %d MiB after a fifth, %d MiB at the end", early/mib, late/mib)
	require.Less(t, late-early, int64(16*mib))
}

func TestAHundredThousandQueuedPassesEndOnceEach(t *testing.T) {
	const batch, total = 10_000, 100_000
	a := plainHost(t).worker("a")
	a.subscribeAndNeverRead()
	c := a.dial("client")
	for range total / batch {
		send(t, c, slices.Repeat([]client.Message{message("a/inbox", 1, 8)}, batch)...)
	}
	a.awaitChannel("inbox", total, 0)
	require.Zero(t, a.status().Events.Published["terminal"])
	passes, err := c.RecvMany(soon(t), "inbox", batch)
	require.NoError(t, err)
	require.NoError(t, client.CloseAll(passes))
	_, err = c.Purge(soon(t), "a/inbox")
	require.NoError(t, err)
	require.Equal(t, map[string]uint64{"request.completed": batch, "request.cancelled": total - batch}, a.status().Events.Terminals)
}

func TestEveryEndOfAPassHasItsTerminalAtTheProducersWorker(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	producer, consumer := a.dial("producer"), b.dial("consumer")

	fanOut := submit(t, producer, message("b/one b/two", 1, kib))
	consume(t, consumer, "one", 1)
	consume(t, consumer, "two", 1)
	require.NoError(t, fanOut.Done(soon(t)))
	failed := submit(t, producer, message("b/one", 2, kib))
	require.NoError(t, receive(t, consumer, "one", 2).Fail("bad\x1b[2Jshape"))
	require.Error(t, failed.Done(soon(t)))
	brief := message("b/one", 3, kib)
	brief.TTL = time.Millisecond
	require.Error(t, submit(t, producer, brief).Done(soon(t)))
	cancelled := submit(t, producer, message("b/one", 4, kib))
	cancelled.Cancel()
	require.Error(t, cancelled.Done(soon(t)))
	require.Error(t, producer.Send(soon(t), message("b/one", 5, 9*mib)))
	require.Error(t, producer.Send(soon(t), message("nobody/one", 6, kib)))

	var ends []string
	for _, e := range a.events() {
		if e.Class == "terminal" {
			ends = append(ends, strings.TrimSpace(e.Kind+" "+e.Reason))
		}
	}
	require.Equal(t, []string{
		"request.completed", "request.failed rejected", "request.timed_out expired",
		"request.cancelled cancelled", "request.rejected too_large", "request.failed unreachable",
	}, ends)
	require.Zero(t, b.status().Events.PassesEnded)
	require.Contains(t, h.run("events --worker a"), `bad\x1b[2Jshape`)
}

func TestAWorkerTellsItsLife(t *testing.T) {
	h := newHost(t)
	a := h.worker("a", "--drain-timeout", "10ms")
	following, c := h.start("events --worker a --follow --json"), a.dial("client")
	following.stdout.await(t, "node.accepting")
	send(t, c, message("a/inbox", 1, 7*mib))
	require.ErrorIs(t, c.Send(within(t, moment), message("a/other", 2, 7*mib)), client.ErrFull)
	a.awaitEvents("resource.memory_pressure_cleared")
	op := c.Begin()
	result, err := op.Emit(soon(t), client.Report{Kind: "generation.started", Subjects: map[string]string{"request": "7"}})
	require.NoError(t, err)
	require.EqualValues(t, "accepted", result)
	require.NoError(t, c.Close())
	a.awaitEvents("operation.abandoned")
	a.signal(syscall.SIGTERM)

	seen := kinds(parseEvents(t, following.exits(0).stdout.String()))
	for _, kind := range []string{
		"node.starting", "resource.device_ready", "resource.allocation_completed", "node.accepting",
		"resource.memory_pressure_crossed", "request.queued", "resource.out_of_memory", "request.timed_out",
		"generation.started", "operation.abandoned", "node.draining", "request.failed", "node.stopped",
	} {
		require.Contains(t, seen, kind)
		seen = seen[slices.Index(seen, kind)+1:]
	}
	require.Empty(t, seen)
}

func (w *worker) open(path string, header http.Header) *http.Response {
	request, err := http.NewRequestWithContext(soon(w.t), http.MethodGet, "http://"+w.status().HTTP+path, nil)
	require.NoError(w.t, err)
	request.Header, request.Close = header, true
	response, err := http.DefaultClient.Do(request)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { _ = response.Body.Close() })
	return response
}

func (w *worker) get(path string) (int, string) {
	response := w.open(path, nil)
	body, err := io.ReadAll(response.Body)
	require.NoError(w.t, err)
	return response.StatusCode, string(body)
}

func TestHTTPServesProbesMetricsAndEvents(t *testing.T) {
	a := newHost(t).worker("a", "--http", "0")
	require.True(t, strings.HasPrefix(a.status().HTTP, "127.0.0.1:"))
	c := a.dial("client")
	stream := bufio.NewScanner(a.open("/events", http.Header{"Last-Event-ID": {a.status().Events.Cursor}}).Body)
	send(t, c, message(`a/"x"`, 1, kib), message("a/inbox", 2, kib))
	consume(t, c, "inbox", 2)
	var seen []string
	for !slices.Contains(seen, "request.completed") && stream.Scan() {
		if data, ok := strings.CutPrefix(stream.Text(), "data: "); ok {
			seen = append(seen, kinds(parseEvents(t, data))...)
		}
	}
	require.Equal(t, []string{"request.received", "request.completed"}, []string{seen[0], seen[len(seen)-1]})

	_, metrics := a.get("/metrics")
	for _, line := range []string{
		"staged_passes_total 2", `channel_depth{channel="\"x\""} 1`, `ended_passes_total{outcome="completed"} 1`,
		`events_lost_total{class="terminal"} 0`, "event_subscribers 1", "done_seconds_count 1",
	} {
		require.Contains(t, metrics, "\ntensorferry_"+line+"\n")
	}
	codes := func(paths ...string) (codes []int) {
		for _, path := range paths {
			code, _ := a.get(path)
			codes = append(codes, code)
		}
		return codes
	}
	require.Equal(t, []int{200, 200, 404, 400}, codes("/healthz", "/readyz", "/debug/pprof/", "/events?cursor=x"))
	a.signal(syscall.SIGTERM)
	a.awaitState("draining")
	require.Equal(t, []int{200, 503}, codes("/healthz", "/readyz"))
}

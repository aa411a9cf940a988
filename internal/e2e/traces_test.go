package e2e

import (
	"context"
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func traced(number int, m client.Message) client.Message {
	m.Traceparent = traceparent(number)
	return m
}

// tracedPool is two hosts, of which a exports over HTTP and b over gRPC.
func tracedPool(t *testing.T) (c *collector, a, b *worker) {
	p := newPool(newHost(t), anyPort, "")
	c = newCollector(t)
	a = c.exportFrom(p.another(), "OTEL_EXPORTER_OTLP_HEADERS=key=of-a").member("a", p.token(""), "--label", "first")
	b = c.exportFrom(p.another(), "OTEL_EXPORTER_OTLP_HEADERS=key=of-b", "OTEL_SERVICE_NAME=decoder",
		"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=grpc", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT="+c.grpcURL).member("b", p.token(""))
	a.status()
	b.status()
	return c, a, b
}

func requireAttributes(t *testing.T, s span, pairs ...string) {
	t.Helper()
	for pair := range slices.Chunk(pairs, 2) {
		require.Equal(t, pair[1], s.attributes[pair[0]], "%s of %s", pair[0], s)
	}
}

func TestWorkersThatExportNothingHandATraceparentOn(t *testing.T) {
	onEveryPath(t, func(t *testing.T, from, to *worker) {
		writer, reader := from.dial("writer"), to.dial("reader")
		send(t, writer, traced(1, message(to.at("x"), 1, 64*kib)), message(to.at("x"), 2, 8), traced(3, keyed("k", 3, 8)))
		for number, want := range []string{traceparent(1), ""} {
			p := receive(t, reader, "x", number+1)
			require.Equal(t, want, p.Traceparent())
			require.NoError(t, p.Close())
		}
		p := fetch(t, reader, from.at("k"), 3)
		require.Equal(t, traceparent(3), p.Traceparent())
		require.NoError(t, errors.Join(p.Close(), writer.Drop(soon(t), from.at("k"))))
	})
}

func TestATraceFollowsAPassToAnotherHost(t *testing.T) {
	c, a, b := tracedPool(t)
	writer, reader := a.dial("writer"), b.dial("reader")
	const sent, pulled, received = "send on a", "send on a > pull on b", "send on a > receive on b"

	send(t, writer, message("b/x", 0, 8), traced(1, message("b/x", 1, 64*kib)))
	consume(t, reader, "x", 0)
	p := receive(t, reader, "x", 1)
	require.NoError(t, errors.Join(p.Fail("as asked"), p.Close()))
	spans := c.await(traceparent(1), sent, pulled, received)
	require.Equal(t, spans[received].traceparent(), p.Traceparent())
	require.Contains(t, spans[sent].failure, "as asked")
	require.Contains(t, spans[received].failure, "as asked")
	requireAttributes(t, spans[sent], "service.name", "tensorferry", "key", "of-a", "tensorferry.to", "b/x", "tensorferry.bytes", "65536")
	requireAttributes(t, spans[received], "service.name", "decoder", "key", "of-b", "tensorferry.from", "a", "error.type", "rejected")
	require.Len(t, c.all(), 3, "the pass without a traceparent has no span")

	send(t, writer, traced(2, keyed("k", 2, 64*kib)))
	p = fetch(t, reader, "a/k", 2)
	require.Equal(t, c.await(traceparent(2), sent, pulled)[sent].traceparent(), p.Traceparent(), "while the key stays")

	a.host.writeTensors("in", numbers("x", []int64{1}, 7))
	a.host.run("put in --worker a --to b/x --traceparent " + traceparent(3))
	printed := b.host.run("get --worker b --channel x -o out")
	require.Contains(t, printed, "\ntraceparent "+c.await(traceparent(3), sent, pulled, received)[received].traceparent()+"\n")
	for _, command := range []string{"put in --to x", "job submit in --worker a --channel x", "graph submit g -o out"} {
		a.host.start(command + " --traceparent 00-abc").exits(2).complains(`the traceparent "00-abc" is malformed`)
	}
}

func TestATraceFollowsAJobThroughItsAttempts(t *testing.T) {
	c, a, b := tracedPool(t)
	runner := b.dial("runner")
	seen := make(chan string, 2)
	serving, stop := context.WithCancel(t.Context())
	served := background(t, func() error {
		return runner.ServeJobs(serving, client.JobRunner{Channel: "work", Handle: func(_ context.Context, job *client.Assignment) error {
			seen <- job.Input.Traceparent()
			if job.Attempt == 1 {
				return client.ErrUnavailable
			}
			job.SetResult(job.Input.Tensors(), nil)
			return nil
		}})
	})
	b.await("has the runner", func(s *client.Status) bool { return len(s.Runners) == 1 })
	a.host.writeTensors("in", numbers("x", []int64{1}, 7))
	id := strings.TrimSpace(a.host.run("job submit in --worker a --channel work -o out --traceparent " + traceparent(1)))
	stop()
	_ = served()

	const job = "job work on a"
	const attempt, pulled = job + " > attempt on b", job + " > pull on b"
	spans := c.await(traceparent(1), job, pulled, pulled, attempt, attempt, attempt+" > send on b", attempt+" > send on b > pull on a")
	requireAttributes(t, spans[job], "tensorferry.job", id, "error.type", "")
	for _, want := range [][]string{{"tensorferry.attempt", "1", "error.type", "rejected"}, {"tensorferry.attempt", "2", "error.type", ""}} {
		parent, all := <-seen, c.all()
		requireAttributes(t, all[slices.IndexFunc(all, func(s span) bool { return s.traceparent() == parent })], want...)
	}

	// A plain consumer takes this one, which has no traceparent and so begins a trace.
	consumer := b.dial("consumer")
	plain := work(2, "")
	plain.Channel, plain.Patience = "plain", waitLimit
	run := startJob(t, a.dial("submitter"), plain)
	p := receive(t, consumer, "plain", 2)
	require.NoError(t, p.Close())
	_, err := run.Wait(soon(t))
	require.NoError(t, err)
	eventually(t, "the attempt is the child of a root", func() (bool, any) {
		all := c.all()
		i := slices.IndexFunc(all, func(s span) bool { return s.id == p.Traceparent()[36:52] && s.name == "attempt" })
		isRoot := func(s span) bool { return s.id == all[i].parent && s.name == "job plain" && s.parent == "" }
		return i >= 0 && slices.ContainsFunc(all, isRoot), all
	})
}

const tracedGraph = `
name: g
inputs: [x]
walks:
  main:
    - {node: p, inputs: [x], outputs: {x: q}}
    - {node: q, inputs: [x], outputs: {x: client}}
placement: [{nodes: [p], workers: [a]}, {nodes: [q], workers: [b]}]
`

func TestATraceFollowsARequestToEachNode(t *testing.T) {
	c, a, b := tracedPool(t)
	a.host.write("graph.yaml", []byte(tracedGraph))
	a.host.run("graph deploy graph.yaml --worker a")
	seen := make(chan string, 8)
	for name, w := range map[string]*worker{"p": a, "q": b} {
		node := client.Node{Handle: func(_ context.Context, batch []*client.Task) error {
			for _, task := range batch {
				seen <- task.Traceparent
				task.Output("x", task.Inputs("x")...)
				if string(task.Params) == name {
					task.Fail(errors.New("as asked"))
				}
			}
			return nil
		}}
		runner := w.dial("runner")
		w.await("has the graph", func(s *client.Status) bool { return len(s.Graphs) == 1 })
		background(t, func() error {
			return runner.Serve(t.Context(), client.Runner{Graph: "g", Nodes: map[string]client.Node{name: node}})
		})
	}
	const request = "request g on a"
	const first, second = request + " > step p on a", request + " > step q on b"

	a.host.writeTensors("in", numbers("x", []int64{1}, 7))
	a.host.run("graph submit g --worker a --input in -o out --traceparent " + traceparent(1))
	spans := c.await(traceparent(1), request, first, second)
	require.Equal(t, []string{spans[first].traceparent(), spans[second].traceparent()}, []string{<-seen, <-seen})
	require.NotEmpty(t, spans[request].attributes["tensorferry.request"])
	requireAttributes(t, spans[second], "tensorferry.request", spans[request].attributes["tensorferry.request"])

	inputs := []tensor.Tensor{numbers("x", []int64{1}, 7)}
	s, err := a.dial("submitter").Submit(soon(t), client.Request{Graph: "g", Inputs: inputs, Params: []byte("q"), Traceparent: traceparent(2)})
	require.NoError(t, err)
	_, err = s.Next()
	require.ErrorIs(t, err, client.ErrRejected)
	spans = c.await(traceparent(2), request, first, second)
	require.Equal(t, []string{"", "as asked"}, []string{spans[first].failure, spans[second].failure})
	require.Contains(t, spans[request].failure, "as asked")

	a.host.run("job submit in --worker a --graph g --label first -o out --traceparent " + traceparent(3))
	const attempt = "job g on a > attempt on a"
	c.await(traceparent(3), "job g on a", attempt, attempt+" > "+request, attempt+" > "+first, attempt+" > "+second, attempt+" > send on a")
}

// spansOf sends a pass with a traceparent and one without through a new worker, stops that, and returns what it has exported.
func spansOf(t *testing.T, variables ...string) (c *collector, w *worker, seen []string) {
	c = newCollector(t)
	w = c.exportFrom(newSerialHost(t), append(variables, "OTEL_BSP_SCHEDULE_DELAY=3600000")...).worker("a")
	conn := w.dial("client")
	send(t, conn, traced(1, message("a/x", 1, 8)), message("a/x", 2, 8))
	for number := range 2 {
		p := receive(t, conn, "x", number+1)
		seen = append(seen, p.Traceparent())
		require.NoError(t, p.Close())
	}
	awaitEmpty(w)
	w.signal(syscall.SIGTERM)
	w.exits(0)
	return c, w, seen
}

func TestTheVariablesChooseWhatIsExported(t *testing.T) {
	t.Parallel()
	for variable, complaint := range map[string]string{
		"OTEL_SDK_DISABLED=true":                "",
		"OTEL_TRACES_EXPORTER=none":             "",
		"OTEL_EXPORTER_OTLP_ENDPOINT=":          "",
		"OTEL_EXPORTER_OTLP_PROTOCOL=http/json": "OTEL_EXPORTER_OTLP_PROTOCOL is",
	} {
		c, w, seen := spansOf(t, variable)
		require.Zero(t, c.requests.Load(), variable)
		require.Equal(t, []string{traceparent(1), ""}, seen, variable)
		require.Contains(t, w.stderr.String(), complaint)
	}

	c, _, _ := spansOf(t)
	require.Len(t, c.all(), 1, "a worker that stops exports what is left")
	c, _, seen := spansOf(t, "OTEL_TRACES_SAMPLER=parentbased_always_on")
	require.Len(t, c.all(), 2)
	require.Equal(t, []string{c.all()[1].id, ""}, []string{seen[1][36:52], c.all()[1].parent})
	c, _, seen = spansOf(t, "OTEL_TRACES_SAMPLER=traceidratio", "OTEL_TRACES_SAMPLER_ARG=0")
	require.Empty(t, c.all())
	require.Regexp(t, "^"+traceparent(1)[:36]+".{16}-00$", seen[0])
}

func TestACollectorThatFailsIsReportedUntilItRecovers(t *testing.T) {
	h := newHost(t)
	c := newCollector(t)
	c.hangsUp.Store(true)
	w := c.exportFrom(h).worker("a")
	conn := w.dial("client")
	send(t, conn, traced(1, keyed("k", 1, 8)))
	w.awaitEvents("events.exporter_degraded")
	w.stderr.await(t, "spans are being lost")
	require.NotContains(t, kinds(w.events()), "events.exporter_recovered")

	c.hangsUp.Store(false)
	send(t, conn, traced(2, keyed("k", 2, 8)))
	w.awaitEvents("events.exporter_recovered")
	c.await(traceparent(2), "send on a")
}

func TestACollectorThatHangsNeitherStallsNorGrowsAWorker(t *testing.T) {
	h := plainHost(t)
	c := newCollector(t)
	c.hangs.Store(true)
	w := c.exportFrom(h, "OTEL_EXPORTER_OTLP_TIMEOUT=3600000", "OTEL_BSP_EXPORT_TIMEOUT=3600000", "OTEL_BSP_MAX_QUEUE_SIZE=64").worker("a")
	conn := w.dial("client")
	batch := slices.Repeat([]client.Message{traced(1, keyed("k", 1, 8))}, 500)
	residentAfter := func(batches int) int64 {
		for range batches {
			send(t, conn, batch...)
		}
		return residentBytes(t, w.pid())
	}
	send(t, conn, batch[:200]...)
	w.awaitEvents("events.exporter_degraded")
	before := residentAfter(20)
	require.Less(t, residentAfter(100)-before, int64(32*mib), "to keep those spans would take about 70 MiB")
	w.signal(syscall.SIGTERM)
	w.exits(0)
}

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

const anyPort = "127.0.0.1:0"

// listeners counts the TCP ports on which a process listens.
func listeners(pid int) (count int) {
	files := openFiles(pid)
	for _, table := range []string{"tcp", "tcp6"} {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, table))
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); fields[3] == "0A" && slices.Contains(files, "socket:["+fields[9]+"]") {
				count++
			}
		}
	}
	return count
}

func TestPassesAndKeysCrossHosts(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b, alone := p.join("a", "--label", "fast"), p.join("b", "--advertise", "localhost"), p.worker("alone")
	require.Equal(t, []int{1, 1, 0}, []int{listeners(p.coordinator.pid()), listeners(a.pid()), listeners(alone.pid())})
	producer, consumer := a.dial("producer"), b.dial("consumer")

	// Small passes ride with their descriptors, and must not overtake those that are pulled.
	for number, sizes := range [][]int{{3 * mib, 0, 1, 70 * kib}, {8}, {}, {mib + 1}, {100, 0, 200}} {
		submit(t, producer, message("b/inbox", number, sizes...))
	}
	consume(t, consumer, "inbox", 0, 1, 2, 3, 4)
	send(t, producer, keyed("kept", 5, mib, 2*mib))
	part := fetch(t, consumer, "a/kept", 5, "t1")
	require.Len(t, part.Tensors(), 1)
	require.NoError(t, part.Close())
	require.NoError(t, consumer.Drop(soon(t), "a/kept"))
	awaitEmpty(a, b)

	before := b.status().BytesPulled
	receipt := submit(t, producer, message("b/one b/two b/three", 6, 2*mib))
	require.EqualValues(t, 2*mib, b.status().BytesPulled-before, "a pass crosses once")
	a.awaitUsed(0)
	for _, channel := range []string{"one", "two", "three"} {
		consume(t, consumer, channel, 6)
	}
	require.NoError(t, receipt.Done(soon(t)))
	require.ErrorContains(t, producer.Send(soon(t), message("nobody/inbox", 7, 8)), "nor in the pool")

	p.await("has measured the link", func(s poolStatus) bool {
		return len(s.Links) == 2 && s.Links[0].To == "b" && s.Links[0].BytesPerSecond > 0 && s.Links[0].LatencySeconds > 0
	})
	require.Regexp(t, `(?s)a +available +127.0.0.1.*fast.*b +available +localhost:.*a to b +`+*transport, p.run("cluster status --state state"))
	index := p.status().Index
	for number := range 200 {
		send(t, producer, message("b/inbox", number, 64))
		consume(t, consumer, "inbox", number)
	}
	time.Sleep(2 * state.BeatEvery)
	require.Equal(t, index, p.status().Index, "passes and heartbeats are not written")
	awaitEmpty(a, b)
}

func TestAFullReceiverHoldsTheSenderBack(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b := p.join("a", "--arena", "32MiB"), p.join("b")
	producer, consumer := a.dial("producer"), b.dial("consumer")
	submit(t, producer, message("b/inbox", 1, 5*mib))
	second, cancelled := producer.Start(soon(t), message("b/inbox", 2, 5*mib)), producer.Start(soon(t), message("b/inbox", 3, 5*mib))
	producer.Start(soon(t), message("b/inbox", 4, 8))
	b.staysAt(5 * mib)
	require.EqualValues(t, 5*mib, b.status().BytesPulled)
	b.awaitWaitingSends(3)
	require.ErrorContains(t, producer.TrySend(soon(t), message("b/inbox", 9, 8)), "an earlier pass is waiting")
	require.ErrorContains(t, producer.TrySend(soon(t), message("b/other", 9, 5*mib)), `the arena of worker "b" has no room`)
	brief := message("b/other", 9, 5*mib)
	brief.TTL = moment
	require.ErrorIs(t, producer.Send(soon(t), brief), client.ErrExpired)
	purged := producer.Start(soon(t), message("b/other", 9, 5*mib))
	b.awaitWaitingSends(4)
	require.Contains(t, b.host.run("purge b/other"), "1 pass")
	require.ErrorIs(t, purged.Done(soon(t)), client.ErrPurged)
	cancelled.Cancel()
	require.ErrorIs(t, cancelled.Done(soon(t)), client.ErrCancelled)
	consume(t, consumer, "inbox", 1, 2, 4)
	require.NoError(t, second.Done(soon(t)))
	require.ErrorIs(t, producer.Send(soon(t), message("b/inbox", 5, 9*mib)), client.ErrTooLarge)

	// What has landed no longer needs its sender.
	submit(t, producer, message("b/inbox", 6, mib))
	a.kill()
	b.awaitEvents("diagnostic.warning_raised")
	p.awaitWorkers("a=lost", "b=available")
	b.await("counts the losses", func(s *client.Status) bool { return s.LinksLost == 1 && s.Pool.WorkersLost == 1 })
	consume(t, consumer, "inbox", 6)
	awaitEmpty(b)
}

func TestAWorkerRejoinsWithItsCredential(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	h, token := p.another(), p.token("")
	h.write("token", []byte(token+"\r\n"))
	a, b := h.member("a", "", "--join-file", "token"), p.join("b")
	send(t, a.dial("producer"), message("b/inbox", 1, mib))
	info, err := os.Stat(h.path("state-a/credential.json"))
	require.NoError(t, err)
	require.EqualValues(t, 0o600, info.Mode())
	a.signal(syscall.SIGINT)
	a.exits(0)
	p.awaitWorkers("a=left", "b=available")

	require.NoError(t, os.Remove(h.path("token")))
	again := h.member("a", "", "--join-file", "token")
	send(t, again.dial("producer"), message("b/inbox", 2, mib))
	consume(t, b.dial("consumer"), "inbox", 1, 2)
	h.start("worker --device cpu --arena 8MiB --name c --listen 127.0.0.1:0 --state state-a").exits(1).complains("another process uses the state folder")

	parsed, err := state.ParseToken(token)
	require.NoError(t, err)
	misplaced := h.start("worker --name a " + token).exits(2)
	said := misplaced.stderr.String() + a.stderr.String() + p.coordinator.stderr.String() + p.run("token list --state state --json") + string(h.read("state-a/credential.json"))
	database := string(p.read("state/etcd/member/snap/db"))
	encoded, _ := json.Marshal(parsed.Secret)
	for _, secret := range []string{token[:40], string(parsed.Secret), strings.Trim(string(encoded), `"`)} {
		require.False(t, strings.Contains(said+database, secret), "the token is stored or logged")
	}

	again.kill()
	h.write("state-a/credential.json", []byte(`{"version": 2}`))
	h.member("a", "").exits(1).complains("format version 2", "reads version 1")
	require.Equal(t, `{"version": 2}`, string(h.read("state-a/credential.json")))
}

func TestAReusableTokenTakesOverOnlyASilentName(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	token, b := p.token("--reusable"), p.join("b")
	old := p.another().member("a", token)
	old.status()
	producer := b.dial("producer")
	send(t, producer, message("a/inbox", 1, 8))
	p.another().member("a", p.token("")).exits(1).complains(`has a worker "a" already`)

	replacement := p.another().member("a", token)
	p.coordinator.stderr.await(t, "which is not silent")
	old.pause()
	consumer := replacement.dial("consumer")
	b.await("has dropped the old one", func(s *client.Status) bool { return len(s.Peers) == 0 })
	send(t, producer, message("a/inbox", 2, mib))
	consume(t, consumer, "inbox", 2)
	old.resume()
	old.exits(1).complains("expelled")
}

func TestTransfersOutliveTheCoordinatorAndItsStateIsWhole(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b, spare := p.join("a"), p.join("b"), p.token("")
	a.await("knows b", func(s *client.Status) bool { return len(s.Pool.Members) == 2 })
	tokens := p.run("token list --state state --json")
	p.coordinator.kill()
	a.awaitEvents("node.degraded")
	require.Contains(t, a.host.run("status --worker a"), "coordinator lost")
	producer, consumer := a.dial("producer"), b.dial("consumer")
	send(t, producer, message("b/inbox", 1, mib)) // over a link that is made only now
	consume(t, consumer, "inbox", 1)

	p.startCoordinator()
	require.Equal(t, tokens, p.run("token list --state state --json"))
	a.awaitEvents("diagnostic.warning_cleared")
	c := p.another().member("c", spare)
	send(t, c.dial("producer"), message("b/inbox", 2, mib))
	consume(t, consumer, "inbox", 2)
	p.awaitWorkers("a=available", "b=available", "c=available")
	require.Zero(t, a.status().LinksLost)
}

func TestAGraphRunsAcrossHosts(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	g := &counting{host: p.host, a: p.join("a"), b: p.join("b")}
	g.a.host.writeGraph()
	require.Contains(t, g.a.host.run("graph deploy graph.yaml"), `worker "c" is not in the pool`)
	require.Empty(t, g.a.status().Graphs, "it waits for all its workers")
	g.c = g.b.host.member("c", p.token("")) // so b and c share memory, and a does not
	g.c.status()
	g.a.host.startRunner("a", "seed,count")
	last := g.b.host.startRunner("c", "last")
	g.b.host.startRunner("b", "sum")
	g.b.host.startRunner("c", "sum")
	for _, w := range []*worker{g.a, g.c} {
		w.await("has the graph", func(s *client.Status) bool { return len(s.Graphs) == 1 })
		c := w.dial("client")
		for x := range int64(20) {
			g.succeeds(c, x)
		}
	}
	awaitNoRequests(g.a, g.b, g.c)
	g.c.stderr.await(t, "peer=b same_host=true")
	g.c.stderr.await(t, "peer=a same_host=false")

	last.kill()
	p.await("shows the runners", func(s poolStatus) bool {
		var runners []string
		for _, r := range s.Runners {
			runners = append(runners, r.Node+"@"+r.Worker+" "+r.Status)
		}
		return s.Instances[0].Active && strings.Join(runners, ", ") ==
			"seed@a running, count@a running, seed@b starting, count@b starting, sum@b running, last@c failed, sum@c running"
	})
	g.b.host.run("graph remove counting")
	g.a.await("has no graph", func(s *client.Status) bool { return len(s.Graphs) == 0 })
	require.Empty(t, p.status().Instances)
}

func TestUpJoinsAPool(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	h := p.another()
	token := p.token("--uses 2")
	temporary := t.TempDir()
	up := h.startWith([]string{"TMPDIR=" + temporary}, "up --cpu 2 --arena 8MiB --listen 127.0.0.1:0 --join "+token)
	name, err := os.Hostname()
	require.NoError(t, err)
	name, _, _ = strings.Cut(name, ".")
	up.stdout.await(t, "ready: ")
	p.awaitWorkers(name+"-cpu0=available", name+"-cpu1=available")
	for _, s := range h.statuses() {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", s.PID))
		require.NotContains(t, string(line), token)
	}
	require.NoError(t, syscall.Kill(h.statuses()[0].PID, syscall.SIGKILL))
	up.stderr.await(t, "ready again") // though the token is used up
	p.run("token revoke --state state " + token)
	up.exits(1).complains("revoked")
	require.Empty(t, list(t, temporary))
}

func TestAWorkerThatOthersCannotDialSaysSo(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	deaf, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	defer func() { _ = deaf.Close() }()
	a := p.join("a", "--advertise", deaf.Addr().String(), "--peer-timeout", "2s")
	p.join("b")
	require.ErrorContains(t, a.dial("producer").Send(soon(t), message("b/inbox", 1, 8)), "this worker at "+deaf.Addr().String())
}

package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

var (
	firstRelease = flag.String("first-release", "", "a checkout of the first release, for the tests that run its program")
	recordPool   = flag.Bool("record-pool", false, "with -first-release: write "+recordedPool+" again")
)

const (
	// recordedPool has the folders of a coordinator and two workers of the first release, their tokens, and its listings.
	recordedPool = "testdata/first-release-pool.tar.gz"
	// recordedAddress is the coordinator's, which the tokens and credentials hold.
	recordedAddress = "127.19.216.1:17419"
)

// listings are the commands whose output is recorded, by file.
var listings = map[string]string{"tokens.json": "token list", "status.json": "cluster status", "jobs.json": "job status"}

// reserveRecordedAddress makes test processes take turns at the address.
func reserveRecordedAddress(t *testing.T) {
	eventually(t, "no other test uses "+recordedAddress, func() (bool, any) {
		lock, err := net.Listen("unix", "@tensorferry-test-"+recordedAddress)
		if err == nil {
			t.Cleanup(func() { _ = lock.Close() })
		}
		return err == nil, err
	})
}

// buildFirstRelease returns the host with the first release's program, or skips the test.
func (h *host) buildFirstRelease(name string, options ...string) *host {
	if *firstRelease == "" {
		h.t.Skip("it needs -first-release")
	}
	path := filepath.Join(h.t.TempDir(), name)
	build := h.program("go", slices.Concat([]string{"build", "-buildvcs=false", "-o", path}, options, []string{"./cmd/tensorferry"})...)
	build.Dir = *firstRelease
	launch(h.t, build).exitsWithin(20*waitLimit, 0)
	return h.with(path)
}

// buildFirstReleaseAhead is buildFirstRelease for a worker that dates its jobs a century ahead.
// A pool forgets a job a day after its end, so only such records last in a fixture.
func (h *host) buildFirstReleaseAhead() *host {
	router := filepath.Join(*firstRelease, "internal/job/router.go")
	source, err := os.ReadFile(router)
	require.NoError(h.t, err)
	const ahead = "r.now.AddDate(100, 0, 0)"
	h.write("router.go", []byte(strings.NewReplacer("Submitted: r.now", "Submitted: "+ahead, "Message, r.now", "Message, "+ahead).Replace(string(source))))
	h.write("overlay.json", fmt.Appendf(nil, `{"Replace": {%q: %q}}`, router, h.path("router.go")))
	return h.buildFirstRelease("ahead", "-overlay", h.path("overlay.json"))
}

// apart returns a host that keeps its files in the same folder, but shares no runtime directory.
func (h *host) apart() *host {
	other := *h
	other.dir = h.t.TempDir()
	return &other
}

func (p *process) stop() {
	p.t.Helper()
	p.signal(syscall.SIGINT)
	p.exits(0)
}

const labelledGraph = `
name: labelled
inputs: [x]
walks:
  only: [{node: seed, inputs: [x], outputs: {n: client, key: client}}]
placement: [{nodes: [seed], labels: [fast]}]
`

// startRecordedWorkers starts a and b, of which b runs jobs and the graphs' node.
func startRecordedWorkers(ofA, ofB *host, token string) (a, b *worker) {
	const runner = "- {name: %[1]s, graph: %[1]s, nodes: [seed], command: [%[2]q]}\n"
	runners := fmt.Sprintf(runner, "twice", self(ofB.t)) + fmt.Sprintf(runner, "labelled", self(ofB.t))
	ofB.write("b.yaml", []byte("label: fast\nrunners:\n"+runners))
	a, b = ofA.apart().member("a", token), ofB.apart().member("b", token, "--config", "b.yaml")
	for _, w := range []*worker{a, b} {
		w.await("knows the other", func(s *client.Status) bool { return len(s.Pool.Members) == 2 })
	}
	b.jobRunner("work 2")
	return a, b
}

// runGraphJob has worker a submit a job to a graph, and checks its outputs.
func runGraphJob(a *worker, graph string) {
	a.t.Helper()
	in, out := "in-"+graph, "out-"+graph
	a.host.writeTensors(in, numbers("x", []int64{1}, 7))
	a.host.run(fmt.Sprint("job submit ", in, " --worker a --graph ", graph, " -o ", out))
	var values []int64
	for _, output := range a.host.readTensors(out) {
		values = append(values, valuesOf(output)...)
	}
	require.ElementsMatch(a.t, []int64{7, 7000}, values)
	require.NoError(a.t, os.Remove(a.host.path(out)))
}

func TestRecordAPoolOfTheFirstRelease(t *testing.T) {
	if !*recordPool {
		t.Skip("it needs -record-pool")
	}
	h := newHost(t).buildFirstRelease("first")
	ahead := h.buildFirstReleaseAhead()
	reserveRecordedAddress(t)
	p := newPool(h, recordedAddress, "")
	tokens := map[string]string{
		"used": p.token("--uses 2 --ttl 0"), "spare": p.token("--ttl 876000h"), "reusable": p.token("--reusable --ttl 0"),
		"revoked": p.token("--ttl 0"), "expired": p.token("--ttl 1ms"),
	}
	for name, token := range tokens {
		h.write("token-"+name, []byte(token))
	}
	expelled := h.apart().member("expelled", tokens["revoked"])
	expelled.status()
	p.run("token revoke --state state " + tokens["revoked"])
	expelled.exits(1)

	a, b := startRecordedWorkers(ahead, h, tokens["used"])
	h.write("twice.yaml", []byte(doublingGraph))
	h.write("labelled.yaml", []byte(labelledGraph))
	b.host.run("graph deploy twice.yaml --worker b --wait")
	b.host.run("graph deploy labelled.yaml --worker b --wait")
	runGraphJob(a, "twice")
	submitter := a.dial("submitter")
	complete(t, submitter, work(1, "", "fast"))
	failure(t, submitter, work(2, "fail"), client.ErrRejected)
	cancelled := startJob(t, submitter, work(3, "step")).ID
	p.awaitTask(cancelled, "running")
	a.host.run("job cancel " + cancelled)
	p.awaitTask(cancelled, "cancelled")
	a.await("has recorded its jobs", func(s *client.Status) bool { return s.Jobs.Unrecorded == 0 })
	a.stop()
	b.stop()
	p.await("has settled", func(s poolStatus) bool {
		return len(s.Runners) == 0 && !s.Instances[0].Active && !s.Instances[1].Active
	})
	for file, command := range listings {
		h.write(file, []byte(p.run(command+" --state state --json")))
	}
	p.coordinator.stop()

	archive, err := filepath.Abs(recordedPool)
	require.NoError(t, err)
	files := slices.Sorted(maps.Keys(listings))
	for _, name := range slices.Sorted(maps.Keys(tokens)) {
		files = append(files, "token-"+name)
	}
	h.tool("tar --sparse --owner=0 --group=0 -czf " + archive + " state state-a state-b state-expelled " + strings.Join(files, " "))
}

// requireKept checks that a JSON value has all that an earlier one had. It may have more fields.
func requireKept(t *testing.T, path string, was, is any) {
	t.Helper()
	switch was := was.(type) {
	case map[string]any:
		require.IsType(t, was, is, path)
		for key, value := range was {
			requireKept(t, path+"."+key, value, is.(map[string]any)[key])
		}
	case []any:
		require.Len(t, is, len(was), path)
		for i, value := range was {
			requireKept(t, fmt.Sprintf("%s[%d]", path, i), value, is.([]any)[i])
		}
	default:
		require.Equal(t, was, is, path)
	}
}

func parseJSON(t *testing.T, text []byte) (value any) {
	decoder := json.NewDecoder(strings.NewReader(string(text)))
	decoder.UseNumber()
	require.NoError(t, decoder.Decode(&value))
	return value
}

func TestAPoolOfTheFirstReleaseOpensWhole(t *testing.T) {
	h := newHost(t)
	archive, err := filepath.Abs(recordedPool)
	require.NoError(t, err)
	h.tool("tar -xzf " + archive)
	reserveRecordedAddress(t)
	p := newPool(h, recordedAddress, "")
	for file, command := range listings {
		was := parseJSON(t, h.read(file))
		if status, ok := was.(map[string]any); ok { // these two are about the coordinator's present life
			delete(status, "index")
			delete(status, "leader")
		}
		requireKept(t, file, was, parseJSON(t, []byte(p.run(command+" --state state --json"))))
	}
	require.Contains(t, p.run("cluster status --state state"), "jobs: 1 cancelled, 2 completed, 1 failed")

	credential := h.read("state-a/credential.json")
	a, b := startRecordedWorkers(h, h, "")
	require.Equal(t, credential, h.read("state-a/credential.json"))
	send(t, a.dial("producer"), message("b/inbox", 1, mib))
	consume(t, b.dial("consumer"), "inbox", 1)
	b.await("has both graphs", func(s *client.Status) bool { return len(s.Graphs) == 2 })
	runGraphJob(a, "twice")
	runGraphJob(a, "labelled")

	token := func(name string) string { return string(h.read("token-" + name)) }
	h.apart().member("c", token("spare")).status()
	h.apart().member("d", token("reusable")).status()
	for name, why := range map[string]string{"used": "has been used", "revoked": "has been revoked", "expired": "expired at"} {
		h.apart().member(name, token(name)).exits(1).complains(why)
	}
	h.apart().member("expelled", "").exits(1).complains("no credential that the pool accepts")
}

func TestWorkersOfTheFirstReleaseWorkWithOurs(t *testing.T) {
	ours := newHost(t)
	first := ours.buildFirstRelease("first")
	for name, binaries := range map[string][3]string{
		"an old owner":       {ours.binary, first.binary, ours.binary},
		"an old taker":       {ours.binary, ours.binary, first.binary},
		"an old coordinator": {first.binary, ours.binary, ours.binary},
	} {
		t.Run(name, func(t *testing.T) {
			h := newSerialHost(t)
			p := newPool(h.with(binaries[0]), anyPort, "")
			a, b := startRecordedWorkers(h.with(binaries[1]), h.with(binaries[2]), p.token("--uses 2"))
			neighbour := b.host.with(binaries[1]).worker("neighbour")
			for _, from := range []*worker{a, neighbour} {
				producer := from.dial("producer")
				for number, size := range []int{8, 8, mib} {
					send(t, producer, message("b/inbox", number, size))
				}
				consume(t, b.dial("consumer"), "inbox", 0, 1, 2)
				send(t, producer, keyed("key", 3, mib))
				require.NoError(t, fetch(t, b.dial("reader"), from.at("key"), 3).Close())
				complete(t, producer, work(4, "", "fast"))
			}
			h.write("labelled.yaml", []byte(labelledGraph))
			a.host.run("graph deploy labelled.yaml --worker a --wait")
			runGraphJob(a, "labelled")
			if name == "an old taker" {
				p.share("max-jobs=9")
				p.awaitSettings("a=current@1", "b=lagging@0")
			}
		})
	}
}

func TestTheFirstReleaseNeverSharesAStateWithOurs(t *testing.T) {
	h := newHost(t)
	first, flags := h.buildFirstRelease("first").another(), "--etcd "+h.startPlainEtcd()
	old := newPool(first, anyPort, flags)
	a := old.join("a")
	h.start("coordinator --state state --listen " + anyPort + " " + flags).exits(1).complains("an older release still uses it")

	old.coordinator.pause() // until its lease has ended
	p := newPool(h, anyPort, flags)
	p.share("max-jobs=9")
	old.coordinator.resume()
	old.coordinator.stderr.await(t, "FormatRaised")
	old.start("token create --state state").exits(1).complains("does not know")
	old.coordinator.kill()
	first.start("coordinator --state state --listen "+anyPort+" "+flags).exits(1).complains("format version 2", "left as it is")

	p.coordinator.stop()
	p = newPool(h, old.address, flags)
	a.await("has rejoined", func(s *client.Status) bool { return s.Pool.Coordinator != "" })
	p.awaitSettings("a=lagging@0")
}

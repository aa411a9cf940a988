package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

// startPlainEtcd starts a site's etcd with its default limits, but for the flags, and returns its URL.
func (h *host) startPlainEtcd(flags ...string) string {
	free, err := net.Listen("tcp", anyPort)
	require.NoError(h.t, err)
	require.NoError(h.t, free.Close())
	url := "http://" + free.Addr().String()
	flags = append(flags, "--data-dir=etcd", "--listen-client-urls="+url, "--advertise-client-urls="+url,
		"--listen-peer-urls=http://"+anyPort, "--heartbeat-interval=20", "--election-timeout=100")
	launch(h.t, h.program(need(h.t, "etcd"), flags...)).stderr.await(h.t, "ready to serve client requests")
	return url
}

func etcdBytes(t *testing.T, url string) float64 {
	answer, err := http.Get(url + "/metrics")
	require.NoError(t, err)
	defer http.DefaultClient.CloseIdleConnections()
	defer func() { _ = answer.Body.Close() }()
	text, err := io.ReadAll(answer.Body)
	require.NoError(t, err)
	found := regexp.MustCompile(`(?m)^etcd_mvcc_db_total_size_in_use_in_bytes (\S+)`).FindSubmatch(text)
	size, err := strconv.ParseFloat(string(found[1]), 64)
	require.NoError(t, err)
	return size
}

// paddedGraph is a graph file of the largest size that is allowed.
func paddedGraph(name string) []byte {
	text := append(chainGraph(name, 1), "\n# "...)
	return append(text, strings.Repeat("x", mib-len(text))...)
}

// longLabels returns as many labels of the greatest length, made of a character that JSON spells with six.
func longLabels(count int) []string {
	labels := make([]string, count)
	for i := range labels {
		labels[i] = fmt.Sprintf("%03d%s", i, strings.Repeat("<", 252))
	}
	return labels
}

func TestWhatAJobCostsASitesEtcd(t *testing.T) {
	if !*thorough {
		t.Skip("it takes minutes; run it with -thorough")
	}
	h := plainHost(t)
	url := h.startPlainEtcd()
	a := newPool(h, anyPort, "--etcd "+url).join("a")
	a.jobRunner("work 8")
	conn := a.dial("submitter")
	run := func(jobs int, pause time.Duration) float64 {
		before := etcdBytes(t, url)
		for i := range jobs {
			complete(t, conn, work(i, ""))
			time.Sleep(pause)
		}
		a.await("has recorded its jobs", func(s *client.Status) bool { return s.Jobs.Unrecorded == 0 })
		time.Sleep(time.Second)
		return (etcdBytes(t, url) - before) / float64(jobs)
	}
	t.Logf("in a burst, which also fills the history: %.0f bytes a job", run(9000, 0))
	t.Logf("one at a time, with the first snapshot: %.0f bytes a job", run(1000, 110*time.Millisecond))
	t.Logf("one at a time, after it: %.0f bytes a job", run(1000, 110*time.Millisecond))
}

func TestACoordinatorWarnsLongBeforeEtcdIsFull(t *testing.T) {
	h := plainHost(t)
	url := h.startPlainEtcd("--quota-backend-bytes", fmt.Sprint(16*mib))
	p := newPool(h, anyPort, "--etcd "+url)
	a := p.join("a")
	require.NotContains(t, p.run("cluster status --state state"), "warning")
	for i := range 4 {
		a.host.write("graph.yaml", paddedGraph(fmt.Sprint("g", i)))
		a.host.run("graph deploy graph.yaml")
	}
	eventually(t, "etcd has stored them", func() (bool, any) { return etcdBytes(t, url) > 5*mib, nil })
	p.coordinator.kill() // it looks when it starts, and then once a minute
	p.startCoordinator()
	p.coordinator.stderr.await(t, "--auto-compaction-retention")
	require.Regexp(t, `warning: .* of its quota of 16 MiB.*never been compacted`, p.run("cluster status --state state"))
	var status struct{ Warnings []string }
	require.NoError(t, json.Unmarshal([]byte(p.run("cluster status --state state --json")), &status))
	require.Len(t, status.Warnings, 1)
}

func TestAnEventMayBeLargerThanATransaction(t *testing.T) {
	h := plainHost(t)
	p := newPool(h, anyPort, "--etcd "+h.startPlainEtcd())
	const runners = 6
	text := fmt.Sprintf("runners:\n- {name: r0, nodes: n, command: 'true', labels: &all [%s]}\n",
		strings.Join(longLabels(250), ", "))
	for i := 1; i < runners; i++ {
		text += fmt.Sprintf("- {name: r%d, nodes: n, command: 'true', labels: *all}\n", i)
	}
	far := p.another()
	far.write("a.yaml", []byte(text))
	far.member("a", p.token(""), "--config", "a.yaml").status()
	hasAll := func(s poolStatus) bool { return len(s.Workers) == 1 && len(s.Workers[0].Posts) == 1+runners }
	p.await("knows the labels of every runner", hasAll)

	reader := newPool(p.another(), anyPort, p.flags)
	require.Equal(t, p.status().Workers[0].Posts, reader.status().Workers[0].Posts)
}

func TestWorkersWithTheMostLabelsJoinAndLink(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	labels := longLabels(255) // and "cpu"
	a, b := p.join("a", "--label", strings.Join(labels, ",")), p.join("b", "--label", strings.Join(labels, ","))
	p.await("knows the labels", func(s poolStatus) bool {
		return len(s.Workers[0].Labels) == 256 && len(s.Workers[1].Labels) == 256
	})
	send(t, a.dial("producer"), message("b/inbox", 1, mib))
	consume(t, b.dial("consumer"), "inbox", 1)
	awaitEmpty(a, b)
	require.NotContains(t, a.stderr.String(), "unlinked")
}

func TestACoordinatorSurvivesAKillInItsFirstStart(t *testing.T) {
	t.Parallel()
	for _, sign := range []string{"etcd/member", "etcd/member/snap/db", "etcd/member/wal", "id"} {
		t.Run(sign, func(t *testing.T) {
			h := newHost(t)
			first := h.start("coordinator --state state --listen " + anyPort)
			for start := time.Now(); time.Since(start) < waitLimit; time.Sleep(50 * time.Microsecond) {
				_, err := os.Stat(h.path("state/" + sign))
				if err == nil {
					break
				}
			}
			first.kill()
			require.NotEmpty(t, newPool(h, anyPort, "").token(""))
		})
	}
}

func TestADamagedStateIsKeptAndItsEtcdSaysWhy(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	p.token("")
	p.coordinator.signal(syscall.SIGTERM)
	p.coordinator.exits(0)
	require.NotContains(t, p.coordinator.stderr.String(), "recommended", "advice for a site's etcd is left out")

	const log = "state/etcd/member/wal/0000000000000000-0000000000000000.wal"
	damaged := append([]byte("no record starts like this"), make([]byte, 4*kib)...)
	p.write(log, damaged)
	p.start("coordinator --state state --listen "+anyPort).exits(1).complains("the embedded etcd: ", "are kept")
	require.True(t, strings.Contains(string(p.read("state/etcd/member/snap/db")), "/tensorferry/key"))
}

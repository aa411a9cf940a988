package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/pool/state"
)

// pool is a coordinator, on a host of its own, whose state folder is "state".
type pool struct {
	*host
	coordinator *process
	address     string
	flags       string
}

var transport = flag.String("transport", "tls", "what moves tensors between the hosts of a pool; ucx needs its library")

func newPool(h *host, listen, flags string) *pool {
	p := &pool{host: h, address: listen, flags: flags}
	p.startCoordinator()
	return p
}

var listening = regexp.MustCompile(`msg=available address=(\S+)\n`)

// startCoordinator keeps the address that it had before.
func (p *pool) startCoordinator() {
	p.t.Helper()
	p.coordinator = p.start("coordinator --state state --stable-window 100ms --worker-timeout 3s --listen " + p.address + " " + p.flags)
	p.coordinator.stderr.await(p.t, "msg=available")
	p.address = listening.FindStringSubmatch(p.coordinator.stderr.String())[1]
}

func (p *pool) token(flags string) string {
	p.t.Helper()
	return strings.TrimSpace(p.run("token create --state state " + flags))
}

// another returns a host that shares no runtime directory with this one.
func (h *host) another() *host {
	return &host{t: h.t, binary: h.binary, dir: h.t.TempDir(), folder: h.t.TempDir()}
}

// member starts a worker of a pool, with a token unless that is empty.
func (h *host) member(name, token string, flags ...string) *worker {
	h.t.Helper()
	return h.startWorker(name, append([]string{"--listen", "127.0.0.1:0", "--state", "state-" + name, "--join=" + token, "--transport", *transport}, flags...)...)
}

// join adds a worker on a host of its own, and waits until it serves.
func (p *pool) join(name string, flags ...string) *worker {
	p.t.Helper()
	w := p.another().member(name, p.token(""), flags...)
	w.status()
	return w
}

type poolStatus struct {
	Index     uint64
	Leader    bool
	Workers   []state.Worker
	Instances []state.Instance
	Runners   []state.Runner
	Links     []state.Edge
}

func (p *pool) status() (s poolStatus) {
	p.t.Helper()
	require.NoError(p.t, json.Unmarshal([]byte(p.run("cluster status --state state --json")), &s))
	return s
}

func (p *pool) await(what string, check func(poolStatus) bool) {
	p.t.Helper()
	eventually(p.t, "the pool "+what, func() (bool, any) {
		s := p.status()
		return check(s), s
	})
}

// awaitWorkers waits until the members are just these, each as NAME=STATE.
func (p *pool) awaitWorkers(want ...string) {
	p.t.Helper()
	p.await(fmt.Sprint("has ", want), func(s poolStatus) bool {
		return slices.EqualFunc(s.Workers, want, func(w state.Worker, want string) bool { return w.Name+"="+w.State == want })
	})
}

// need returns the path of a program. Without it the test is skipped, but in CI it fails.
func need(t *testing.T, program string) string {
	path, err := exec.LookPath(program)
	if err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	require.NoError(t, err)
	return path
}

// cable is two hosts in network namespaces of their own, with a wire between them.
type cable struct{ left, right *host }

const leftAddress, rightAddress = "192.0.2.1", "192.0.2.2"

var cables atomic.Int32

func newCable(h *host) cable {
	ip := need(h.t, "ip")
	c := cable{h.another(), h.another()}
	name := fmt.Sprint("tensorferry-", os.Getpid(), "-", cables.Add(1))
	c.left.namespace, c.right.namespace = name+"-left", name+"-right"
	for _, side := range []*host{c.left, c.right} {
		if output, err := exec.Command(ip, "netns", "add", side.namespace).CombinedOutput(); err != nil {
			h.t.Skipf("this user cannot make a network namespace: %s", output)
		}
		h.t.Cleanup(func() { _ = exec.Command(ip, "netns", "delete", side.namespace).Run() })
	}
	c.left.tool("ip link add wire type veth peer name wire netns " + c.right.namespace)
	for address, side := range map[string]*host{leftAddress: c.left, rightAddress: c.right} {
		side.tool("ip address add " + address + "/24 dev wire")
		side.tool("ip link set wire up")
		side.tool("ip link set lo up")
	}
	for _, side := range []*host{c.left, c.right} {
		eventually(h.t, "the wire is up", func() (bool, any) {
			link := launch(h.t, side.program("ip", "link", "show", "wire")).exits(0).stdout.String()
			return strings.Contains(link, "state UP"), link
		})
	}
	return c
}

// tool runs a program of the system on the host.
func (h *host) tool(line string) {
	h.t.Helper()
	words := strings.Fields(line)
	launch(h.t, h.program(words[0], words[1:]...)).exits(0)
}

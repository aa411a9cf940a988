package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry"
	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// The command, linked to say that it is a release that accepts only later protocols than ours, or speaks only the first.
var (
	laterBinary   = sync.OnceValues(func() (string, error) { return linkAs("99.0.0", wire.Version+2, wire.Version+1) })
	earlierBinary = sync.OnceValues(func() (string, error) { return linkAs("0.0.1", wire.FirstVersion, wire.FirstVersion) })
)

func linkAs(software string, version, minVersion int) (string, error) {
	path := filepath.Join(buildDir, software, "tensorferry")
	const variable = "github.com/tensorferry/tensorferry/internal/wire.linkedBuild"
	flags := fmt.Sprintf("-ldflags=-w -X '%s=%s %d %d'", variable, software, version, minVersion)
	cmd := exec.Command("go", "build", "-buildvcs=false", flags, "-o", path, "./cmd/tensorferry")
	cmd.Dir = moduleRoot
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%v: %w\n%s", cmd, err, output)
	}
	return path, nil
}

// later returns the same host, with the program of the later release.
func (h *host) later() *host {
	path, err := laterBinary()
	require.NoError(h.t, err)
	return h.with(path)
}

// older returns the same host, with a program that speaks only the first protocol.
func (h *host) older() *host {
	if *firstRelease != "" {
		return h.buildFirstRelease("first")
	}
	path, err := earlierBinary()
	require.NoError(h.t, err)
	return h.with(path)
}

func (h *host) with(binary string) *host {
	same := *h
	same.binary = binary
	return &same
}

// bothReleases is what a refusal between this release and the later one must say.
var bothReleases = []string{
	"tensorferry " + tensorferry.Version(), fmt.Sprintf("(protocol versions %d to %d)", wire.MinVersion, wire.Version),
	fmt.Sprintf("tensorferry 99.0.0 (protocol versions %d to %d)", wire.Version+1, wire.Version+2),
}

func refusesWithBothReleases(t *testing.T, from *worker, to string) {
	t.Helper()
	err := from.dial("producer").Send(soon(t), message(to, 1, 8))
	require.ErrorIs(t, err, client.ErrUnreachable)
	for _, text := range bothReleases {
		require.ErrorContains(t, err, text)
	}
}

func TestAJoinOfTheWrongReleaseIsRefusedAndSpendsNoToken(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	token := p.token("")
	refused := p.another().later().member("a", token).exits(1)
	refused.complains(append(bothReleases, "upgrade the coordinator")...)
	p.coordinator.stderr.await(t, "refused a worker")
	p.coordinator.complains(bothReleases...)
	require.Empty(t, p.status().Workers)
	p.another().member("a", token).status()
	require.Regexp(t, `a +available +\S+ +`+tensorferry.Version(), p.run("cluster status --state state"))

	newer := newPool(p.another().later(), anyPort, "")
	p.another().member("b", newer.token("")).exits(1).complains(append(bothReleases, `upgrade worker "b"`)...)
}

func TestWorkersOutlastACoordinatorOfTheWrongRelease(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b := p.join("a"), p.join("b")
	a.await("knows b", func(s *client.Status) bool { return len(s.Pool.Members) == 2 })
	ours := p.host
	p.host = ours.later()
	p.coordinator.kill()
	p.startCoordinator()
	a.await("warns", func(s *client.Status) bool { return strings.Contains(strings.Join(s.Warnings, "\n"), "99.0.0") })
	a.stderr.await(t, "cannot rejoin the pool")
	send(t, a.dial("producer"), message("b/inbox", 1, mib))
	consume(t, b.dial("consumer"), "inbox", 1)

	p.host = ours
	p.coordinator.kill()
	p.startCoordinator()
	a.await("has rejoined", func(s *client.Status) bool {
		return s.Pool.Coordinator != "" && !strings.Contains(strings.Join(s.Warnings, "\n"), "99.0.0")
	})
}

func TestALinkOnOneHostBetweenTheWrongReleasesIsRefused(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.later().worker("b")
	refusesWithBothReleases(t, a, "b/inbox")
	refusesWithBothReleases(t, b, "a/inbox")
	awaitEmpty(a, b)
}

// With -first-release the older worker is that release's. Otherwise it is ours, and only says that it is older.
func TestWhatAnOlderPeerLacksIsRefusedAndTheLinkStays(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.older().worker("b")
	b.jobRunner("work 1")
	c := a.dial("client")
	refused := func(err error, what string) {
		t.Helper()
		require.ErrorContains(t, err, `(protocol version 1), which has no `+what)
		require.ErrorContains(t, err, `worker "a" runs tensorferry `+tensorferry.Version())
	}
	_, err := c.Exists(soon(t), "b/key") // before the link is up
	refused(err, "test for a key")
	send(t, c, message("b/inbox", 1, kib))

	wide := []tensor.Tensor{{Name: "z", DType: tensor.C128, Shape: []int64{1}, Data: make([]byte, 16)}}
	err = c.Send(soon(t), client.Message{To: []string{"b/inbox"}, Tensors: wide})
	refused(err, "complex128")
	require.Equal(t, []client.Result{client.Failed}, results(t, err))
	send(t, c, client.Message{Key: "wide", Tensors: wide})
	_, err = b.dial("reader").Fetch(soon(t), "a/wide")
	refused(err, "complex128")

	secret := work(2, "")
	secret.Secrets = map[string]string{"key": "not for everyone"}
	_, err = startJob(t, c, secret).Wait(soon(t))
	refused(err, "secrets")
	_, err = startJob(t, c, client.Job{Channel: "work", Tensors: wide}).Wait(soon(t))
	refused(err, "complex128")
	complete(t, c, work(3, ""))
	requireMatch(t, c.Cache("m"), 0, "missing")

	consume(t, b.dial("consumer"), "inbox", 1)
	require.Zero(t, a.status().LinksLost)
}

// Each worker is admitted by a coordinator of its own release, over one log.
func TestALinkAcrossHostsBetweenTheWrongReleasesIsRefused(t *testing.T) {
	h := newHost(t)
	flags := "--etcd " + h.startPlainEtcd()
	p, newer := newPool(h, anyPort, flags), newPool(h.another().later(), anyPort, flags)
	a, b := p.join("a"), newer.join("b")
	for _, w := range []*worker{a, b} {
		w.await("knows the other", func(s *client.Status) bool { return len(s.Pool.Members) == 2 })
	}
	refusesWithBothReleases(t, a, "b/inbox")
	refusesWithBothReleases(t, b, "a/inbox")
	require.Regexp(t, `b +available +\S+ +99\.0\.0`, p.run("cluster status --state state"))
}

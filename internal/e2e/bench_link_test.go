package e2e

import (
	"encoding/json"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/bench"
)

// linkCheck is `bench link` on the left host of a cable, which waits for the right one.
type linkCheck struct {
	left, right *benchHost
	first       *process
	printed     string // the right host's arguments
}

func beginLinkCheck(t *testing.T, flags string) linkCheck {
	wire := newCable(newBenchHost(t).host)
	c := linkCheck{left: &benchHost{wire.left, t.TempDir()}, right: &benchHost{wire.right, t.TempDir()}}
	c.first = c.left.start("bench link --size 2MiB --duration 0 --listen " + leftAddress + " --transport " + *transport + " " + flags)
	c.first.stderr.await(t, "--join")
	c.printed = regexp.MustCompile(`tensorferry (.*)`).FindStringSubmatch(c.first.stderr.String())[1]
	return c
}

func (c linkCheck) requireNoTrace() {
	c.left.requireNoTrace()
	c.right.requireNoTrace()
}

func TestBenchLinkChecksTwoHosts(t *testing.T) {
	t.Parallel()
	c := beginLinkCheck(t, "--json")
	table := c.right.start(c.printed).exits(0).stdout.String()
	var report bench.LinkReport
	require.NoError(t, json.Unmarshal([]byte(c.first.exits(0).stdout.String()), &report))
	var seen []string
	for _, r := range report.Results {
		row := []string{r.Transport, r.From.Address, r.From.Device, r.To.Address, r.To.Device}
		seen = append(seen, strings.Join(row, " "))
		require.Regexp(t, strings.Join(row, " +")+" +no ", table)
		require.Positive(t, r.GBps)
		require.EqualValues(t, 8*mib, r.VerifiedBytes)
	}
	want := []string{"tls 192.0.2.1 wire 192.0.2.2 wire", "tls 192.0.2.2 wire 192.0.2.1 wire"}
	warning := "TLS uses no RDMA"
	if *transport == "ucx" {
		want = append(want, "ucx 192.0.2.1 wire 192.0.2.2 wire", "ucx 192.0.2.2 wire 192.0.2.1 wire")
		warning = "UCX has no RDMA device on 192.0.2.1, so it used TCP on wire"
	}
	require.Equal(t, want, seen)
	require.Contains(t, table, warning)
	require.Contains(t, report.Warnings[0], warning)
	c.requireNoTrace()
}

func TestBenchLinkFailsOnBothHostsWithTheCause(t *testing.T) {
	t.Parallel()
	for flags, cause := range map[string]string{
		"--size 3MiB":                          "--size 3MiB",
		"--transport ucx --ucx-devices mlx5_9": `"mlx5_9" is neither an active RDMA port`,
	} {
		c := beginLinkCheck(t, "")
		c.right.start(c.printed + " " + flags).exits(1).complains(cause)
		c.first.exits(1).complains(cause)
		require.Empty(t, c.first.stdout.String())
		c.requireNoTrace()
	}
}

func TestBenchLinkEndsWhenOneOfItsHostsDoes(t *testing.T) {
	t.Parallel()
	for signal, cause := range map[syscall.Signal]string{syscall.SIGINT: "the other host failed", syscall.SIGKILL: "the other host"} {
		c := beginLinkCheck(t, "--duration 1h")
		second := c.right.start(c.printed)
		eventually(t, "tensors are on their way", func() (bool, any) {
			sent := launch(t, c.right.program("cat", "/sys/class/net/wire/statistics/tx_bytes")).exits(0).stdout.String()
			return len(strings.TrimSpace(sent)) > 7, sent
		})
		second.signal(signal)
		c.first.exits(1).complains(cause)
		c.left.requireNoTrace()
		if signal == syscall.SIGINT {
			second.exits(1).complains("interrupted")
			c.right.requireNoTrace()
		}
	}
}

func TestWrongUsageOfBenchLink(t *testing.T) {
	h := newBenchHost(t)
	for flags, complaint := range map[string]string{
		"":                                      "--listen",
		"--listen :7400":                        "this host's address on the link",
		"--join nonsense":                       "--join",
		"--listen 127.0.0.1 --size 2GiB":        "1.0 GiB",
		"--listen 127.0.0.1 --transport pigeon": `"pigeon"`,
		"--listen 127.0.0.1 --ucx-devices lo":   "the transport is not ucx",
	} {
		h.start("bench link " + flags).exits(2).complains(complaint)
	}
	h.requireNoTrace()
}

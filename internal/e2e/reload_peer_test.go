package e2e

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestReloadReachesAnotherHost(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	far := p.another()
	far.write("b.yaml", nil)
	a, b := p.join("a"), far.member("b", p.token(""), "--config", "b.yaml")
	connectPeers(a, b)
	h := a.host
	h.worker("alone") // in no pool
	p.coordinator.kill()

	far.write("b.yaml", []byte("cache: 1MiB\nsegment: 1MiB\n"))
	require.Equal(t, "b: changed cache; a restart is needed for segment\n", h.run("reload --worker b"))
	require.EqualValues(t, mib, b.status().Cache.BudgetBytes)

	far.write("b.yaml", []byte("cahce: 2MiB\n"))
	failed := h.start("reload --worker b --via a --json").exits(1)
	failed.complains(`worker "b": kept the old configuration`, "b.yaml:1")
	var report wire.ReloadReport
	require.NoError(t, json.Unmarshal([]byte(failed.stdout.String()), &report))
	require.Equal(t, []any{false, 2}, []any{report.OK, report.Version})

	far.write("b.yaml", []byte("cache: 2MiB\n"))
	c := b.dial("client")
	send(t, c, message("b/inbox", 1, kib))
	h.start("reload --worker b --drain --timeout 50ms").exitsWithin(waitLimit/3, 1).complains("timed out with 1 passes unfinished")
	draining := h.start("reload --worker b --drain")
	draining.keepsRunning()
	consume(t, c, "inbox", 1)
	require.Equal(t, "b: changed cache\n", draining.exits(0).stdout.String())

	h.start("reload --worker b --via alone").exits(1).complains(`"b"`)
	h.start("reload --via a").exits(2).complains("--via needs --worker")

	send(t, c, message("b/inbox", 2, kib))
	draining = h.start("reload --worker b --drain")
	eventually(t, "b has five requests", func() (bool, any) { return strings.Count(b.stderr.String(), "reloading on request") == 5, &b.stderr })
	b.kill()
	draining.exits(1).complains(`worker "b" was lost`)
}

package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry"
)

// With -first-release the older worker is that release's. Otherwise it is ours, and only says that it is older.
func TestAnOlderWorkerIsGivenNoGraphWithMemory(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	p.another().older().member("a", p.token("")).status()
	b := p.join("b", "--memory", "2GiB")
	p.awaitLabels(2)
	for _, place := range p.plan(p.writeSized("chosen", "1G", "labels: cpu", "1G")).Places {
		require.Equal(t, "b", place.Worker)
	}
	b.host.write("named", p.read(p.writeSized("named", "1G", "workers: a", "1G")))
	why := `worker "a" runs tensorferry \S+ \(protocol version 1\), which has no graphs with memory or layers; ` +
		`upgrade it to tensorferry ` + tensorferry.Version()
	require.Regexp(t, why, b.host.run("graph deploy named"))
	require.Regexp(t, "named waits: "+why, p.run("cluster status --state state"))
}

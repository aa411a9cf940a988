package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/bench"
)

func TestBenchComparesUCXWithItsOwnBenchmark(t *testing.T) {
	needUCX(t)
	need(t, "ucx_perftest")
	h := newBenchHost(t)
	h.namespace = newCable(h.host).left.namespace // the server of ucx_perftest listens on every address
	p := h.start("bench --device cpu --quick --json --remote --transport ucx --transport tls --workload 1x32KiB")
	var report bench.Report
	require.NoError(t, json.Unmarshal([]byte(p.exitsWithin(4*waitLimit, 0).stdout.String()), &report))
	ceilings := map[string]string{"remote": "bare TLS", "link": "bare TLS", "remote-ucx": "ucx_perftest", "link-ucx": "ucx_perftest"}
	for _, r := range report.Results {
		require.Contains(t, r.Ceiling, ceilings[r.Path])
		require.InEpsilon(t, r.GBps/r.CeilingGBps, r.Ratio, 1e-9)
		delete(ceilings, r.Path)
	}
	require.Empty(t, ceilings)
	h.requireNoTrace()
}

func TestBenchSaysWhatItLacksForUCX(t *testing.T) {
	const line = "bench --device cpu --quick --remote --transport ucx --workload token"
	h := newBenchHost(t)
	h.write("libucp.so.0", []byte("not a library"))
	h.start(line, "LD_LIBRARY_PATH="+h.folder).exits(1).complains("libucp.so.0")
	if *transport == "ucx" {
		h.start(line, "PATH="+h.folder).exits(1).complains("ucx_perftest", "comes with UCX")
		require.NoError(t, os.WriteFile(filepath.Join(h.folder, "ucx_perftest"), []byte("#!/bin/sh\necho out of order\nexit 3\n"), 0o700))
		h.start(line, "PATH="+h.folder).exitsWithin(4*waitLimit, 1).complains("ucx_perftest gave no rate", "out of order")
	}
	h.requireNoTrace()
}

package e2e

import (
	"encoding/json"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestFlagsBeatVariablesWhichBeatTheFile(t *testing.T) {
	h := newHost(t)
	h.write("a.yaml", []byte("\ufeffname: a\r\ndevice: CPU\r\narena: 4 mib\r\nsegment: 1m\r\nlog-format: text\r\n"))
	env := []string{"TENSORFERRY_ARENA=16MiB", "TENSORFERRY_LOG_FORMAT=json", "TENSORFERRY_PORT=tcp://10.0.0.1:80"}
	a := h.child(h.startWith(env, "worker --config a.yaml --arena 8MiB"), "a")
	arena := a.status().Arena
	require.Equal(t, []int64{8 * mib, mib}, []int64{arena.LimitBytes, arena.CapacityBytes})
	h.startWith(env, "worker --config a.yaml").exits(1).complains(`"level":"ERROR","msg":"boot fault invalid_identity`)
	a.signal(syscall.SIGINT)
	a.exits(0).complains("TENSORFERRY_PORT is unknown")
	for line := range strings.Lines(a.stderr.String()) {
		require.True(t, json.Valid([]byte(line)), line)
	}

	h.write("a.yaml", []byte("name: a\n\narnea: 1G\nsegment: big\n"))
	h.start("worker --config a.yaml").exits(1).complains(`a.yaml:3: unknown key "arnea"; did you mean "arena"?`, "a.yaml:4: segment")
}

func TestReload(t *testing.T) {
	h := newHost(t)
	h.write("a.yaml", []byte("channel-limit: 1KiB\n"))
	a := h.worker("a", "--config", "a.yaml")
	c := a.dial("client")
	send(t, c, message("a/inbox", 1, kib))
	reload := func(status int, content string) (report wire.ReloadReport) {
		h.write("a.yaml", []byte(content))
		require.NoError(t, json.Unmarshal([]byte(h.start("reload --json").exits(status).stdout.String()), &report))
		return report
	}

	report := reload(1, "channel-limit: 2KiB\nsegmnet: 1MiB\n")
	require.Equal(t, []any{false, 1}, []any{report.OK, report.Version})
	require.Contains(t, report.Errors[0], "a.yaml:2")
	require.ErrorIs(t, c.TrySend(soon(t), message("a/inbox", 2, kib)), client.ErrFull)

	waiting := background(t, func() error { return c.Send(soon(t), message("a/inbox", 2, kib)) })
	a.awaitWaitingSends(1)
	want := wire.ReloadReport{OK: true, Version: 2, Errors: []string{}, Changed: []string{"channel-limit"}, Restart: []string{"segment"}}
	require.Equal(t, want, reload(0, "channel-limit: 2KiB\nsegment: 1MiB\n"))
	require.NoError(t, waiting())

	h.write("a.yaml", []byte("log-format: json\n"))
	a.signal(syscall.SIGHUP)
	a.stderr.await(t, `"changed":["channel-limit","log-format"]`)
	send(t, c, message("a/inbox", 3, kib))

	h.worker("b")
	h.start("reload").exits(2).complains("a, b")
	require.Equal(t, "a: changed nothing\nb: changed nothing\n", h.run("reload --all"))
}

package e2e

import (
	"context"
	"encoding/json"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/native/fake"
	embedding "github.com/tensorferry/tensorferry/worker"
)

func TestEachBootFaultExitsWithItsKindAndFix(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = taken.Close() }()
	require.NoError(t, os.MkdirAll(filepath.Join(h.dir, "blocked.zmq", "in the way"), 0o700))

	for _, c := range []struct{ flags, kind, cause string }{
		{"--name b --arena 1000TiB --segment 1000TiB", "arena_construction", "1000 TiB"},
		{"--name b --spill missing", "arena_construction", "missing"},
		{"--name b --device cuda:99", "worker_startup", "cuda:99"},
		{"--name b --http " + taken.Addr().String(), "transport_endpoint", "address already in use"},
		{"--name blocked", "transport_endpoint", "blocked.zmq"},
		{"--name a", "invalid_identity", "already running"},
		{"--name ../b", "invalid_identity", "must start with a letter"},
	} {
		h.start("worker --device cpu --arena 8MiB "+c.flags).exits(1).complains("boot fault "+c.kind, c.cause, "Fix: ")
	}
	require.Equal(t, "available", a.status().State)
	require.Equal(t, []string{"a.lock", "a.sock", "a.zmq", "blocked.zmq"}, list(t, h.dir))
}

// stalledLog holds up whoever logs a warning, until it is closed.
type stalledLog chan struct{}

func (stalledLog) Enabled(_ context.Context, level slog.Level) bool { return level == slog.LevelWarn }
func (l stalledLog) Handle(context.Context, slog.Record) error      { <-l; return nil }
func (l stalledLog) WithAttrs([]slog.Attr) slog.Handler             { return l }
func (l stalledLog) WithGroup(string) slog.Handler                  { return l }

func TestBootingWorkerNamesTheMissingFactsAndAdmitsNobody(t *testing.T) {
	path, err := binary()
	require.NoError(t, err)
	t.Setenv(binaryVariable, path) // so that the child does not build it again
	if !fake.Rerun(t, fake.Options{Devices: fake.NoDevices}) {
		return
	}
	h, stall := newSerialHost(t), make(stalledLog)
	var w *embedding.Worker
	started := background(t, func() (err error) { // it stalls in the warning that there is no GPU
		w, err = embedding.Start(embedding.Config{Name: "a", Dir: h.dir, Arena: mib, Log: slog.New(stall)})
		return err
	})
	missing := []string{"arena_mapped", "device_ready", "transport_bound", "inbox_open"}
	eventually(t, "the boot stalls", func() (bool, any) {
		var status client.Status
		out, _ := h.command("status --worker a --json").Output()
		_ = json.Unmarshal(out, &status)
		return status.State == "booting" && strings.Join(status.Missing, " ") == strings.Join(missing, " "), string(out)
	})
	require.Contains(t, h.run("status --worker a"), "device_ready")
	_, err = client.Dialer{Dir: h.dir}.Dial(soon(t), "a")
	require.ErrorIs(t, err, client.ErrUnavailable)
	require.ErrorContains(t, err, strings.Join(missing, ", "))

	require.NoError(t, os.Symlink("a.sock", filepath.Join(h.dir, "b.sock")))
	_, err = client.Dialer{Dir: h.dir}.Dial(soon(t), "b")
	require.ErrorIs(t, err, wire.WrongWorker)

	close(stall)
	c, err := client.Dialer{Dir: h.dir, Wait: waitLimit}.Dial(soon(t), "a")
	require.NoError(t, err)
	require.NoError(t, started())
	require.Equal(t, "available", w.Status().State)
	require.NoError(t, c.Close())
	require.NoError(t, w.Close())
}

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestWrongUsageExitsWithTwo(t *testing.T) {
	h := newHost(t)
	h.write("in", numberedFile(t, 1, 8))
	for line, complaint := range map[string]string{
		"frobnicate":                                       "unknown command",
		"worker":                                           "name",
		"worker --name a --device tpu":                     "cuda:N",
		"worker --name a --arena lots":                     "lots",
		"worker --name a --arena 0":                        "more than zero",
		"worker --name a --spill-after 1s":                 "needs --spill",
		"put --worker a --to a/x":                          "1 arg",
		"put in --worker a":                                "[to key cache]",
		"put in --worker a --to /x":                        "worker name is empty",
		"put in --worker a --to a/x --key k":               "[to key]",
		"put in --worker a --key=":                         "empty",
		"put in --worker a --to a/x --ttl=-1s":             "duration",
		"put in --worker a --to a/x --metadata x":          "NAME=VALUE",
		"put missing --worker ../a --to a/x":               `"../a"`,
		"get --worker a --channel x":                       "output",
		"get --worker a --channel x --output=":             "empty",
		"get --worker a -o out":                            "[channel key cache]",
		"get --worker a --key a/ -o out":                   "empty",
		"get --worker a --channel x --tensor t -o out":     "tensor",
		"get --worker a --channel x --timeout soon -o out": "duration",
		"purge /x":                   "worker name is empty",
		"drop":                       "1 arg",
		"status --worker a --shouty": "unknown flag",
	} {
		p := h.start(line).exits(2)
		p.complains(complaint, "--help")
		assert.Empty(t, p.stdout.String(), line)
	}
	assert.Equal(t, []string{"in"}, list(t, h.folder))
}

func TestFailuresExitWithOneAndNameTheCause(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	h.write("in", numberedFile(t, 1, 8))
	h.write("large", numberedFile(t, 1, 9*mib))
	causes := map[string]string{
		"status --worker nobody":                             `no worker "nobody"`,
		"purge nobody/x --timeout 1s":                        `no worker "nobody"`,
		"put in --worker a --to nobody/x --timeout 1s":       `no worker "nobody"`,
		"get --worker a --key nobody/k -o out --timeout 2s":  `no worker "nobody"`,
		"get --worker a --channel x -o out --timeout 1s":     "timed out after 1s: no pass came to channel a/x",
		"get --worker a --key a/k -o out":                    `no key "k"`,
		"get --worker a --channel x -o nowhere/out":          "no such file",
		"get --worker a --channel x -o .":                    "is a directory",
		"drop a/k":                                           `no key "k"`,
		"put large --worker a --to a/x":                      "--arena",
		"worker --name b --device cuda:999":                  "cuda:999",
		"worker --name c --device cpu --spill nowhere/spill": "nowhere/spill",
	}
	running := make(map[string]*process)
	for line := range causes {
		running[line] = h.start(line)
	}
	for line, p := range running {
		p.exits(1).complains(causes[line])
		assert.Empty(t, p.stdout.String(), line)
	}
	assert.Equal(t, []string{"in", "large"}, list(t, h.folder))
	awaitEmpty(a)
}

func TestBadFilesAreRefusedByName(t *testing.T) {
	h := newHost(t)
	a, good := h.worker("a"), numberedFile(t, 1, 100)
	for cause, file := range map[string][]byte{
		"empty":     nil,
		"truncated": good[:len(good)-1],
		"pickle":    []byte("\x80\x04\x95\x05\x00\x00\x00\x00\x00\x00\x00]\x94K\x01a."),
		"Git LFS":   []byte("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"),
		"strings":   npy("{'descr': '|S2', 'fortran_order': False, 'shape': (1,), }", 0, 1),
		"overflow":  npy("{'descr': '<i8', 'fortran_order': False, 'shape': (4611686018427387904, 4), }"),
	} {
		h.write("in", file)
		h.start("put in --worker a --to a/x").exits(1).complains(cause)
	}
	h.start("put missing --worker a --to a/x").exits(1).complains("missing", "no such file")
	assert.Zero(t, a.status().PassesStaged)
}

func TestPutFansOutAndSaysWhereThePassWent(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	h.write("in", numberedFile(t, 1, kib))
	put := h.start("put in --worker a --to a/x --to nobody/x --to b/y --metadata request=a=b --metadata number=1").exits(1)
	put.complains("nobody/x", "1 of 3")
	assert.Equal(t, "sent 1 tensor (1.0 KiB) to a/x\nsent 1 tensor (1.0 KiB) to b/y\n", put.stdout.String())
	assert.EqualValues(t, kib, a.status().Arena.UsedBytes)
	consume(t, a.dial("reader"), "x", 1)
	assert.Equal(t, map[string]string{"number": "1", "request": "a=b"}, receive(t, b.dial("reader"), "y", 1).Metadata())
}

func TestPutCanWaitForTheOutcome(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	c := a.dial("reader")
	h.write("in", numberedFile(t, 1, 8))
	const line = "put in --worker a --to a/x --wait"

	put := h.start(line + " --timeout 0")
	p := receive(t, c, "x", 1)
	put.keepsRunning()
	require.NoError(t, p.Close())
	put.exits(0)

	put = h.start(line)
	require.NoError(t, receive(t, c, "x", 1).Fail("wrong \x1b[2Jshape"))
	put.exits(1).complains(`wrong \x1b[2Jshape`)

	h.start(line + " --ttl 20ms").exits(1).complains("ttl of 20ms")

	put = h.start(line)
	a.awaitChannel("x", 1, 0)
	assert.Equal(t, "purged 1 pass from a/x\n", h.run("purge a/x"))
	put.exits(1).complains("purged")

	h.start(line+" --timeout 1s").exits(1).complains("timed out after 1s", "has not been finished")
	consume(t, c, "x", 1)
}

func TestPutGivesUpOnAFullArena(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	h.write("in", numberedFile(t, 1, 5*mib))
	h.run("put in --worker a --key hog")
	h.start("put in --worker a --to a/x --timeout 1s").exits(1).complains("timed out after 1s", "key hog has held 5.0 MiB")

	put := h.start("put in --worker a --to a/x")
	a.awaitWaitingSends(1)
	put.signal(syscall.SIGINT)
	put.exits(1).complains("interrupted")
	h.run("drop a/hog")
	awaitEmpty(a)
}

func TestKeysByTheCommandLine(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	m := message("", 1, 10, 20, 30)
	h.write("in", numberedFile(t, 1, 10, 20, 30))
	early := h.start("get --worker b --key a/k --wait -o early")
	early.keepsRunning()
	assert.Equal(t, "sent 3 tensors (60 B) to a/k\n", h.run("put in --worker a --key k"))
	early.exits(0)
	assert.Equal(t, h.read("in"), h.read("early"))

	assert.Equal(t, "wrote 2 tensors (40 B) to some\n", h.run("get --worker b --key a/k --tensor t2 --tensor t0 -o some"))
	assert.Equal(t, safetensors(t, m.Metadata, m.Tensors[0], m.Tensors[2]), h.read("some"))
	h.start("get --worker a --key a/k --tensor t9 -o none").exits(1).complains(`no tensor "t9"`)
	h.start("get --worker a --key a/k --tensor t1 -o one.npy").exits(0).complains("metadata")

	assert.Equal(t, "dropped a/k\n", h.run("drop a/k"))
	h.run("put in --worker a --key brief --ttl 20ms")
	awaitEmpty(a, b)
}

func TestStatusShowsWhatTheWorkerHas(t *testing.T) {
	h := newHost(t)
	a := h.worker("a", "--arena", "16m", "--segment", "4MiB")
	c := a.dial("writer")
	send(t, c, message("a/inbox", 1, mib, mib), keyed("cache", 2, mib))
	require.NoError(t, c.Close())
	a.await("has one client, and has grown ahead", func(s *client.Status) bool { return s.Clients == 1 && s.Arena.Segments == 2 })

	var status any
	require.NoError(t, json.Unmarshal([]byte(h.run("status --worker a --json")), &status))
	for path, want := range map[string]any{
		"name": "a", "pid": a.pid(), "state": "available", "device.kind": "cpu",
		"tensors": 3, "passes_staged": 2, "device_syncs": nil,
		"holders.name": "channel inbox", "holders.bytes": 2 * mib, "holders.age_seconds": nil,
		"channels.depth": 1, "channels.bytes": 2 * mib, "channels.consumers": 0, "channels.oldest_age_seconds": nil,
		"arena.limit_bytes": 16 * mib, "arena.capacity_bytes": 8 * mib, "arena.used_bytes": 3 * mib,
		"arena.lent_bytes": 0, "arena.largest_free_bytes": 4 * mib, "arena.spilled_bytes": 0,
	} {
		value := status
		for name := range strings.SplitSeq(path, ".") {
			if items, ok := value.([]any); ok {
				value = items[0]
			}
			value = value.(map[string]any)[name]
		}
		assert.NotNil(t, value, path)
		if want != nil {
			assert.EqualValues(t, want, value, path)
		}
	}
	text := h.run("status --worker a")
	for _, line := range []string{fmt.Sprintf(`worker +a, pid %d, available`, a.pid()), `3.0 MiB used`, `inbox +1 +2.0 MiB`, `key cache +1 +1.0 MiB`} {
		assert.Regexp(t, line, text)
	}
}

func TestCommandsGiveUpOnAStoppedWorker(t *testing.T) {
	h := newHost(t)
	h.worker("a").pause()
	h.write("in", numberedFile(t, 1, 8))
	for _, line := range []string{"status --worker a", "purge a/x", "drop a/k", "put in --worker a --key k", "get --worker a --channel x -o out"} {
		h.start(line+" --timeout 100ms").exits(1).complains("timed out after 100ms", `worker "a"`)
	}
}

func TestOneSignalEndsACommandThatWaitsOnAPipe(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	require.NoError(t, syscall.Mkfifo(h.path("pipe"), 0o600))
	pipe, err := os.OpenFile(h.path("pipe"), os.O_RDWR, 0)
	require.NoError(t, err)
	defer func() { _ = pipe.Close() }()

	put := h.start("put pipe --worker a --to a/x")
	_, err = pipe.Write(numberedFile(t, 1, 2*mib)[:mib]) // it returns once put is reading
	require.NoError(t, err)
	put.signal(syscall.SIGTERM)
	put.exits(1).complains("interrupted")

	send(t, a.dial("writer"), message("a/x", 1, 2*mib))
	get := h.start("get --worker a --channel x -o pipe")
	a.awaitChannel("x", 0, 1)
	get.keepsRunning()
	get.signal(syscall.SIGTERM)
	get.exits(1).complains("interrupted", "back in a/x")
	assert.False(t, receive(t, a.dial("reader"), "x", 1).Redelivered())
}

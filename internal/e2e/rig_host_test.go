package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// host is one test's runtime directory, and a working directory for its files.
type host struct {
	t           *testing.T
	binary      string
	dir, folder string
	namespace   string   // of the network, if it has its own
	wrapper     []string // a command through which its programs are run
}

// newHost also makes the test parallel.
func newHost(t *testing.T) *host {
	t.Parallel()
	return newSerialHost(t)
}

func newSerialHost(t *testing.T) *host {
	path, err := binary()
	require.NoError(t, err)
	return &host{t: t, binary: path, dir: t.TempDir(), folder: t.TempDir()}
}

func (h *host) path(name string) string { return filepath.Join(h.folder, name) }

func (h *host) write(name string, content []byte) {
	h.t.Helper()
	require.NoError(h.t, os.WriteFile(h.path(name), content, 0o644))
}

func (h *host) read(name string) []byte {
	h.t.Helper()
	content, err := os.ReadFile(h.path(name))
	require.NoError(h.t, err)
	return content
}

func list(t *testing.T, dir string) (names []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func (h *host) program(path string, args ...string) *exec.Cmd {
	if len(h.wrapper) > 0 {
		path, args = h.wrapper[0], slices.Concat(h.wrapper[1:], []string{path}, args)
	}
	if h.namespace != "" {
		path, args = "ip", append([]string{"netns", "exec", h.namespace, path}, args...)
	}
	cmd := exec.Command(path, args...)
	cmd.Dir = h.folder
	cmd.Env = append(os.Environ(), "TENSORFERRY_DIR="+h.dir, "GORACE=atexit_sleep_ms=0")
	return cmd
}

// command takes the arguments of line, split at spaces, and then more.
func (h *host) command(line string, more ...string) *exec.Cmd {
	return h.program(h.binary, append(strings.Fields(line), more...)...)
}

func (h *host) start(line string, more ...string) *process {
	h.t.Helper()
	return launch(h.t, h.command(line, more...))
}

// run runs a command that must succeed, and returns its standard output.
func (h *host) run(line string, more ...string) string {
	h.t.Helper()
	return h.start(line, more...).exits(0).stdout.String()
}

// within returns a context that ends after d, or with the test.
func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func soon(t *testing.T) context.Context { return within(t, waitLimit) }

// worker is a worker process.
type worker struct {
	*process
	host     *host
	name     string
	observer *client.Client
}

// worker starts a worker, with an arena of one 8 MiB segment unless the flags
// say otherwise, and waits until it serves.
func (h *host) worker(name string, flags ...string) *worker {
	h.t.Helper()
	w := h.startWorker(name, flags...)
	w.status()
	return w
}

func (h *host) startWorker(name string, flags ...string) *worker {
	h.t.Helper()
	return &worker{process: h.start("worker --device cpu --arena 8MiB --name "+name, flags...), host: h, name: name}
}

// onBothPaths runs a test with the consumer's worker being the producer's, and
// again with it being a peer. The producer's is named a, and gets the flags.
func onBothPaths(t *testing.T, test func(t *testing.T, from, to *worker), flags ...string) {
	t.Parallel()
	t.Run("one worker", func(t *testing.T) {
		a := newHost(t).worker("a", flags...)
		test(t, a, a)
		awaitEmpty(a)
	})
	t.Run("through a peer", func(t *testing.T) {
		h := newHost(t)
		a, b := h.worker("a", flags...), h.worker("b")
		test(t, a, b)
		awaitEmpty(a, b)
	})
}

// onEveryPath is onBothPaths, and again with the two workers on different hosts.
func onEveryPath(t *testing.T, test func(t *testing.T, from, to *worker), flags ...string) {
	onBothPaths(t, test, flags...)
	t.Run("across hosts", func(t *testing.T) {
		p := newPool(newHost(t), anyPort, "")
		a, b := p.join("a", flags...), p.join("b")
		test(t, a, b)
		awaitEmpty(a, b)
	})
}

func (w *worker) at(name string) string { return w.name + "/" + name }

// dial connects a client, which is closed with the test.
func (w *worker) dial(name string) *client.Client {
	w.t.Helper()
	c, err := client.Dialer{Dir: w.host.dir, Name: name, Wait: waitLimit}.Dial(soon(w.t), w.name)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { _ = c.Close() })
	_, err = c.Status(soon(w.t)) // from now on, status counts it
	require.NoError(w.t, err)
	return c
}

func (w *worker) status() *client.Status {
	w.t.Helper()
	if w.observer == nil {
		w.observer = w.dial("observer")
	}
	status, err := w.observer.Status(soon(w.t))
	require.NoError(w.t, err)
	return status
}

func (w *worker) await(what string, check func(*client.Status) bool) {
	w.t.Helper()
	eventually(w.t, "worker "+w.name+" "+what, func() (bool, any) {
		status := w.status()
		return check(status), status
	})
}

func (w *worker) awaitUsed(bytes int64) {
	w.t.Helper()
	w.await(fmt.Sprintf("uses %d bytes", bytes), func(s *client.Status) bool { return s.Arena.UsedBytes == bytes })
}

// staysAt checks that the used bytes reach a figure, and do not leave it.
func (w *worker) staysAt(bytes int64) {
	w.t.Helper()
	w.awaitUsed(bytes)
	time.Sleep(moment)
	require.Equal(w.t, bytes, w.status().Arena.UsedBytes)
}

func (w *worker) awaitWaitingSends(count int) {
	w.t.Helper()
	w.await(fmt.Sprintf("has %d waiting sends", count), func(s *client.Status) bool { return s.WaitingSends == count })
}

func (w *worker) awaitChannel(name string, depth, consumers int) {
	w.t.Helper()
	w.await(fmt.Sprintf("has %d passes and %d consumers on %s", depth, consumers, name), func(s *client.Status) bool {
		return slices.ContainsFunc(s.Channels, func(c client.ChannelStatus) bool {
			return c.Name == name && c.Depth == depth && c.Consumers == consumers
		})
	})
}

// awaitHeld waits until the holders whose names start so have that many bytes.
func (w *worker) awaitHeld(holder string, bytes int64) {
	w.t.Helper()
	w.await(fmt.Sprintf("shows %d bytes held by %q", bytes, holder), func(s *client.Status) bool {
		var held int64
		for _, h := range s.Holders {
			if strings.HasPrefix(h.Name, holder) {
				held += h.Bytes
			}
		}
		return held == bytes
	})
}

// awaitEmpty waits until the workers keep nothing for anyone.
func awaitEmpty(workers ...*worker) {
	for _, w := range workers {
		w.t.Helper()
		w.await("is empty", func(s *client.Status) bool {
			return s.Arena.UsedBytes == 0 && s.Arena.SpilledBytes == 0 && s.Tensors == 0 && s.WaitingSends == 0 &&
				len(s.Holders) == 0 && len(s.Channels) == 0 && len(s.Keys) == 0
		})
	}
}

// churn overwrites all of the arena that is free, so that a view whose hold
// has gone too early changes.
func (w *worker) churn() {
	w.t.Helper()
	c := w.dial("churn")
	for c.TrySend(soon(w.t), message(w.at("churn"), 0xC0FFEE, 256*kib)) == nil {
	}
	_, err := c.Purge(soon(w.t), w.at("churn"))
	require.NoError(w.t, err)
	require.NoError(w.t, c.Close())
}

package e2e

import (
	bin "encoding/binary"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// under returns the same host, with its programs run through a command.
func (h *host) under(program string, args ...string) *host {
	wrapped := *h
	wrapped.wrapper = append([]string{need(h.t, program)}, args...)
	return &wrapped
}

// unshared is under, for new namespaces. It skips the test where this user can make none.
func (h *host) unshared(args ...string) *host {
	wrapped := h.under("unshare", append([]string{"--map-root-user"}, args...)...)
	if output, err := wrapped.program("true").CombinedOutput(); err != nil {
		h.t.Skipf("this user cannot make namespaces: %s", output)
	}
	return wrapped
}

// cappedHost is plainHost, but its programs die if they take more than 2 GiB of
// private memory. Threads' stacks count in full, so they are made small.
func cappedHost(t *testing.T) *host {
	return plainHost(t).under("prlimit", "--data=2147483648", "--stack=1048576")
}

// errorsOnly are the flags of a worker that is meant to drop a client.
var errorsOnly = []string{"--log-level", "error"}

var peakLine = regexp.MustCompile(`VmHWM:\s+(\d+) kB`)

func (p *process) peakBytes() int64 {
	p.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.pid()))
	require.NoError(p.t, err)
	peak, _ := strconv.ParseInt(string(peakLine.FindSubmatch(status)[1]), 10, 64)
	return peak * kib
}

// stillServes checks that a new client is served.
func (w *worker) stillServes() {
	w.t.Helper()
	c := w.dial("bystander")
	send(w.t, c, message(w.at("alive"), 7, 64*kib))
	consume(w.t, c, "alive", 7)
	require.NoError(w.t, c.Close())
	w.t.Logf("worker %s has taken up to %d MiB", w.name, w.peakBytes()/mib)
}

// refusedBy checks that an error is that of a limit, and has the text.
func refusedBy(t *testing.T, err error, text string) {
	t.Helper()
	require.ErrorContains(t, err, text)
	require.ErrorIs(t, err, client.ErrTooLarge)
}

// needFiles skips a test that would open more files than a process may.
func needFiles(t *testing.T, count uint64) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	if limit.Cur < count {
		t.Skipf("the limit on open files is %d, below %d", limit.Cur, count)
	}
}

// bare is a connection that checks nothing of what it sends.
type bare struct {
	*sock.Conn
	t      *testing.T
	socket net.Conn
}

// connect says nothing.
func (w *worker) connect() *bare {
	w.t.Helper()
	var socket net.Conn
	eventually(w.t, "the worker's backlog has room", func() (bool, any) {
		var err error
		socket, err = net.Dial("unix", filepath.Join(w.host.dir, w.name+".sock"))
		return err == nil, err
	})
	require.NoError(w.t, socket.SetDeadline(time.Now().Add(4*waitLimit)))
	conn, err := sock.New(socket.(*net.UnixConn))
	require.NoError(w.t, err)
	w.t.Cleanup(conn.Close)
	return &bare{conn, w.t, socket}
}

func (w *worker) greeted() *bare {
	w.t.Helper()
	b := w.connect()
	askFor[*wire.Welcome](b, &wire.Hello{Version: wire.Version, Name: "bare"})
	return b
}

// askFor sends frames, and reads up to the next of kind A.
func askFor[A wire.Frame](b *bare, frames ...wire.Frame) A {
	b.t.Helper()
	for _, f := range frames {
		b.Post(f)
	}
	for {
		frame, files, err := b.Read()
		require.NoError(b.t, err)
		sock.CloseFiles(files)
		if frame != nil {
			if answer, ok := frame.(A); ok {
				return answer
			}
		}
	}
}

func frameHeader(size int) []byte { return append(bin.LittleEndian.AppendUint32(nil, uint32(size)), 0) }

// sendEach sends count messages, in batches.
func sendEach(t *testing.T, c *client.Client, count int, place func(i int) client.Message) {
	t.Helper()
	var batch []client.Message
	for i := range count {
		batch = append(batch, place(i))
		if len(batch) == 1024 || i == count-1 {
			send(t, c, batch...)
			batch = batch[:0]
		}
	}
}

func toChannel(address ...any) client.Message {
	return client.Message{To: []string{fmt.Sprint(address...)}}
}

// chainGraph has nodes n0, n1 and so on, each of which feeds the next.
func chainGraph(name string, nodes int) []byte {
	var walk, names []byte
	for i := range nodes {
		next := fmt.Sprint("n", i+1)
		if i == nodes-1 {
			next = "client"
		}
		walk, names = fmt.Appendf(walk, "    - {node: n%d, inputs: [x], outputs: {x: %s}}\n", i, next), fmt.Appendf(names, "n%d, ", i)
	}
	return fmt.Appendf(nil, "name: %s\ninputs: [x]\nwalks:\n  only:\n%splacement: [{nodes: [%s], workers: [a]}]\n", name, walk, names)
}

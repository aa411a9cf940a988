package peer

import (
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pebbe/zmq4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/arena"
	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/events"
	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const waitLimit = 20 * time.Second

// host is a core and its mesh, with one client whose frames the test reads.
type host struct {
	*Mesh
	t       *testing.T
	core    *core.Core
	session *core.Session
	frames  chan wire.Frame
	stop    func()
}

func (h *host) Queue(f wire.Frame, _ *os.File) {
	f, _, _ = new(wire.Codec).Decode(wire.Append(nil, f))
	h.frames <- f
}

func (*host) Flush() {}

type coreWorker struct{ *core.Core }

func (w coreWorker) Up(hello *wire.PeerHello, out wire.Outbox, pipe *os.File, _ *bulk.Puller) Receiver {
	return coreLink{c: w.Core, peer: w.PeerUp(hello, out, pipe, nil)}
}

type coreLink struct {
	Receiver // a link on one host opens no shipment
	c        *core.Core
	peer     *core.Peer
}

func (l coreLink) Handle(frames []wire.Received) error { return l.c.HandlePeer(l.peer, frames) }
func (l coreLink) Down(cause error)                    { l.c.PeerDown(l.peer, cause) }
func (l coreLink) Released()                           { l.c.PeerReleased(l.peer) }

func newDir(t *testing.T) *rundir.Dir {
	dir, err := rundir.Open(t.TempDir())
	require.NoError(t, err)
	t.Cleanup(dir.Close)
	return dir
}

func start(t *testing.T, dir *rundir.Dir, name string, generation uint64) *host {
	h, log := &host{t: t, frames: make(chan wire.Frame, 1<<16)}, slog.New(slog.DiscardHandler)
	claim, err := dir.Claim(name, func() bool { return true })
	require.NoError(t, err)
	c, err := core.New(core.Config{
		Events: events.New(1),
		Name:   name, Generation: generation, Arena: arena.Config{Capacity: 64 << 10}, ChannelLimit: 1 << 20, Log: log,
		Connect: func(worker string) { h.Connect(worker) }, Pin: func(*arena.Segment) {}, Unpin: func(*arena.Segment) {},
	})
	require.NoError(t, err)
	poller, err := sock.NewPoller()
	require.NoError(t, err)
	t.Cleanup(poller.Close)
	h.Mesh, err = Listen(name, generation, dir, coreWorker{c}, poller, log)
	require.NoError(t, err)
	h.core = c
	h.session = c.Open("client", h, false)

	var serving sync.WaitGroup
	serving.Go(func() {
		for raw, err := claim.Listener.AcceptUnix(); err == nil; raw, err = claim.Listener.AcceptUnix() {
			if conn, err := sock.New(raw); assert.NoError(t, err) {
				serving.Go(func() { h.serve(conn) })
			}
		}
	})
	h.stop = sync.OnceFunc(func() {
		_ = claim.Listener.Close()
		require.NoError(t, h.Close())
		serving.Wait()
		require.NoError(t, c.Close())
		claim.Release()
	})
	t.Cleanup(h.stop)
	return h
}

func (h *host) serve(conn *sock.Conn) {
	defer conn.Close()
	hello, files, err := conn.Read()
	if err == nil {
		err = h.Accept(conn, hello.(*wire.PeerHello), files)
	}
	conn.Post(&wire.Bye{Error: wire.AsError(err)})
}

func (h *host) post(f wire.Frame) { assert.NoError(h.t, h.core.Handle(h.session, f)) }

func (h *host) next() wire.Frame {
	select {
	case f := <-h.frames:
		return f
	case <-time.After(waitLimit):
		require.FailNow(h.t, "no frame came")
		return nil
	}
}

// purge makes a round trip to a peer.
func (h *host) purge(worker string) error {
	h.post(&wire.Purge{ID: 1, Address: worker + "/x"})
	return h.next().(*wire.Reply).Error.Err()
}

func (h *host) awaitPeers(names ...string) {
	require.Eventually(h.t, func() bool { return slices.Equal(names, h.core.Status().Peers) }, waitLimit, time.Millisecond)
}

// hurry waits for acknowledgements without the tick, so that closing is quick.
func hurry(hosts ...*host) {
	for _, h := range hosts {
		h.mu.Lock()
		for _, l := range h.byName {
			l.onTick()
		}
		h.mu.Unlock()
	}
}

func TestBothDialAtOnce(t *testing.T) {
	dir := newDir(t)
	for round := range uint64(30) {
		a, b := start(t, dir, "a", 2*round), start(t, dir, "b", 2*round+1)
		var both sync.WaitGroup
		both.Go(func() { a.post(&wire.Purge{ID: 1, Address: "b/x"}) })
		both.Go(func() { b.post(&wire.Purge{ID: 1, Address: "a/x"}) })
		both.Wait()
		require.NoError(t, a.next().(*wire.Reply).Error.Err())
		require.NoError(t, b.next().(*wire.Reply).Error.Err())
		require.Equal(t, []string{"b"}, a.core.Status().Peers)
		hurry(a, b)
		a.stop()
		b.stop()
	}
}

func TestNoFrameIsLostInAFlood(t *testing.T) {
	const count = 20_000
	dir := newDir(t)
	a, _ := start(t, dir, "a", 1), start(t, dir, "b", 2)
	require.NoError(t, a.purge("b"))
	for id := range uint64(count) {
		a.post(&wire.Purge{ID: id, Address: "b/x"})
	}
	for id := range uint64(count) {
		if reply := a.next().(*wire.Reply); reply.ID != id || reply.Error.Code != "" {
			t.Fatalf("reply %d is %+v", id, reply)
		}
	}
}

func TestRestartedPeerIsLinkedAgain(t *testing.T) {
	dir := newDir(t)
	a := start(t, dir, "a", 1)
	require.ErrorIs(t, a.purge("b"), wire.Unreachable)
	for generation := range uint64(3) {
		b := start(t, dir, "b", generation+2)
		require.NoError(t, a.purge("b"))
		a.post(&wire.Fetch{ID: 2, Address: "b/key", Wait: true})
		b.stop()
		require.ErrorIs(t, a.next().(*wire.Reply).Error, wire.Lost)
	}
}

// pretend greets worker a as worker b, of generation 2, on link 7.
func pretend(t *testing.T, dir *rundir.Dir, version int) (*sock.Conn, error) {
	ours, given, err := os.Pipe()
	require.NoError(t, err)
	conn, _, files, err := rundir.Greet[*wire.PeerHello](t.Context(), dir, "a", &wire.PeerHello{Version: version, Name: "b", Generation: 2, Link: 7}, given)
	t.Cleanup(func() {
		if sock.CloseFiles(append(files, ours, given)); conn != nil {
			conn.Close()
		}
	})
	return conn, err
}

// plug opens a ZeroMQ socket that is closed when the test ends.
func plug(t *testing.T, kind zmq4.Type) *zmq4.Socket {
	context, err := zmq4.NewContext()
	require.NoError(t, err)
	socket, err := context.NewSocket(kind)
	require.NoError(t, err)
	require.NoError(t, socket.SetLinger(0))
	require.NoError(t, socket.SetRcvtimeo(waitLimit))
	t.Cleanup(func() {
		require.NoError(t, socket.Close())
		require.NoError(t, context.Term())
	})
	return socket
}

func TestUnknownSendersAndEarlierLivesAreDropped(t *testing.T) {
	dir := newDir(t)
	a := start(t, dir, "a", 1)
	_, err := pretend(t, dir, wire.Version)
	require.NoError(t, err)
	dealer := plug(t, zmq4.DEALER)
	require.NoError(t, dealer.Connect(dir.Endpoint("a")))
	ship := func(channel string, link, from, to, seq uint64) []byte {
		return wire.Append(wire.Append(nil, &wire.Envelope{Link: link, From: from, To: to, Seq: seq}), &wire.Ship{Channel: channel, Pass: wire.Delivery{ID: seq}})
	}
	for _, message := range [][]byte{
		{}, []byte("garbage"), wire.Append(nil, &wire.Ship{Channel: "no envelope"}),
		ship("another link", 8, 2, 1, 1), ship("from another life", 7, 3, 1, 1), ship("to another life", 7, 2, 3, 1),
		ship("after a gap", 7, 2, 1, 2), ship("first", 7, 2, 1, 1), ship("repeated", 7, 2, 1, 1), ship("second", 7, 2, 1, 2),
	} {
		_, err := dealer.SendBytes(message, 0)
		require.NoError(t, err)
	}
	require.Eventually(t, func() bool { return len(a.core.Status().Channels) >= 2 }, waitLimit, time.Millisecond)
	channels := a.core.Status().Channels
	require.Equal(t, []string{"first", "second"}, []string{channels[0].Name, channels[len(channels)-1].Name})
}

func TestUnacknowledgedMessageIsRepeated(t *testing.T) {
	dir := newDir(t)
	a, router := start(t, dir, "a", 1), plug(t, zmq4.ROUTER)
	require.NoError(t, router.Bind(dir.Endpoint("b")))
	_, err := pretend(t, dir, wire.Version)
	require.NoError(t, err)
	a.awaitPeers("b")
	a.post(&wire.Purge{ID: 1, Address: "b/x"})
	first, err := router.RecvMessageBytes(0)
	require.NoError(t, err)
	again, err := router.RecvMessageBytes(0)
	require.NoError(t, err)
	require.Equal(t, first, again)
}

func TestEndpointThatZeroMQGivesUpOnEndsTheLink(t *testing.T) {
	dir := newDir(t)
	a := start(t, dir, "a", 1)
	listener, err := net.Listen("unix", strings.TrimPrefix(dir.Endpoint("b"), "ipc://"))
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	_, err = pretend(t, dir, wire.Version)
	require.NoError(t, err)
	conn, err := listener.Accept()
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	// ZeroMQ gives up only on a connection that it has finished setting up.
	a.awaitPeers("b")
	a.post(&wire.Purge{ID: 1, Address: "b/x"})
	a.mu.Lock()
	l := a.byName["b"]
	a.mu.Unlock()
	require.Eventually(t, func() bool {
		l.outMu.Lock()
		defer l.outMu.Unlock()
		return l.window.sealed > 0
	}, waitLimit, time.Millisecond)

	// A ZMTP 3 greeting with a mechanism that the worker does not use.
	greeting := make([]byte, 64)
	copy(greeting, "\xff\x00\x00\x00\x00\x00\x00\x00\x01\x7f\x03\x00PLAIN")
	_, err = conn.Write(greeting)
	require.NoError(t, err)
	require.ErrorIs(t, a.next().(*wire.Reply).Error, wire.Lost)
}

func TestSegmentWithoutItsFileEndsTheLink(t *testing.T) {
	dir := newDir(t)
	a := start(t, dir, "a", 1)
	conn, err := pretend(t, dir, wire.Version)
	require.NoError(t, err)
	a.awaitPeers("b")
	conn.Post(&wire.Segment{ID: 1})
	a.awaitPeers()
	_, _, err = conn.Read()
	require.Equal(t, io.EOF, err)
}

func TestTooOldPeerIsToldBothVersions(t *testing.T) {
	dir := newDir(t)
	start(t, dir, "a", 1)
	_, err := pretend(t, dir, wire.MinVersion-1)
	require.ErrorIs(t, err, wire.Invalid)
	require.ErrorContains(t, err, fmt.Sprintf(`(protocol version %d), and worker "a" runs %v`, wire.MinVersion-1, wire.ThisBuild))
}

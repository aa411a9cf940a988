package e2e

import (
	"context"
	bin "encoding/binary"
	"encoding/json"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/pebbe/zmq4"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// otherClients holds a view on b of a pass from a. The function that it returns
// checks that the view is as it was, and that the same clients can pass another.
func otherClients(a, b *worker) (checkServed func(), leave func()) {
	t, producer, consumer := a.t, a.dial("producer"), b.dial("consumer")
	send(t, producer, message(b.at("inbox"), 1, 64*kib))
	held := receive(t, consumer, "inbox", 1)
	return func() {
			t.Helper()
			send(t, producer, message(b.at("inbox"), 2, 64*kib))
			consume(t, consumer, "inbox", 2)
			require.NoError(t, verify(held))
		}, func() {
			require.NoError(t, held.Close())
			awaitEmpty(a, b)
		}
}

// framed puts a header before a frame's body.
func framed(body []byte) []byte {
	return slices.Concat(bin.LittleEndian.AppendUint32(nil, uint32(len(body))), []byte{0}, body)
}

func TestAClientThatSendsNonsenseIsDroppedAndOthersCarryOn(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a", "--log-level=error"), h.worker("b") // the rig fails a worker that warns of a dropped client
	checkServed, leave := otherClients(a, b)
	reserve := &wire.Reserve{ID: 1}
	reserve.Table.AddName("t")
	reserve.Table.AddSpec(tensor.U8, []int64{mib}, 0)
	for cause, nonsense := range map[string][]byte{
		"limit":                       {0xFF, 0xFF, 0xFF, 0xFF, 0},
		"malformed":                   framed([]byte("GET / HTTP/1.1")),
		"longer than its frame":       framed([]byte{0x93, 12, 2, 0xDD, 0xFF, 0xFF, 0xFF, 0xFF}),
		"may not send a Ship":         framed(wire.Append(nil, &wire.Ship{Channel: "inbox"})),
		"send id 1 is in use":         framed(wire.Append(nil, reserve)),
		"may not send a DoubtWeights": framed(wire.Append(nil, &wire.DoubtWeights{})),
	} {
		raw, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: filepath.Join(h.dir, "a.sock")})
		require.NoError(t, err)
		conn, err := sock.New(raw)
		require.NoError(t, err)
		context.AfterFunc(soon(t), conn.Close)
		conn.Post(&wire.Hello{Version: wire.Version, Name: "garbler"})
		conn.Post(reserve)
		a.awaitHeld("client garbler", mib)
		_, err = raw.Write(nonsense)
		require.NoError(t, err)

		bye, ok := lastFrame(t, conn).(*wire.Bye)
		require.True(t, ok, cause)
		require.ErrorContains(t, bye.Error, cause)
		checkServed()
		conn.Close()
		a.awaitHeld("client garbler", 0)
	}
	leave()
}

// lastFrame reads until the worker ends the connection.
func lastFrame(t *testing.T, conn *sock.Conn) (last wire.Frame) {
	for {
		frame, files, err := conn.Read()
		sock.CloseFiles(files)
		if err != nil {
			require.Equal(t, io.EOF, err)
			return last
		}
		last = frame
	}
}

func TestAPeerThatSendsNonsenseIsDroppedAndOthersCarryOn(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	checkServed, leave := otherClients(a, b)
	dir, err := rundir.Open(h.dir)
	require.NoError(t, err)
	defer dir.Close()
	zmq, err := zmq4.NewContext()
	require.NoError(t, err)
	defer func() { _ = zmq.Term() }()
	dealer, err := zmq.NewSocket(zmq4.DEALER)
	require.NoError(t, err)
	defer func() { _, _ = dealer.SetLinger(0), dealer.Close() }()
	require.NoError(t, dealer.Connect(dir.Endpoint("a")))

	astray := &wire.Ship{Channel: "inbox", Pass: wire.Delivery{ID: 1, Places: wire.Places{}.Resize(1)}}
	astray.Pass.Table.AddName("t")
	astray.Pass.Table.AddSpec(tensor.U8, []int64{mib}, 0)
	astray.Pass.Places.Set(0, 99, 0)
	link := uint64(0)
	for cause, nonsense := range map[string][]byte{
		"malformed":           []byte("GET / HTTP/1.1"),
		"may not send a Send": wire.Append(nil, &wire.Send{ID: 1}),
		"segment":             wire.Append(nil, astray),
		"not a SHA-256":       wire.Append(nil, &wire.SeekWeights{Hash: "?"}),
	} {
		link++
		ours, given, err := os.Pipe()
		require.NoError(t, err)
		conn, hello, pipes, err := rundir.Greet[*wire.PeerHello](soon(t), dir, "a", &wire.PeerHello{Version: wire.Version, Name: "x", Generation: 1, Link: link}, given)
		require.NoError(t, err)
		context.AfterFunc(soon(t), conn.Close)
		receipt := a.dial("sender").Start(soon(t), message("x/inbox", 3, mib))
		a.awaitHeld("worker x", mib)

		envelope := &wire.Envelope{Version: wire.Version, Link: link, From: 1, To: hello.Generation, Seq: 1}
		_, err = dealer.SendBytes(append(wire.Append(nil, envelope), nonsense...), 0)
		require.NoError(t, err)
		lastFrame(t, conn)
		require.ErrorContains(t, receipt.Done(soon(t)), cause)
		checkServed()
		conn.Close()
		sock.CloseFiles(append(pipes, ours, given))
		a.awaitHeld("orphans of x", 0)
	}
	require.Equal(t, []string{"b"}, a.status().Peers)
	leave()
}

func TestNonsenseFromAnotherHostEndsOnlyItsOwnConnection(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b, c := p.join("a", "--peer-timeout", "1h"), p.join("b"), p.join("c")
	a.await("knows the others", func(s *client.Status) bool { return len(s.Pool.Members) == 3 })
	checkServed, leave := otherClients(a, b)
	address, nonsense := a.status().Pool.Address, pattern(7, "nonsense", 4*kib)
	endsAfter := func(conn net.Conn, data []byte) {
		t.Helper()
		require.NoError(t, conn.SetDeadline(time.Now().Add(waitLimit)))
		_, _ = conn.Write(data) // it may be reset before it has all been written
		_, err := io.Copy(io.Discard, conn)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
		_ = conn.Close()
		checkServed()
	}
	for _, port := range []string{address, p.address} {
		conn, err := net.Dial("tcp", port)
		require.NoError(t, err)
		endsAfter(conn, append([]byte("GET / HTTP/1.1\r\n\r\n"), nonsense...))
	}

	// The test plays the member c.
	link := secure(t, c.credential().Key, address, "tensorferry-link")
	require.NoError(t, json.NewEncoder(link).Encode(map[string]any{"Hello": wire.PeerHello{Version: wire.Version, Name: "c", Generation: 1, Link: 77}}))
	a.await("has the link", func(s *client.Status) bool { return len(s.Peers) == 2 })
	endsAfter(link, append(nonsense, '\n'))
	a.await("has only its link to b", func(s *client.Status) bool { return slices.Equal(s.Peers, []string{"b"}) })
	p.awaitWorkers("a=available", "b=available", "c=available")
	leave()
}

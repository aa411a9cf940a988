package e2e

import (
	"bytes"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestConnectionsAreLimitedAndSilentOnesKeepNobodyOut(t *testing.T) {
	needFiles(t, 16_000)
	h := cappedHost(t)
	a := h.worker("a")
	var clients, silent []*bare
	for range 4095 { // and the observer
		clients = append(clients, a.greeted())
	}
	_, err := client.Dialer{Dir: h.dir}.Dial(soon(t), "a")
	refusedBy(t, err, `worker "a" has 4096 clients, which is the limit`)
	require.Contains(t, h.run("status --worker a --json"), "4096", "an operator still gets in")
	clients[0].Close()
	a.await("has room", func(s *client.Status) bool { return s.Clients == 4095 })

	for range 4097 {
		silent = append(silent, a.connect())
	}
	refusedBy(t, askFor[*wire.Bye](silent[0]).Error, "4096 connections have yet to greet, which is the limit")
	a.stillServes()
	last := silent[4096]
	require.ErrorContains(t, askFor[*wire.Bye](last).Error, "no greeting came within the limit of 10s")
	_, _, err = last.Read()
	require.Equal(t, io.EOF, err)
}

func TestClientsThatStopInMidFrameShareAFixedRoom(t *testing.T) {
	a := cappedHost(t).worker("a", errorsOnly...)
	most := slices.Concat(frameHeader(64*mib), make([]byte, 63*mib))
	var stalled []*bare
	var all sync.WaitGroup
	defer all.Wait()
	byes := make(chan error, 40)
	for range cap(byes) {
		b := a.greeted()
		defer b.Close()
		stalled = append(stalled, b)
		all.Go(func() { _, _ = b.socket.Write(most) })
		all.Go(func() {
			if frame, _, err := b.Read(); err == nil {
				byes <- frame.(*wire.Bye).Error
			}
		})
	}
	a.stillServes()
	refusedBy(t, background(t, func() error { return <-byes })(), "a frame of 64 MiB stopped for more than the limit of 5s")
	require.Less(t, a.peakBytes(), int64(1024*mib), "2.5 GiB were offered")
	for _, b := range stalled {
		b.Close()
	}

	// More than the room takes at once, from clients that mean it.
	padded := slices.Concat([]byte{0x93, 11, 1, 0xC6, 2, 0, 0, 0}, make([]byte, 32*mib)) // an Inspect
	padded = slices.Concat(frameHeader(len(padded)), padded)
	var honest []*bare
	for range 10 {
		b := a.greeted()
		honest = append(honest, b)
		all.Go(func() { _, _ = b.socket.Write(padded) })
	}
	for _, b := range honest {
		require.NoError(t, askFor[*wire.Reply](b).Error.Err())
	}
}

func TestClientsThatNeverReadTakeBoundedMemoryAndLoseNoPass(t *testing.T) {
	a := cappedHost(t).worker("a")
	c := a.dial("writer")
	nonReaders := []*bare{a.greeted()}
	nonReaders[0].Post(&wire.Recv{ID: 1, Channel: "x"})
	a.awaitChannel("x", 0, 1)
	send(t, c, message("a/x", 1, kib))

	// Together they ask for 80 GiB, and all the answers fall due at once.
	for range 20 {
		b := a.greeted()
		for i := range uint64(1000) {
			b.Queue(&wire.Fetch{ID: i + 1, Address: "a/k", Wait: true}, nil)
		}
		askFor[*wire.Reply](b, &wire.Inspect{})
		nonReaders = append(nonReaders, b)
	}
	send(t, c, withMetadata(client.Message{Key: "k"}, 4*mib))
	_, err := c.Fetch(soon(t), "a/k")
	refusedBy(t, err, "above the limit of 256 MiB")
	a.stillServes()
	refusedBy(t, askFor[*wire.Reply](nonReaders[1]).Error, "above the limit of 128 MiB")

	for _, b := range nonReaders {
		b.Close()
	}
	p := receive(t, c, "x", 1)
	require.True(t, p.Redelivered())
	a.await("has seen them go", func(s *client.Status) bool { return s.Clients == 2 })
	fetch(t, c, "a/k", 0)
}

func TestStrangersOnEveryPortAreBounded(t *testing.T) {
	needFiles(t, 16_000)
	p := newPool(cappedHost(t), anyPort, "")
	a, b := p.member("a", p.token(""), "--http", "127.0.0.1:0"), p.join("b")
	web := a.status().HTTP
	port := p.status().Workers[0].Address
	connect := func(address string) net.Conn {
		conn, err := net.Dial("tcp", address)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		require.NoError(t, conn.SetDeadline(time.Now().Add(waitLimit)))
		return conn
	}
	for _, c := range []struct {
		address string
		server  *process
		limit   int
	}{{p.address, p.coordinator, 2048}, {port, a.process, 2048}, {web, a.process, 256}} {
		before := len(openFiles(c.server.pid()))
		var conns []net.Conn
		for range c.limit + 200 {
			conns = append(conns, connect(c.address))
		}
		// They are accepted in order, so all have been once a later one is turned away.
		last := connect(c.address)
		_, _ = io.WriteString(last, "nonsense\r\n\r\n")
		_, err := io.ReadAll(last)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
		open := len(openFiles(c.server.pid())) - before
		require.Less(t, open, c.limit+50, "connections open at %s", c.address)
		for _, conn := range conns {
			_ = conn.Close()
		}
	}

	// ZeroMQ's greeting, and then a command of 63 MiB in place of a key.
	greeting := make([]byte, 64)
	copy(greeting, "\xFF\x00\x00\x00\x00\x00\x00\x00\x01\x7F\x03\x00CURVE")
	flood := slices.Concat(greeting, []byte{6, 0, 0, 0, 0, 4, 0, 0, 0}, bytes.Repeat([]byte{1}, 63*mib))
	before := a.peakBytes()
	var all sync.WaitGroup
	for range 40 {
		conn := connect(port)
		require.NoError(t, conn.SetDeadline(time.Now().Add(time.Second)))
		all.Go(func() { _, _ = conn.Write(flood) })
	}
	all.Wait()
	require.Less(t, a.peakBytes()-before, int64(32*mib))

	send(t, b.dial("writer"), message("a/x", 1, mib))
	consume(t, a.dial("reader"), "x", 1)
	p.join("c")
	answer, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://" + web + "/readyz")
	require.NoError(t, err)
	require.NoError(t, answer.Body.Close())
	require.Equal(t, http.StatusOK, answer.StatusCode)
}

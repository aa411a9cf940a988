package ucx

import (
	"bytes"
	"context"
	"flag"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/transport/bulk"
)

var transport = flag.String("transport", "tls", "ucx says that its library is on the path")

const size = 8 << 20

// end is a fabric with one segment, whose endpoints call a function before each step.
type end struct {
	*Fabric
	memory []byte
	before func(done int)
	open   atomic.Int32
	steps  atomic.Int32
	stuck  atomic.Bool // its endpoints move only the first half of their pieces
}

type watched struct {
	bulk.Endpoint
	end  *end
	done int
}

func (e *end) NewEndpoint() (bulk.Endpoint, error) {
	made, err := e.Fabric.NewEndpoint()
	e.open.Add(1)
	return &watched{Endpoint: made, end: e}, err
}

func (w *watched) Begin(pieces [][]byte, sending bool) {
	if w.end.stuck.Load() {
		pieces = pieces[:len(pieces)/2]
	}
	w.done = 0
	w.Endpoint.Begin(pieces, sending)
}

func (w *watched) Advance() (_ int, err error) {
	w.end.steps.Add(1)
	w.end.before(w.done)
	w.done, err = w.Endpoint.Advance()
	return w.done, err
}

func (w *watched) Close() {
	w.Endpoint.Close()
	w.end.open.Add(-1)
}

func newEnd(t *testing.T) *end {
	fabric, err := Open([]Device{{Name: "lo"}})
	require.NoError(t, err)
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_SHARED)
	require.NoError(t, err)
	require.NoError(t, fabric.Register(memory))
	t.Cleanup(func() {
		require.NoError(t, fabric.Unregister(memory))
		fabric.Close()
		require.NoError(t, unix.Munmap(memory))
	})
	return &end{Fabric: fabric, memory: memory, before: func(int) {}}
}

// route is a sender, which offers its runs as shipment 1, and a receiver that pulls from it.
type route struct {
	sender, receiver *end
	runs             [][]byte
	released         func()
	puller           *bulk.Puller
	noTrailer        atomic.Bool // the sender writes zeros in place of a trailer
}

// trailerless writes zeros for a trailer, which is the only write of its size.
type trailerless struct{ net.Conn }

func (c trailerless) Write(b []byte) (int, error) {
	if len(b) == 32 {
		b = make([]byte, 32)
	}
	return c.Conn.Write(b)
}

func newRoute(t *testing.T, timeout time.Duration) *route {
	if *transport != "ucx" {
		t.Skip("`make test-ucx` runs it")
	}
	p := &route{sender: newEnd(t), receiver: newEnd(t), released: func() {}}
	_, _ = rand.NewChaCha8([32]byte{}).Read(p.sender.memory)
	p.runs = [][]byte{p.sender.memory}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var servers sync.WaitGroup
	servers.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			if p.noTrailer.Load() {
				conn = trailerless{conn}
			}
			servers.Go(func() {
				defer func() { _ = conn.Close() }()
				_ = bulk.Serve(conn, nil, p.sender, time.Minute, func(_, shipment uint64) ([][]byte, func(), bool) {
					return p.runs, p.released, shipment == 1
				})
			})
		}
	})
	p.puller = bulk.NewPuller(bulk.Link{Timeout: timeout, Fabric: p.receiver, Dial: func() (net.Conn, error) {
		return net.Dial("tcp", listener.Addr().String())
	}})
	t.Cleanup(func() {
		require.NoError(t, listener.Close())
		p.puller.Close()
		servers.Wait()
		require.Zero(t, p.sender.open.Load()+p.receiver.open.Load())
	})
	return p
}

// scatter cuts memory into runs of random sizes, which have gaps between them and so many bytes in all.
func scatter(memory []byte, bytes, longest int) (runs [][]byte) {
	for bytes > 0 {
		n := min(1+rand.IntN(longest), bytes)
		runs = append(runs, memory[:n])
		memory, bytes = memory[n+1:], bytes-n
	}
	return runs
}

func TestAnyExtentsArriveWhole(t *testing.T) {
	p := newRoute(t, time.Minute)
	for _, c := range [][3]int{{1, 1, 1}, {20_000, 9, 30}, {5 << 20, 4 << 20, 9_000}, {7 << 20, 300_000, 3 << 20}} {
		clear(p.receiver.memory)
		p.runs = scatter(p.sender.memory, c[0], c[1])
		into, steps := scatter(p.receiver.memory, c[0], c[2]), p.receiver.steps.Load()
		var progress bulk.Progress
		require.NoError(t, p.puller.Pull(t.Context(), 1, into, &progress))
		require.True(t, bytes.Equal(slices.Concat(p.runs...), slices.Concat(into...)), c)
		require.EqualValues(t, c[0], progress.Filled())
		require.Greater(t, p.receiver.steps.Load(), steps, "it came by UCX")
		for _, run := range into {
			require.Zero(t, run[:len(run)+1][len(run)], "a gap was written")
		}
	}
	require.ErrorContains(t, p.puller.Pull(t.Context(), 2, [][]byte{p.receiver.memory}, new(bulk.Progress)), "no such pass")
}

func TestMemoryThatIsNotRegisteredTravelsOnTheConnection(t *testing.T) {
	p := newRoute(t, time.Minute)
	other := make([]byte, size)
	require.NoError(t, p.puller.Pull(t.Context(), 1, [][]byte{other}, new(bulk.Progress)))
	p.runs = [][]byte{other}
	require.NoError(t, p.puller.Pull(t.Context(), 1, [][]byte{p.receiver.memory}, new(bulk.Progress)))
	require.True(t, bytes.Equal(p.sender.memory, p.receiver.memory))
	require.Zero(t, p.receiver.steps.Load())
}

func TestNothingIsWrittenAfterAPullIsGivenUp(t *testing.T) {
	for _, how := range []error{context.Canceled, os.ErrDeadlineExceeded} {
		t.Run(how.Error(), func(t *testing.T) {
			timeout := map[error]time.Duration{context.Canceled: time.Minute, os.ErrDeadlineExceeded: 300 * time.Millisecond}
			p := newRoute(t, timeout[how])
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			resume := make(chan struct{})
			p.sender.before = func(int) { <-resume } // the sender has stopped, with the bytes on offer
			if how == context.Canceled {
				p.receiver.before = func(int) { cancel() }
			}
			require.ErrorIs(t, p.puller.Pull(ctx, 1, [][]byte{p.receiver.memory}, new(bulk.Progress)), how)
			open := p.receiver.open.Load()
			clear(p.receiver.memory)
			close(resume)
			require.LessOrEqual(t, open, int32(1), "only a connection that had no part may stay")
			p.puller.Close()
			require.Eventually(t, func() bool { return p.sender.open.Load() == 0 }, time.Minute, time.Millisecond)
			require.True(t, bytes.Equal(make([]byte, size), p.receiver.memory))
		})
	}
}

func TestAPullThatIsGivenUpHalfwayGoesOnLater(t *testing.T) {
	for _, stuck := range []string{"sender", "receiver"} {
		t.Run(stuck, func(t *testing.T) {
			p := newRoute(t, time.Minute)
			slow := map[string]*end{"sender": p.sender, "receiver": p.receiver}[stuck]
			slow.stuck.Store(true) // so the other end closes with messages in flight
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			p.receiver.before = func(done int) {
				if done > 0 {
					cancel()
				}
			}
			into, progress := [][]byte{p.receiver.memory}, bulk.Progress{Hashed: true}
			require.ErrorIs(t, p.puller.Pull(ctx, 1, into, &progress), context.Canceled)
			require.Zero(t, p.receiver.open.Load(), "an endpoint could still write")
			require.Positive(t, progress.Filled())
			require.Less(t, progress.Filled(), int64(size))
			slow.stuck.Store(false)
			require.NoError(t, p.puller.Pull(t.Context(), 1, into, &progress))
			require.True(t, bytes.Equal(p.sender.memory, p.receiver.memory))
			require.EqualValues(t, size, progress.Filled())
		})
	}
}

func TestPiecesWithoutTheirTrailerAreNotDelivered(t *testing.T) {
	p := newRoute(t, time.Minute)
	p.noTrailer.Store(true)
	var progress bulk.Progress
	require.ErrorContains(t, p.puller.Pull(t.Context(), 1, [][]byte{p.receiver.memory[:100_000]}, &progress), "trailer")
	require.True(t, bytes.Equal(p.sender.memory[:100_000], p.receiver.memory[:100_000]), "the pieces themselves came")
	require.Zero(t, progress.Filled())
}

func TestTheSenderHoldsTheBytesUntilTheReadIsOver(t *testing.T) {
	p := newRoute(t, time.Minute)
	const part = 100_000 // one part, and so one connection
	p.runs = scatter(p.sender.memory, part, 1000)
	want, into := slices.Concat(p.runs...), p.receiver.memory[:part]
	whole := make(chan bool, 1)
	p.released = func() { whole <- bytes.Equal(want, into) }
	p.receiver.before = func(int) { time.Sleep(20 * time.Millisecond) }
	require.NoError(t, p.puller.Pull(t.Context(), 1, [][]byte{into}, new(bulk.Progress)))
	require.True(t, <-whole)

	ctx, cancel := context.WithCancel(t.Context())
	p.receiver.before = func(int) { cancel() }
	p.runs = [][]byte{p.sender.memory[:500_000]}
	p.released = func() { whole <- p.sender.open.Load() == 0 }
	require.Error(t, p.puller.Pull(ctx, 1, [][]byte{p.receiver.memory[:500_000]}, new(bulk.Progress)))
	require.True(t, <-whole, "a read that was given up is ended before its bytes are released")
}

func TestAPullGoesOnOverANewEndpoint(t *testing.T) {
	p := newRoute(t, time.Minute)
	var conns []net.Conn
	var mu sync.Mutex
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	var servers sync.WaitGroup
	puller := bulk.NewPuller(bulk.Link{Timeout: time.Minute, Fabric: p.receiver, Dial: func() (net.Conn, error) {
		mu.Lock()
		defer mu.Unlock()
		near, err := net.Dial("tcp", listener.Addr().String())
		far, _ := listener.Accept()
		conns = append(conns, far)
		servers.Go(func() {
			_ = bulk.Serve(far, nil, p.sender, time.Minute, func(_, _ uint64) ([][]byte, func(), bool) { return p.runs, func() {}, true })
		})
		return near, err
	}})
	cut := sync.OnceFunc(func() {
		mu.Lock()
		defer mu.Unlock()
		for _, conn := range conns {
			_ = conn.Close()
		}
	})
	p.receiver.before = func(int) { cut() }
	progress := bulk.Progress{Hashed: true}
	require.NoError(t, puller.Pull(t.Context(), 1, [][]byte{p.receiver.memory}, &progress))
	require.True(t, bytes.Equal(p.sender.memory, p.receiver.memory))
	require.EqualValues(t, size, progress.Filled())
	puller.Close()
	servers.Wait()
}

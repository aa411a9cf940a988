package sock

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/spin"
	"github.com/tensorferry/tensorferry/internal/transport/ring"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/shm"
)

// The offsets that docs/internals/protocol.md gives, for the direction from the client to the worker.
const (
	writtenAt = 0
	sleepsAt  = 256
	bytesAt   = 4096
)

// sharedPair returns the ends of a worker and a client that use rings, and the memory of those.
func sharedPair(t *testing.T) (worker, client *Conn, memory []byte) {
	t.Helper()
	worker, client = pair(t)
	require.NoError(t, worker.OfferRings(&wire.Welcome{}))
	_, files, err := client.Read()
	require.NoError(t, err)
	defer CloseFiles(files)
	require.NoError(t, client.AcceptRings(files[0]))
	require.Error(t, files[0].Truncate(0), "a shorter file would give the worker SIGBUS")
	mapping, err := shm.Map(files[0], ring.FileSize, true)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, mapping.Close()) })
	return worker, client, mapping.Bytes()
}

func ringPair(t *testing.T) (a, b *Conn) {
	a, b, _ = sharedPair(t)
	return a, b
}

// onSocketsAndRings runs a test with each kind of connection.
func onSocketsAndRings(t *testing.T, test func(t *testing.T, pair func(*testing.T) (a, b *Conn))) {
	t.Run("socket", func(t *testing.T) { test(t, pair) })
	t.Run("rings", func(t *testing.T) { test(t, ringPair) })
}

func inSocket(t *testing.T, c *Conn) (n int) {
	require.NoError(t, control(c.reader.raw, func(fd int) (err error) {
		n, err = unix.IoctlGetInt(fd, unix.SIOCINQ)
		return err
	}))
	return n
}

func TestOnlyASleepingReaderIsWokenThroughTheSocket(t *testing.T) {
	a, b := ringPair(t)
	for id := range uint64(20_000) { // several times round the ring
		a.Post(numbered(id))
		expect(t, b, numbered(id))
	}
	require.Zero(t, inSocket(t, a)+inSocket(t, b))

	require.True(t, b.mustWake())
	a.Post(numbered(1))
	a.Post(numbered(2))
	require.Equal(t, 1, inSocket(t, b))
	require.False(t, b.mustWake())
}

func TestNoWakeUpIsLost(t *testing.T) {
	a, b := ringPair(t)
	go func() {
		for f, _, err := b.Read(); err == nil; f, _, err = b.Read() {
			b.Post(f)
		}
	}()
	for id := range uint64(30_000) {
		a.Post(numbered(id))
		for range id % 64 { // so that the answer meets each step of falling asleep
			runtime.Gosched()
		}
		f, _, err := a.Read()
		require.NoError(t, err)
		require.Equal(t, id, numberOf(f))
	}
}

func TestWhatAWriterFinishedBeforeItsEndIsRead(t *testing.T) {
	worker, client := ringPair(t)
	worker.Post(&wire.Recall{}) // never read
	client.Post(numbered(1))
	client.Queue(&wire.Segment{}, mark(t, 3))
	client.Flush()
	_, _, err := client.reader.rings.Write(framed(numbered(2), 0)[:6])
	require.NoError(t, err)
	client.Close()
	for worker.drainSocket() { // the end is known before any frame has been read
	}
	expect(t, worker, numbered(1))
	expect(t, worker, &wire.Segment{}, 3)
	_, _, err = worker.Read()
	require.Equal(t, io.EOF, err)
}

func TestAFrameIsCopiedBeforeItIsUsed(t *testing.T) {
	worker, client, memory := sharedPair(t)
	client.Post(&wire.Reply{Body: []byte("as sent")})
	frame, _, err := worker.Read()
	require.NoError(t, err)
	clear(memory[bytesAt:])
	require.Equal(t, "as sent", string(frame.(*wire.Reply).Body))
}

func TestAPositionThatCannotBeIsRefused(t *testing.T) {
	for _, written := range []uint64{0, ring.Size + 100, 1 << 63} {
		worker, client, memory := sharedPair(t)
		client.Post(numbered(1))
		expect(t, worker, numbered(1))
		binary.NativeEndian.PutUint64(memory[writtenAt:], written)
		_, _, err := worker.Read()
		require.ErrorIs(t, err, wire.Invalid)
		require.ErrorContains(t, err, "overwritten")
	}
}

func TestDiscardKeepsAWriterFromWaiting(t *testing.T) {
	a, b := ringPair(t)
	discarded := make(chan struct{})
	go func() {
		b.Discard()
		close(discarded)
	}()
	a.Post(&wire.Reply{Body: make([]byte, 20*ring.Size)})
	if written := a.Backlog(-1); written != nil {
		next(t, written)
	}
	a.Close()
	next(t, discarded)
}

// A worker would take the end of a client's stream as proof that the client has no views left.
func TestADroppedClientDoesNotEndItsStreamWhenItsRingIsFull(t *testing.T) {
	worker, client := ringPair(t)
	worker.CloseWrite()
	large := &wire.Reply{Body: make([]byte, 3*ring.Size)}
	client.Post(large)
	time.Sleep(20 * time.Millisecond) // so that the client waits for room
	expect(t, worker, large)
	require.False(t, poll(worker.reader.raw, unix.POLLRDHUP, 0))
}

func TestARingThatIsNeverEmptyStarvesNobodyWhilePollingIsOff(t *testing.T) {
	usual := spin.Time
	spin.Time = func() time.Duration { return 0 }
	t.Cleanup(func() { spin.Time = usual })
	p := startPoller(t)
	quiet := echo(t, p, ringPair)
	worker, client := ringPair(t)
	require.NoError(t, worker.Detach())
	var frames atomic.Int64
	served := make(chan error)
	go func() {
		served <- p.Serve(worker, func() bool {
			frame, _, err := worker.TryRead()
			if frame != nil {
				frames.Add(1)
				client.Post(frame)
			}
			return err == nil
		})
	}()
	require.Eventually(t, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return len(p.watches) == 2
	}, 20*time.Second, time.Millisecond)
	client.Post(numbered(1))
	require.Eventually(t, func() bool { return frames.Load() > 100 }, 20*time.Second, time.Millisecond)

	quiet.ping(t, 0)
	worker.Close()
	_ = next(t, served)
}

func TestAnIdleConnectionAsksToBeWokenWhileOthersKeepThePollerBusy(t *testing.T) {
	p := startPoller(t)
	var memory []byte
	idle := echo(t, p, func(t *testing.T) (worker, client *Conn) {
		worker, client, memory = sharedPair(t)
		return worker, client
	})
	busy := echo(t, p, ringPair)
	idle.ping(t, 0)
	for start := time.Now(); time.Since(start) < 5*activeFor; {
		busy.ping(t, 0)
	}
	busy.ping(t, 0)
	require.EqualValues(t, 1, memory[sleepsAt])
	idle.ping(t, 1)
}

// FuzzRings has a client overwrite the shared memory between the worker's reads and writes. Each step of the
// script is an offset of two bytes, a length, and that many bytes.
func FuzzRings(f *testing.F) {
	step := func(offset int, data ...byte) []byte {
		return append([]byte{byte(offset), byte(offset >> 8), byte(len(data))}, data...)
	}
	frame := framed(&wire.Send{ID: 1, Passes: []wire.Pass{{To: []string{"a/b"}}}}, 0)
	f.Add(append(step(bytesAt, frame...), step(writtenAt, byte(len(frame)))...))
	f.Add(append(step(bytesAt, framed(&wire.Fork{}, 1)...), step(writtenAt, 8)...))
	f.Add(append(step(bytesAt, 0, 0, 2, 0, 0), step(writtenAt, 0, 0, 1)...))
	f.Add(append(step(512+128, 0xFF, 0xFF), step(writtenAt, bytes.Repeat([]byte{0xFF}, 8)...)...))
	f.Fuzz(func(t *testing.T, script []byte) {
		worker, client, memory := sharedPair(t)
		worker.Confine()
		var failure error
		for len(script) >= 3 {
			data := script[3:][:min(int(script[2]), len(script)-3)]
			copy(memory[binary.LittleEndian.Uint16(script):], data)
			script = script[3+len(data):]
			worker.Post(&wire.Reply{Body: make([]byte, ring.Size/3)})
			for more := true; more && failure == nil; {
				var frame wire.Frame
				var files []*os.File
				frame, files, failure = worker.TryRead()
				require.Empty(t, files)
				more = frame != nil
			}
		}
		require.Len(t, worker.buf, readBuffer)

		client.Close()
		worker.Discard()
		worker.Close() // perhaps while its writer waits for room
		if written := worker.Backlog(-1); written != nil {
			next(t, written)
		}
	})
}

package sock

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/spin"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const timeout = 20 * time.Second

func next[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(timeout):
		t.Error("nothing came")
	}
	return value
}

func numbered(id uint64) wire.Frame { return &wire.Commit{ID: id} }
func numberOf(f wire.Frame) uint64  { return f.(*wire.Commit).ID }

// checkDescriptors fails the test if it leaves a socket or an epoll set open.
func checkDescriptors(t *testing.T) {
	count := func() (n int) {
		entries, _ := os.ReadDir("/proc/self/fd")
		for _, entry := range entries {
			if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); strings.HasPrefix(target, "socket:") || strings.Contains(target, "eventpoll") {
				n++
			}
		}
		return n
	}
	before := count()
	t.Cleanup(func() {
		require.Eventually(t, func() bool { return count() <= before }, timeout, time.Millisecond, "descriptors are still open")
	})
}

// pumped is a running pump, and the other end of its connection.
type pumped struct {
	*Pump
	far   *Conn
	ended chan error
}

func startPump(t *testing.T, handle func(id uint64) error) *pumped {
	checkDescriptors(t)
	near, far := ringPair(t)
	pump := NewPump(near, func(f wire.Frame, _ []*os.File) error { return handle(numberOf(f)) })
	p := &pumped{pump, far, make(chan error, 1)}
	go func() { p.ended <- pump.Run() }()
	return p
}

func (p *pumped) await(t *testing.T, c chan struct{}) {
	p.Await(t.Context(), func() bool { return len(c) > 0 }, func() { c <- next(t, c) })
	next(t, c)
}

func TestPumpReadsWithNoCaller(t *testing.T) {
	got := make(chan uint64, 1)
	p := startPump(t, func(id uint64) error { got <- id; return nil })
	for id := range uint64(50) {
		if id%2 == 1 { // a caller who leaves must hand the socket back
			p.Await(t.Context(), func() bool { return true }, func() {})
		}
		p.far.Post(numbered(id))
		require.Equal(t, id, next(t, got))
	}
	p.far.Close()
	require.Equal(t, io.EOF, next(t, p.ended))
}

func TestPumpAnswersManyCallersInOrder(t *testing.T) {
	const callers, calls = 8, 300
	var answers [callers]chan struct{}
	for i := range answers {
		answers[i] = make(chan struct{}, 1)
	}
	var handled uint64 // unguarded, since the handler never runs twice at once
	p := startPump(t, func(id uint64) error {
		assert.Equal(t, handled, id/callers)
		handled++
		answers[id%callers] <- struct{}{}
		return nil
	})
	go func() {
		for n := uint64(0); ; n++ {
			f, _, err := p.far.Read()
			if err != nil {
				return
			}
			if n%100 == 0 {
				time.Sleep(2 * spin.Time())
			}
			p.far.Post(numbered(n*callers + numberOf(f)))
		}
	}()
	var all sync.WaitGroup
	for i, answer := range answers {
		all.Go(func() {
			for n := 0; n < calls && !t.Failed(); n++ {
				p.conn.Post(numbered(uint64(i)))
				p.await(t, answer)
			}
		})
	}
	all.Wait()
}

func TestPumpStopsAtTheHandlersError(t *testing.T) {
	for _, withCaller := range []bool{false, true} {
		t.Run(fmt.Sprint("caller=", withCaller), func(t *testing.T) {
			refusal := errors.New("refused")
			var handled atomic.Int32
			p := startPump(t, func(uint64) error { handled.Add(1); return refusal })
			post := sync.OnceFunc(func() {
				p.far.Queue(numbered(1), nil)
				p.far.Post(numbered(2))
			})
			never := func() bool { post(); return false }
			if withCaller {
				time.Sleep(10 * time.Millisecond) // for Run to fall asleep
				p.Await(t.Context(), never, post)
			}
			post()
			require.Equal(t, refusal, next(t, p.ended))

			slept := false
			p.Await(t.Context(), never, func() { slept = true })
			require.True(t, slept)
			require.EqualValues(t, 1, handled.Load())
		})
	}
}

func TestPumpEndsOnCloseWhileCallersSleep(t *testing.T) {
	p := startPump(t, func(uint64) error { return nil })
	asleep := make(chan struct{})
	go func() {
		<-asleep
		p.conn.Close()
	}()
	p.Await(t.Context(), func() bool { return false }, func() {
		close(asleep)
		require.Error(t, next(t, p.ended))
	})
	_, _, err := p.far.Read()
	require.Equal(t, io.EOF, err)
}

func TestCloseWakesADetachedReaderAndWriter(t *testing.T) {
	onSocketsAndRings(t, func(t *testing.T, pair func(*testing.T) (a, b *Conn)) {
		checkDescriptors(t)
		near, _ := pair(t)
		require.NoError(t, near.Detach())
		near.Post(&wire.Reply{Body: make([]byte, 8<<20)})
		written, discarded := near.Backlog(-1), make(chan struct{})
		require.NotNil(t, written)
		go func() {
			near.Discard()
			close(discarded)
		}()
		time.Sleep(10 * time.Millisecond)
		near.Close()
		next(t, written)
		next(t, discarded)
	})
}

// The setting is read once, so each value takes a process.
func TestOtherSpinTimes(t *testing.T) {
	for _, spin := range []string{"0", "5ms"} {
		cmd := exec.Command(os.Args[0], "-test.run=^Test(Pump|Poller)", "-test.timeout=1m")
		cmd.Env = append(os.Environ(), "TENSORFERRY_SPIN="+spin, "GORACE=atexit_sleep_ms=0")
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "TENSORFERRY_SPIN=%s:\n%s", spin, output)
	}
}

func TestPumpGoesOnAfterAHintThatNoFrameFollows(t *testing.T) {
	got := make(chan uint64, 1)
	var p *pumped
	started := make(chan struct{})
	p = startPump(t, func(id uint64) error {
		<-started
		p.Expect()
		got <- id
		return nil
	})
	close(started)
	for id := range uint64(12) {
		p.far.Post(numbered(id))
		require.Equal(t, id, next(t, got))
		time.Sleep(time.Duration(id) * spin.BlockFor / 6)
	}
}

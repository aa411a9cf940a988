package sock

import (
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/spin"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func startPoller(t *testing.T) *Poller {
	checkDescriptors(t)
	p, err := NewPoller()
	require.NoError(t, err)
	t.Cleanup(p.Close)
	return p
}

// echoed is a connection whose frames a poller sends back.
type echoed struct {
	near, far *Conn
	ended     chan error // of Serve, or else of the read that ended it
}

func echo(t *testing.T, p *Poller, pair func(*testing.T) (a, b *Conn)) *echoed {
	e := &echoed{ended: make(chan error, 1)}
	e.near, e.far = pair(t)
	require.NoError(t, e.near.Detach())
	go func() {
		defer close(e.ended)
		var failure error
		if err := p.Serve(e.near, func() bool {
			for more := true; more; more = failure == nil && e.near.Buffered() {
				var f wire.Frame
				if f, _, failure = e.near.TryRead(); f != nil {
					e.near.Post(f)
				}
			}
			return failure == nil
		}); err != nil {
			failure = err
		}
		e.ended <- failure
	}()
	t.Cleanup(func() {
		e.near.Close()
		_ = next(t, e.ended)
	})
	return e
}

func (e *echoed) expect(t *testing.T, id uint64) bool {
	f, _, err := e.far.Read()
	return assert.NoError(t, err) && assert.Equal(t, id, numberOf(f))
}

func (e *echoed) ping(t *testing.T, id uint64) bool {
	e.far.Post(numbered(id))
	return e.expect(t, id)
}

func TestPollerServesManyConnections(t *testing.T) {
	onSocketsAndRings(t, func(t *testing.T, pair func(*testing.T) (a, b *Conn)) {
		p := startPoller(t)
		var all sync.WaitGroup
		for range 100 { // more than one poll reports
			e := echo(t, p, pair)
			all.Go(func() {
				for id := uint64(0); id < 20 && e.ping(t, id); id++ {
				}
				e.far.Close()
				assert.Equal(t, io.EOF, next(t, e.ended))
			})
		}
		all.Wait()
	})
}

func TestPollerWakesAfterEachSleep(t *testing.T) {
	onSocketsAndRings(t, func(t *testing.T, pair func(*testing.T) (a, b *Conn)) {
		e := echo(t, startPoller(t), pair)
		for id := uint64(0); id < 40 && e.ping(t, id); id++ {
			time.Sleep(time.Duration(id) * spin.Time() / 8)
		}
	})
}

func TestPollerIsNotHeldUpByOneConnection(t *testing.T) {
	p := startPoller(t)
	deaf, halting, sound := echo(t, p, ringPair), echo(t, p, pair), echo(t, p, ringPair)
	for range 8 {
		deaf.far.Post(&wire.Reply{Body: make([]byte, 256<<10)})
	}
	if written := deaf.far.Backlog(-1); written != nil {
		next(t, written)
	}
	require.NotNil(t, deaf.near.Backlog(-1), "the ring is full")
	frame := framed(numbered(9), 0)
	for i := range frame {
		require.True(t, sound.ping(t, uint64(i)))
		writeRaw(t, halting.far, frame[i:i+1])
	}
	halting.expect(t, 9)

	writeRaw(t, halting.far, frame[:len(frame)-1])
	halting.far.Close()
	require.Equal(t, io.EOF, next(t, halting.ended))
	sound.ping(t, 0)
}

func TestPollerForgetsAConnectionThatIsClosed(t *testing.T) {
	onSocketsAndRings(t, func(t *testing.T, pair func(*testing.T) (a, b *Conn)) {
		p := startPoller(t)
		other := echo(t, p, pair)
		for id := range uint64(30) { // each takes the descriptor numbers of the last
			e := echo(t, p, pair)
			if id%2 == 0 {
				e.ping(t, id)
			}
			e.near.Close()
			require.Error(t, next(t, e.ended))
			e.far.Close()
			require.True(t, other.ping(t, id))
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		require.Len(t, p.watches, 1)
	})
}

func TestPollerWatchesADescriptorUntilStopped(t *testing.T) {
	p := startPoller(t)
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer CloseFiles([]*os.File{r, w})
	stop, got, ended := make(chan struct{}), make(chan byte, 1), make(chan error)
	go func() {
		ended <- p.Watch(int(r.Fd()), stop, func() {
			var b [1]byte
			_, _ = r.Read(b[:])
			got <- b[0]
		})
	}()
	_, err = w.Write([]byte{1})
	require.NoError(t, err)
	require.EqualValues(t, 1, next(t, got))
	close(stop)
	require.NoError(t, next(t, ended))

	_, err = w.Write([]byte{2})
	require.NoError(t, err)
	echo(t, p, pair).ping(t, 0)
	require.Empty(t, got)
	require.ErrorContains(t, p.Watch(-1, nil, nil), "epoll_ctl")
}

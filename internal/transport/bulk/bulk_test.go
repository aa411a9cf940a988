package bulk

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// breaking is a connection that ends once so many bytes have been written.
type breaking struct {
	net.Conn
	left int
}

func (b *breaking) Write(p []byte) (int, error) {
	if b.left -= len(p); b.left < 0 {
		n, _ := b.Conn.Write(p[:len(p)+b.left])
		_ = b.Close()
		return n, net.ErrClosed
	}
	return b.Conn.Write(p)
}

// pull pulls shipment 1 into runs of other sizes than the sender's. breakAt gives the length of each connection.
func pull(t *testing.T, size int, shipment uint64, breakAt func(connection int32) int) error {
	sent, got := make([]byte, size), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	var connections, held atomic.Int32
	var servers sync.WaitGroup
	p := NewPuller(Link{ID: 7, Timeout: time.Minute, Cores: 4, Dial: func() (net.Conn, error) {
		near, far := net.Pipe()
		servers.Go(func() {
			defer func() { _ = far.Close() }()
			_ = Serve(&breaking{far, breakAt(connections.Add(1))}, func() error { return nil }, nil, time.Minute, func(link, shipment uint64) ([][]byte, func(), bool) {
				if link != 7 || shipment != 1 {
					return nil, nil, false
				}
				held.Add(1)
				return slices.Collect(slices.Chunk(sent, 100_003)), func() { held.Add(-1) }, true
			})
		})
		return near, nil
	}})
	var progress Progress
	err := p.Pull(t.Context(), shipment, slices.Collect(slices.Chunk(got, 4099)), &progress)
	if err == nil {
		require.EqualValues(t, len(got), progress.Filled(), "a part that starts again counts once")
	}
	p.Close()
	servers.Wait()
	require.Zero(t, held.Load())
	require.True(t, err != nil || bytes.Equal(sent, got), "the bytes differ")
	return err
}

func TestABrokenStreamIsResumed(t *testing.T) {
	require.NoError(t, pull(t, 3<<20+1, 1, func(connection int32) int {
		if connection <= 2 {
			return 70_000
		}
		return 1 << 30
	}))
}

func TestBytesWithoutTheirTrailerDoNotCount(t *testing.T) {
	require.Error(t, pull(t, 1000, 1, func(int32) int { return 1 + 1000 }))
}

func TestOnlyWhatWasSentCanBePulled(t *testing.T) {
	require.ErrorIs(t, pull(t, 1000, 2, func(int32) int { return 1 << 30 }), errRefused)
}

func TestASilentSenderFailsThePull(t *testing.T) {
	p := NewPuller(Link{ID: 7, Timeout: 10 * time.Millisecond, Dial: func() (net.Conn, error) {
		near, _ := net.Pipe()
		return near, nil
	}})
	require.ErrorIs(t, p.Pull(t.Context(), 1, [][]byte{{0}}, new(Progress)), os.ErrDeadlineExceeded)
}

func TestAPullKeepsDiallingUntilItsLinkEnds(t *testing.T) {
	var dials atomic.Int32
	p := NewPuller(Link{Timeout: time.Hour, Dial: func() (net.Conn, error) {
		dials.Add(1)
		return nil, errors.New("the network is unreachable")
	}})
	go func() {
		for dials.Load() < 3 {
			time.Sleep(time.Millisecond)
		}
		p.Close()
	}()
	require.ErrorIs(t, p.Pull(t.Context(), 1, [][]byte{{0}}, new(Progress)), errClosed)
}

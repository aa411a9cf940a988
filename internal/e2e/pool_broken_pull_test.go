package e2e

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// middlebox forwards the connections that peers make to one worker, and can break them.
type middlebox struct {
	served atomic.Int64 // bytes from the worker
	cutAt  atomic.Int64 // unless zero, it closes every connection when it has served so many
	shut   atomic.Bool  // after that, it takes no new one

	mu    sync.Mutex
	flows []*flow
}

type flow struct {
	near, far net.Conn
	served    atomic.Int64
	forgotten atomic.Bool // it drops all bytes, and tells neither side
}

// joinBehind adds a worker that its peers reach only through a middlebox.
func (p *pool) joinBehind(name string, flags ...string) (*worker, *middlebox) {
	front, err := net.Listen("tcp", anyPort)
	require.NoError(p.t, err)
	back, err := net.Listen("tcp", anyPort)
	require.NoError(p.t, err)
	require.NoError(p.t, back.Close())
	m := new(middlebox)
	var running sync.WaitGroup
	running.Go(func() {
		defer m.cut()
		for {
			near, err := front.Accept()
			if err != nil {
				return
			}
			if m.shut.Load() && m.cutAt.Load() == 0 {
				_ = near.Close()
				continue
			}
			far, err := net.Dial("tcp", back.Addr().String())
			if err != nil {
				_ = near.Close()
				continue
			}
			f := &flow{near: near, far: far}
			m.mu.Lock()
			m.flows = append(m.flows, f)
			m.mu.Unlock()
			running.Go(func() { m.forward(f, near, far) })
			running.Go(func() { m.forward(f, far, near) })
		}
	})
	p.t.Cleanup(func() {
		_ = front.Close()
		running.Wait()
	})
	flags = append(flags, "--listen", back.Addr().String(), "--advertise", front.Addr().String())
	return p.join(name, flags...), m
}

func (m *middlebox) forward(f *flow, to io.WriteCloser, from io.Reader) {
	defer func() { _ = to.Close() }()
	buffer := make([]byte, 16*kib)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		if f.forgotten.Load() {
			continue
		}
		_, err = to.Write(buffer[:n])
		if err != nil {
			return
		}
		if from != f.far {
			continue
		}
		f.served.Add(int64(n))
		served, at := m.served.Add(int64(n)), m.cutAt.Load()
		if at > 0 && served >= at && m.cutAt.CompareAndSwap(at, 0) {
			m.cut()
		}
	}
}

func (m *middlebox) cut() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, f := range m.flows {
		_, _ = f.near.Close(), f.far.Close()
	}
}

// forgetBulk silences the connections that have carried tensors, and counts them.
func (m *middlebox) forgetBulk() (count int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, f := range m.flows {
		if f.served.Load() > 256*kib {
			f.forgotten.Store(true)
			count++
		}
	}
	return count
}

func TestASendOutlivesBulkConnectionsThatDiedInSilence(t *testing.T) {
	onlyTLS(t)
	p := newPool(newHost(t), anyPort, "")
	a, box := p.joinBehind("a")
	b := p.join("b", "--peer-timeout", "10s")
	producer, consumer := a.dial("producer"), b.dial("consumer")
	send(t, producer, message("b/inbox", 1, 4*mib))
	consume(t, consumer, "inbox", 1)

	require.Positive(t, box.forgetBulk())
	for number := 2; number < 7; number++ {
		send(t, producer, message("b/inbox", number, 100*kib))
		consume(t, consumer, "inbox", number)
	}
	awaitEmpty(a, b)
}

func TestABrokenPullOfWeightsGoesOnWhereItWas(t *testing.T) {
	onlyTLS(t)
	const size = 32 * mib
	p := newPool(newHost(t), anyPort, "")
	a, box := p.joinBehind("a", "--arena", "64MiB")
	b := p.join("b", "--arena", "64MiB", "--cache", "40MiB")
	connectPeers(b, a) // b dials, so the link too goes through the middlebox
	file, c := numberedFile(t, 1, size/4, size/4, size/4, size/4), b.dial("runner")
	hash := a.putWeights(file)
	awaitNothingKept := func() {
		awaitEmpty(b)
		require.Zero(t, b.status().Cache.UsedBytes)
	}

	box.cutAt.Store(size * 3 / 4)
	require.NoError(t, holdWeights(t, c, hash, 1).Release())
	require.Zero(t, box.cutAt.Load(), "the link was cut")
	require.Less(t, box.served.Load(), int64(size*3/2))
	require.NoError(t, c.Drop(soon(t), "b/sha256/"+hash))
	awaitNothingKept()

	// A copy that fails its hash is blamed on a holder only if that gave all of it.
	a.corrupt(file[len(file)-64:])
	box.served.Store(0)
	box.cutAt.Store(size / 2)
	_, err := c.Weights(soon(t), hash)
	require.ErrorContains(t, err, "the bytes are corrupt")
	require.Greater(t, box.served.Load(), int64(2*size))
	require.EqualValues(t, 1, b.status().Cache.Corrupt)
	awaitNothingKept()
}

func TestWhatABrokenPullBroughtGoesWithItsDownload(t *testing.T) {
	onlyTLS(t)
	p := newPool(newHost(t), anyPort, "")
	a, box := p.joinBehind("a")
	b := p.join("b")
	connectPeers(b, a)
	hash := a.putWeights(numberedFile(t, 1, 3*mib))
	box.cutAt.Store(2 * mib)
	box.shut.Store(true)
	_, err := b.dial("runner").Weights(within(t, 2*time.Second), hash)
	require.Error(t, err)
	awaitEmpty(b)
	require.Zero(t, b.status().Cache.UsedBytes)
}

package worker_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/shm"
	"github.com/tensorferry/tensorferry/tensor"
	"github.com/tensorferry/tensorferry/worker"
)

// raw is a client that sends whatever frames a test gives it.
type raw struct {
	*sock.Conn
	t        *testing.T
	welcome  *wire.Welcome
	segments map[wire.Segment][]byte // with Size zero
	source   *wire.Source
	pipes    []*os.File
}

func (r *rig) greet(hello wire.Frame) (*raw, error) {
	dir, err := rundir.Open(r.dir)
	require.NoError(r.t, err)
	defer dir.Close()
	conn, welcome, _, err := rundir.Greet[*wire.Welcome](r.ctx, dir, r.Name(), hello, nil)
	if err != nil {
		return nil, err
	}
	c := &raw{Conn: conn, t: r.t, welcome: welcome, segments: map[wire.Segment][]byte{}}
	context.AfterFunc(r.ctx, conn.Close)
	r.t.Cleanup(func() { sock.CloseFiles(c.pipes) })
	return c, nil
}

func (r *rig) raw() *raw {
	c, err := r.greet(&wire.Hello{Version: wire.Version, Name: "raw"})
	require.NoError(r.t, err)
	return c
}

// ask sends frames and reads up to the next answer of kind A, mapping segments.
func ask[A wire.Frame](c *raw, frames ...wire.Frame) A {
	c.t.Helper()
	for _, f := range frames {
		c.Post(f)
	}
	for {
		frame, files, err := c.Read()
		require.NoError(c.t, err)
		switch f := frame.(type) {
		case A:
			return f
		case *wire.Source:
			c.source, c.pipes = f, append(c.pipes, files...)
		case *wire.Segment:
			mapping, err := shm.Map(files[0], f.Size, f.Writable)
			require.NoError(c.t, err)
			c.t.Cleanup(func() { require.NoError(c.t, mapping.Close()) })
			sock.CloseFiles(files)
			f.Size = 0
			c.segments[*f] = mapping.Bytes()
		}
	}
}

// handled sends frames and waits until the worker has handled them.
func (c *raw) handled(frames ...wire.Frame) {
	ask[*wire.Reply](c, append(frames, &wire.Inspect{})...)
}

func (c *raw) recv(channel string) wire.Delivery {
	return ask[*wire.Deliver](c, &wire.Recv{Channel: channel}).Passes[0]
}

// view returns the bytes of a delivery's first tensor.
func (c *raw) view(d wire.Delivery, size int) []byte {
	segment, offset := d.Places.At(0)
	return c.segments[wire.Segment{Source: d.Source, ID: segment}][offset:][:size]
}

func TestDroppedClientKeepsItsSpaceUntilEOF(t *testing.T) {
	const half = mib / 2
	a := start(t, worker.Config{Arena: mib})
	c, held := a.raw(), hostTensor("held", random(half))
	require.NoError(t, a.Send(a.ctx, to("a/in", held)))
	d := c.recv("in")
	reserve := &wire.Reserve{ID: 1}
	reserve.Table.AddName("unfinished")
	reserve.Table.AddSpec(tensor.U8, []int64{half}, 0)
	ask[*wire.Reserved](c, reserve)

	require.ErrorIs(t, ask[*wire.Bye](c, &wire.Welcome{}).Error, wire.Invalid)
	_, _, err := c.Read()
	require.Equal(t, io.EOF, err)
	c.Post(&wire.Abort{ID: 1}) // nothing that it says counts any more

	a.expect(a.dial(), "in", held)
	a.awaitUse(1, mib)
	require.ErrorIs(t, a.TrySend(a.ctx, to("a/in", hostTensor("next", []byte{1}))), client.ErrFull)
	require.True(t, bytes.Equal(held.Data, c.view(d, half)))
	c.Close()
	a.awaitUse(0, 0)
}

func TestDoubleAndLateReleasesFreeNothing(t *testing.T) {
	a := start(t, worker.Config{})
	careless, careful := a.raw(), a.raw()
	old, next := hostTensor("old", random(4096)), hostTensor("next", random(4096))
	require.NoError(t, a.Send(a.ctx, worker.Message{To: []string{"a/x", "a/y"}, Tensors: []tensor.Tensor{old}}))
	first, second := careless.recv("x"), careful.recv("y")
	careful.handled(&wire.End{Delivery: second.ID, Verdict: wire.Finish})
	releases := []wire.Frame{
		&wire.End{Delivery: first.ID, Verdict: wire.Finish, Release: true},
		&wire.Release{Delivery: first.ID},
		&wire.Release{Delivery: first.ID, Positions: []uint32{0, 0, 9}},
		&wire.Release{Delivery: second.ID}, // not its own
	}
	careless.handled(releases...)
	a.awaitUse(1, 4096)
	require.Equal(t, old.Data, careful.view(second, 4096))

	careful.handled(&wire.Release{Delivery: second.ID})
	require.NoError(t, a.Send(a.ctx, to("a/x", next)))
	third := careless.recv("x")
	require.Equal(t, first.Places, third.Places, "the space is in use again")
	careless.handled(&wire.End{Delivery: third.ID, Verdict: wire.Finish})
	careless.handled(releases...)
	a.awaitUse(1, 4096)
	require.Equal(t, next.Data, careless.view(third, 4096))
}

func TestDescriptorOfAnEarlierLifeIsStale(t *testing.T) {
	b := start(t, worker.Config{Name: "b"})
	reader := b.raw()
	life := func() (*rig, tensor.Tensor, wire.Delivery, *wire.Adopt) {
		require.Eventually(t, func() bool { return len(b.Status().Peers) == 0 }, waitLimit, time.Millisecond)
		a, sent := start(t, worker.Config{Dir: b.dir}), hostTensor("t", random(4096))
		require.NoError(t, a.Send(a.ctx, to("b/in", sent)))
		d := reader.recv("in")
		return a, sent, d, &wire.Adopt{Generation: reader.source.Generation, Source: d.Source, Shipment: d.Shipment, Delivery: d.ID}
	}
	a, sent, old, stale := life()
	require.NoError(t, a.Close())
	a, _, fresh, current := life()
	require.Equal(t, old.Places, fresh.Places, "the offset is in use again")
	require.Equal(t, old.Shipment, fresh.Shipment, "and so is the id")

	c := a.raw()
	require.ErrorIs(t, ask[*wire.Reply](c, stale).Error, wire.Stale)
	stale.Source = current.Source
	require.ErrorIs(t, ask[*wire.Reply](c, stale).Error, wire.Stale, "the generation alone must tell")
	require.NoError(t, ask[*wire.Reply](c, current).Error.Err())
	require.Equal(t, sent.Data, reader.view(old, 4096))
}

func TestBadGreetingsAreRefusedWithTheCause(t *testing.T) {
	a := start(t, worker.Config{})
	versions := fmt.Sprintf("version %d, and this side speaks versions %d to %d", wire.MinVersion-1, wire.MinVersion, wire.Version)
	for cause, hello := range map[string]wire.Frame{
		versions:               &wire.Hello{Version: wire.MinVersion - 1, Name: "old"},
		"client name is empty": &wire.Hello{Version: wire.Version},
		"not a Commit frame":   &wire.Commit{},
		"needs a pipe":         &wire.PeerHello{Version: wire.Version, Name: "b", Link: 1},
	} {
		_, err := a.greet(hello)
		require.ErrorIs(t, err, wire.Invalid)
		require.ErrorContains(t, err, cause)
	}
	newer, err := a.greet(&wire.Hello{Version: wire.Version + 1, Name: "newer"})
	require.NoError(t, err)
	require.Equal(t, wire.Version, newer.welcome.Version)
	newer.handled(&wire.Unknown{Kind: 200})
}

func TestGarbageHarmsNobodyElse(t *testing.T) {
	a := start(t, worker.Config{})
	c, sent := a.dial(), hostTensor("t", random(64))
	hello := wire.Append(nil, &wire.Hello{Version: wire.Version, Name: "garbler"})
	hello = append([]byte{byte(len(hello)), 0, 0, 0, 0}, hello...)
	for _, garbage := range [][]byte{nil, {1}, []byte("GET / HTTP/1.1\r\n\r\n"), random(4096), append([]byte{200, 0, 0, 0, 0}, random(200)...)} {
		for _, prefix := range [][]byte{nil, hello} {
			conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: filepath.Join(a.dir, "a.sock")})
			require.NoError(t, err)
			_, err = conn.Write(slices.Concat(prefix, garbage))
			require.NoError(t, err)
			_ = conn.CloseWrite()
			_, _ = io.Copy(io.Discard, conn) // until the worker closes or resets
			require.NoError(t, conn.Close())
			require.NoError(t, a.Send(a.ctx, to("a/in", sent)))
			a.expect(c, "in", sent)
		}
	}
	require.Eventually(t, func() bool { return a.Status().Clients == 1 }, waitLimit, time.Millisecond)
}

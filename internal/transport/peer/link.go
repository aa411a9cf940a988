package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/pebbe/zmq4"

	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/transport/sock"
	"github.com/tensorferry/tensorferry/internal/wire"
)

const (
	// tick is how long an acknowledgement waits for a message to ride on.
	tick = 20 * time.Millisecond
	// firstRetransmit is how long a message waits for its acknowledgement before
	// it is repeated. The wait doubles each time, so a stopped peer costs little.
	firstRetransmit = 250 * time.Millisecond
	// maxBacklog bounds what may wait for a file, or for the link to come up.
	maxBacklog = 1 << 16
)

// link is the connection to one life of a peer. It is the peer's wire.Outbox.
type link struct {
	mesh   *Mesh
	worker string
	id     uint64
	linked bool // guarded by mesh.mu: the greetings have been exchanged

	conn *sock.Conn // nil for a link to another host
	down chan struct{}

	sendMu sync.Mutex // taken before outMu
	dealer *zmq4.Socket
	buf    []byte

	outMu      sync.Mutex
	window     window
	sideFrames bool // conn has frames to flush
	timer      *time.Timer
	ticking    bool
	waited     time.Duration // for an acknowledgement
	stuck      time.Duration // likewise, but over all repeats
	timeout    time.Duration // of this wait
	timeouts   backoff.ExponentialBackOff

	// inMu is taken before the core's lock, and outMu after it.
	inMu       sync.Mutex
	peer       Receiver // nil unless the link is up
	remoteEnd  *remoteEnd
	generation uint64
	hangUp     func()
	early      [][]byte // messages that came before it was
	frames     []wire.Received
	files      []*os.File // of Segment frames that have yet to be handled
	decoder    wire.Codec
	cause      error // of the link's end
}

// Queue adds a frame to the stream. ZeroMQ cannot carry a file, so that goes
// ahead over the Unix socket, and the receiver pairs the two again.
func (l *link) Queue(f wire.Frame, file *os.File) {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	l.window.add(f)
	if file != nil {
		l.conn.Queue(f, file)
		l.sideFrames = true
	}
}

// run serves a link on this host, whose greetings have been exchanged, until it
// ends. It owns conn, the peer's pipe and the read end of its own.
func (l *link) run(conn *sock.Conn, hello *wire.PeerHello, theirs, ours *os.File) {
	l.conn = conn
	l.serve(hello, theirs, nil, conn.Close, func() error {
		peer := l.peer
		l.mesh.running.Go(func() { l.watchPipe(ours, peer) })
		return l.receiveFiles()
	})
}

// serve takes a link up, and down again when watch returns, which hangUp must make it do.
func (l *link) serve(hello *wire.PeerHello, pipe *os.File, f *remoteEnd, hangUp func(), watch func() error) Receiver {
	m := l.mesh
	l.outMu.Lock()
	l.timeouts = backoff.ExponentialBackOff{InitialInterval: firstRetransmit, Multiplier: 2, MaxInterval: math.MaxInt64}
	l.timeout = l.timeouts.NextBackOff()
	l.window = window{link: l.id, self: m.generation, other: hello.Generation}
	if hello.Brief {
		l.window.codec.BeBrief()
	}
	l.timer = time.AfterFunc(tick, l.onTick)
	l.outMu.Unlock()
	l.inMu.Lock()
	l.hangUp, l.remoteEnd, l.generation = hangUp, f, hello.Generation
	l.inMu.Unlock()
	defer context.AfterFunc(m.closing, func() { l.fail(errors.New("this worker is stopping")) })()
	defer l.disconnect()
	if err := l.connect(f); err != nil {
		l.fail(fmt.Errorf("cannot connect to it: %w", err))
	}
	var pull *bulk.Puller
	if f != nil {
		pull = f.puller
	}

	l.inMu.Lock()
	peer := m.worker.Up(hello, l, pipe, pull)
	l.peer = peer
	for _, message := range l.early {
		l.take(message)
	}
	l.early = nil
	l.inMu.Unlock()
	m.log.Info("linked", "peer", l.worker, "same_host", f == nil)

	l.fail(watch())

	l.inMu.Lock()
	peer.Down(l.cause)
	sock.CloseFiles(l.files)
	l.peer, l.frames, l.files = nil, nil, nil
	m.log.Info("unlinked", "peer", l.worker, "cause", l.cause)
	l.inMu.Unlock()
	close(l.down)
	return peer
}

// remote returns nil unless the link is up, and to another host.
func (l *link) remote() (*remoteEnd, Receiver) {
	if l == nil {
		return nil, nil
	}
	l.inMu.Lock()
	defer l.inMu.Unlock()
	if l.peer == nil {
		return nil, nil
	}
	return l.remoteEnd, l.peer
}

// fail ends the link. The first cause wins.
func (l *link) fail(cause error) {
	l.inMu.Lock()
	defer l.inMu.Unlock()
	l.failLocked(cause)
}

func (l *link) failLocked(cause error) {
	if l.cause == nil {
		l.cause = cause
		l.hangUp()
	}
}

var errGone = errors.New("its connection ended")

// watchPipe frees the peer's holds once neither it nor any of its consumers has
// the pipe. If this worker stops first, it frees nothing: they may be reading.
func (l *link) watchPipe(pipe *os.File, peer Receiver) {
	defer context.AfterFunc(l.mesh.closing, func() { _ = pipe.Close() })()
	_, err := io.Copy(io.Discard, pipe)
	_ = pipe.Close()
	if err == nil {
		l.fail(errGone)
		<-l.down
		peer.Released()
	}
}

// receiveFiles reads the Unix socket, whose end is also the peer's.
func (l *link) receiveFiles() error {
	for {
		frame, files, err := l.conn.Read()
		if err == io.EOF {
			return errGone
		} else if err != nil {
			return err
		}
		_, isSegment := frame.(*wire.Segment)
		if !isSegment || len(files) != 1 {
			sock.CloseFiles(files)
			if bye, ok := frame.(*wire.Bye); ok {
				return bye.Error
			} else if isSegment {
				return fmt.Errorf("a segment came with %d files", len(files))
			}
			continue
		}
		l.inMu.Lock()
		l.files = append(l.files, files...)
		l.dispatch()
		l.inMu.Unlock()
	}
}

// receive takes a message that names this link.
func (l *link) receive(message []byte) {
	l.inMu.Lock()
	defer l.inMu.Unlock()
	if l.peer != nil {
		l.take(message)
	} else if len(l.early) < maxBacklog {
		l.early = append(l.early, message)
	}
}

func (l *link) take(message []byte) {
	frame, body, _ := l.decoder.Decode(message) // the mesh has seen that it is an Envelope
	if !l.admit(frame.(*wire.Envelope)) {
		return
	}
	for len(body) > 0 {
		var err error
		frame, body, err = l.decoder.Decode(body)
		if err != nil {
			l.failLocked(err)
			return
		}
		l.frames = append(l.frames, wire.Received{Frame: frame})
	}
	l.dispatch()
}

// dispatch gives the core all frames up to the first whose file has not come.
func (l *link) dispatch() {
	if l.cause != nil {
		return
	}
	n := 0
	for ; n < len(l.frames); n++ {
		if _, ok := l.frames[n].Frame.(*wire.Segment); ok && l.remoteEnd == nil {
			if len(l.files) == 0 {
				break
			}
			l.frames[n].File = l.files[0]
			l.files = l.files[1:]
		}
	}
	if err := l.peer.Handle(l.frames[:n]); err != nil {
		l.failLocked(err)
	}
	l.frames = slices.Delete(l.frames, 0, n)
	if len(l.frames) > 16*maxBacklog || len(l.files) > maxBacklog {
		l.failLocked(errors.New("its segments and their files do not match"))
	}
}

package peer

import (
	"time"

	"github.com/pebbe/zmq4"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// transmit owns the link's DEALER socket, and sends until the link is down.
// Closing the socket with the link keeps its messages from the peer's next life.
func (l *link) transmit() error {
	socket, err := l.mesh.socket(zmq4.DEALER)
	if err != nil {
		return err
	}
	defer func() { _ = socket.Close() }()
	// The window keeps every message anyway, so a high-water mark would save nothing.
	if err := socket.SetSndhwm(0); err != nil {
		return err
	}
	if err := socket.Connect(l.mesh.dir.Endpoint(l.worker)); err != nil {
		return err
	}
	var buf []byte
	for {
		select {
		case <-l.down:
			return nil
		case <-l.wake:
		}
		for message := l.nextMessage(buf); message != nil; message = l.nextMessage(buf) {
			// Without a high-water mark, a send could wait only if ZeroMQ has
			// given up on the endpoint, and then it would wait for ever.
			if _, err := socket.SendBytes(message, zmq4.DONTWAIT); err != nil {
				return err
			}
			if cap(message) <= 2*messageSize {
				buf = message[:0]
			}
		}
	}
}

func (l *link) nextMessage(buf []byte) []byte {
	l.outMu.Lock()
	message, sideFrames := l.window.next(buf), l.sideFrames
	if l.sideFrames = false; !l.window.settled() {
		l.startTicking()
	}
	l.outMu.Unlock()
	if sideFrames {
		l.conn.Flush()
	}
	return message
}

// admit applies an envelope, and reports whether its frames are the next.
func (l *link) admit(e *wire.Envelope) bool {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	fresh, progress := l.window.receive(e)
	if progress {
		l.waited, l.patience = 0, firstPatience
	}
	if e.Seq != 0 {
		l.startTicking()
	}
	return fresh
}

func (l *link) startTicking() {
	switch {
	case l.ticking:
	case l.timer == nil:
		l.timer = time.AfterFunc(tick, l.onTick)
	default:
		l.timer.Reset(tick)
	}
	l.ticking = true
}

// onTick makes due what has waited long enough. Sending starts the next tick if
// one is needed, so an idle link has no timer.
func (l *link) onTick() {
	l.outMu.Lock()
	l.ticking = false
	l.window.acknowledge()
	if l.waited += tick; l.window.settled() {
		l.waited = 0
	} else if l.waited > l.patience {
		l.window.rewind()
		l.waited, l.patience = 0, 2*l.patience
	}
	l.outMu.Unlock()
	l.Flush()
}

func (l *link) settled() bool {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	return l.window.settled()
}

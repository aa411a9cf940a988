package peer

import (
	"errors"
	"fmt"
	"time"

	"github.com/pebbe/zmq4"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// connect opens the link's DEALER.
func (l *link) connect(f *remoteEnd) (err error) {
	if f != nil {
		if err := f.locate(l.mesh.pool.Load()); err != nil {
			return err
		}
	}
	l.sendMu.Lock()
	defer l.sendMu.Unlock()
	l.dealer, err = l.mesh.socket(zmq4.DEALER)
	if err != nil {
		return err
	}
	// The window keeps every message anyway, so a high-water mark would save nothing.
	if err := l.dealer.SetSndhwm(0); err != nil {
		return err
	} else if f == nil {
		return l.dealer.Connect(l.mesh.dir.Endpoint(l.worker))
	}
	pool := l.mesh.pool.Load()
	err = errors.Join(
		l.dealer.ClientAuthCurve(f.member.Curve, pool.CurvePublic, pool.CurveSecret),
		l.dealer.SetIpv6(f.endpoint[0] == '['),
	)
	if err != nil {
		return err
	}
	return l.dealer.Connect("tcp://" + f.endpoint)
}

// disconnect closes it, which keeps its messages from the peer's next life.
func (l *link) disconnect() {
	l.sendMu.Lock()
	defer l.sendMu.Unlock()
	if l.dealer != nil {
		_ = l.dealer.Close()
		l.dealer = nil
	}
}

// Flush sends the messages that are due.
func (l *link) Flush() {
	l.sendMu.Lock()
	defer l.sendMu.Unlock()
	for l.dealer != nil {
		message := l.nextMessage(l.buf)
		if message == nil {
			return
		}
		if cap(message) <= 2*messageSize {
			l.buf = message[:0]
		}
		// Without a high-water mark, a send could wait only if ZeroMQ has
		// given up on the endpoint, and then it would wait for ever.
		if _, err := l.dealer.SendBytes(message, zmq4.DONTWAIT); err != nil {
			go l.fail(fmt.Errorf("ZeroMQ: %w", err)) // the caller may hold inMu
			return
		}
	}
}

func (l *link) nextMessage(buf []byte) []byte {
	l.outMu.Lock()
	message := l.window.next(buf)
	sideFrames := l.sideFrames
	l.sideFrames = false
	if !l.window.settled() {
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
		l.waited, l.stuck = 0, 0
		l.timeouts.Reset()
		l.timeout = l.timeouts.NextBackOff()
	}
	if e.Seq != 0 {
		l.startTicking()
	}
	return fresh
}

func (l *link) startTicking() {
	if !l.ticking {
		l.ticking = true
		l.timer.Reset(tick)
	}
}

// onTick makes due what has waited long enough. Sending starts the next tick if
// one is needed, so an idle link has no timer.
func (l *link) onTick() {
	l.outMu.Lock()
	l.ticking = false
	l.window.acknowledge()
	l.waited += tick
	l.stuck += tick
	if l.window.settled() {
		l.waited, l.stuck = 0, 0
	} else if l.waited > l.timeout {
		l.window.rewind()
		l.waited, l.timeout = 0, l.timeouts.NextBackOff()
	}
	l.outMu.Unlock()
	l.Flush()
}

func (l *link) unsettled() bool {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	return !l.window.settled()
}

func (l *link) unacknowledgedFor() time.Duration {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	return l.stuck
}

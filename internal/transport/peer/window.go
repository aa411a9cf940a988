package peer

import (
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// messageSize is where a message stops taking more frames.
const messageSize = 1 << 20

// window makes an ordered, lossless stream out of ZeroMQ messages, which may be
// dropped or repeated. It does no IO and reads no clock.
//
// Messages are numbered from 1 and kept until acknowledged. The receiver takes
// only the next number, so after a loss the sender repeats all from there.
type window struct {
	link, self, other uint64 // the link's id, and the two generations

	codec   wire.Codec
	kept    [][]byte // bodies that are not acknowledged; kept[0] is number acked+1
	acked   uint64
	sent    int // how many of kept are on their way
	sealed  int // how many of kept have ever been sent, and so may not grow
	arrived uint64
	lastAck uint64 // the last acknowledgement sent
	mustAck bool
}

// add appends a frame to the stream.
func (w *window) add(f wire.Frame) {
	if len(w.kept) == w.sealed || len(w.kept[len(w.kept)-1]) >= messageSize {
		w.kept = append(w.kept, make([]byte, 0, 128))
	}
	last := &w.kept[len(w.kept)-1]
	*last = w.codec.Append(*last, f)
}

// next appends the next message to buf, or returns nil if none is due.
func (w *window) next(buf []byte) []byte {
	envelope := wire.Envelope{Version: wire.Version, Link: w.link, From: w.self, To: w.other, Ack: w.arrived}
	var body []byte
	switch {
	case w.sent < len(w.kept):
		body = w.kept[w.sent]
		w.sent++
		w.sealed = max(w.sealed, w.sent)
		envelope.Seq = w.acked + uint64(w.sent)
	case !w.mustAck:
		return nil
	}
	w.lastAck, w.mustAck = w.arrived, false
	return append(w.codec.Append(buf, &envelope), body...)
}

// receive takes an envelope. It reports whether its frames are the next of the
// stream, and whether it acknowledged anything new.
func (w *window) receive(e *wire.Envelope) (fresh, progress bool) {
	if e.Link != w.link || e.From != w.other || e.To != w.self {
		return false, false
	}
	if e.Ack > w.acked && e.Ack-w.acked <= uint64(w.sealed) {
		n := int(e.Ack - w.acked)
		w.kept = slices.Delete(w.kept, 0, n)
		w.acked, w.sent, w.sealed = e.Ack, max(w.sent-n, 0), w.sealed-n
		progress = true
	}
	fresh = e.Seq == w.arrived+1
	if fresh {
		w.arrived++
	} else if e.Seq != 0 {
		w.mustAck = true // our acknowledgement was lost, or one of its messages
	}
	return fresh, progress
}

// acknowledge makes an acknowledgement due, if one is owed.
func (w *window) acknowledge() {
	w.mustAck = w.mustAck || w.lastAck != w.arrived
}

// rewind makes every unacknowledged message due again.
func (w *window) rewind() { w.sent = 0 }

// settled reports whether the other side has all that was added.
func (w *window) settled() bool { return len(w.kept) == 0 }

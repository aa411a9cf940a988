package wire

// PeerHello opens the Unix connection between two workers, and accepts it. It
// comes with the write end of the sender's pipe.
type PeerHello struct {
	Version    int
	Name       string
	Generation uint64
	Link       uint64 // chosen at random by the worker that dialled
	Key        []byte // in a pool, the sender's public key
	Brief      bool   // as in Hello
	MinVersion int    // the oldest protocol that it accepts
	Software   string // as in Build
}

// Build returns what the peer has said of its build.
func (h *PeerHello) Build() Build { return Build{h.Software, h.Version, h.MinVersion} }

// Envelope starts every ZeroMQ message. The frames that it carries follow it.
type Envelope struct {
	Version int
	Link    uint64
	From    uint64 // the sender's generation
	To      uint64 // the receiver's generation
	Seq     uint64 // from 1; zero if it only acknowledges
	Ack     uint64 // the last message received in order
}

// Ship puts a pass into a peer's channel.
type Ship struct {
	Channel string
	TTL     int64 // microseconds; zero for ever
	Pass    Delivery
	NoWait  bool    // another host must fail it, rather than wait for room
	Job     Attempt // if the pass is the input of one,
	Result  bool    // or its result
	Quiet   bool    // as in Send
}

// Shipped reports that a shipment reached a step, or failed.
type Shipped struct {
	Shipment uint64
	Step     Step
	Error    Error
}

// Revoke cancels a shipment, unless a consumer has it.
type Revoke struct {
	Shipment uint64
}

// Crowded tells a peer that one of this worker's channels is past its limits, so
// that the peer's senders wait, or that it no longer is.
type Crowded struct {
	Channel string
	Crowded bool
}

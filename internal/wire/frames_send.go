package wire

// Step is how far a send has come.
type Step uint8

// The steps of a send, in order.
const (
	Accepted Step = iota + 1 // queued at the destinations
	Done                     // ended by the consumers, or failed
)

// Send offers a batch of passes. The worker answers with Reserved, unless the
// bytes are already in place: in a lease, or in the Reserve of the same ID.
type Send struct {
	ID       uint64
	Passes   []Pass
	NoWait   bool   // fail rather than wait for room
	WantDone bool   // report the step Done too
	Lease    uint64 // if not zero, the bytes were written into this lease,
	Offset   int64  // from this offset in its segment
	End      int64  // to this one, padding included
	Pulled   bool   // every byte comes by Pull, so Reserved is not wanted
	Keep     bool   // of a Reserve: hold its tensors for the client, as Reserved.Delivery
	Quiet    bool   // nobody waits for the step Accepted yet, so the worker may keep it back until Hurry
}

// Pass is one pass of a Send.
type Pass struct {
	To       []string // addresses of channels
	Key      string   // if not empty, publish it under this key too
	TTL      int64    // microseconds; zero for ever
	Table    Table
	Metadata Metadata
	// Enclosed is an encoded Submit, Steer, Complete or Stage, which takes the
	// tensors in place of any address or key.
	Enclosed    []byte
	Traceparent string // empty for none
}

// Reserve asks for space in which to build a pass. A Send or an Abort follows.
type Reserve struct {
	ID    uint64
	Table Table
}

// Reserved gives the places to write to, for all tensors of the batch in order.
type Reserved struct {
	ID       uint64
	Places   Places
	Delivery uint64 // after a Reserve: the id of the hold that Send.Keep asks for
}

// Commit says that the reserved space has been written.
type Commit struct {
	ID uint64
}

// Abort gives up a send before its Commit, and promises that nothing is being
// written, or will be, to the space reserved for it.
type Abort struct {
	ID uint64
}

// Soon says that a send's copy is about to end, so that whoever will handle the pass next can wake meanwhile.
type Soon struct {
	ID      uint64 // from a client: the send
	Channel string // from a peer: where the pass goes
}

// Hurry says that someone now waits for a quiet send, or a quiet shipment, to be accepted.
type Hurry struct {
	ID uint64
}

// Progress reports that a send reached a step, and with it the earlier ones.
type Progress struct {
	ID       uint64
	Step     Step
	Error    Error     // if set, the send failed as a whole
	Failures []Failure // destinations that are not listed are ok
}

// Failure is the outcome at a destination that is not ok.
type Failure struct {
	Route   int  // counts, pass by pass, the addresses and then the key
	Unknown bool // it may yet succeed
	Error   Error
}

// Lend gives a client space ahead of need, to be used from its start upward.
// Using a lease gives back what is left of those lent before it.
type Lend struct {
	ID      uint64
	Segment uint32
	Offset  int64
	Size    int64
}

// Recall asks a client to give back its leases.
type Recall struct{}

// Return gives back what is left of a lease and of those lent before it.
type Return struct {
	Lease uint64
}

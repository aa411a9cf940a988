package wire

// Verdict is how a consumer ends a pass.
type Verdict uint8

// The verdicts.
const (
	Finish  Verdict = iota + 1 // the pass is done
	Fail                       // it failed, and the sender learns why
	Requeue                    // back to the front, as if never delivered
	Abandon                    // back to the front, as if the consumer had died
)

// Recv waits for a pass on a channel of the client's own worker.
type Recv struct {
	ID      uint64
	Channel string
	Max     int // take up to this many, if they are there
}

// Fetch asks for a published pass.
type Fetch struct {
	ID      uint64
	Address string
	Names   []string `limit:"MaxTensors"` // empty for all tensors
	Wait    bool     // wait until the key is published
}

// Deliver answers a Recv, a Fetch or a client's Weights.
type Deliver struct {
	ID     uint64
	Passes []Delivery
	Header string // of the safetensors file, if the pass is weights
}

// Delivery is a pass together with a hold on each of its tensors.
type Delivery struct {
	ID          uint64 // never reused
	Table       Table
	Places      Places
	Metadata    Metadata
	Redelivered bool
	Source      uint64 // whose arena the places are in; zero for the worker's own
	Shipment    uint64 // the source's id for the delivery to this worker

	// Between hosts there are no places. The bytes are pulled, unless they are Inline.
	Key    uint64 // the same for deliveries of the same tensors
	Inline []byte

	Traceparent string // empty for none
}

// End ends a delivered pass.
type End struct {
	Delivery uint64
	Verdict  Verdict
	Release  bool // release all its tensors too
	Reason   string
}

// Release gives up holds. Repeating it is harmless.
type Release struct {
	Delivery  uint64
	Positions []uint32 `limit:"MaxTensors"` // empty for all tensors
}

// Adopt asks a worker to hold for this client what it holds for a peer that
// has died. The connection serves only releases afterwards.
type Adopt struct {
	ID         uint64
	Generation uint64 // of the worker asked
	Source     uint64
	Shipment   uint64
	Delivery   uint64   // the id by which the client will release it
	Released   []uint32 `limit:"MaxTensors"` // positions that it does not need
}

// Purge fails the passes that wait in a channel.
type Purge struct {
	ID      uint64
	Address string
}

// Drop removes a key.
type Drop struct {
	ID      uint64
	Address string
}

// Exists asks whether a key is published. The Reply's count is 1 if it is.
type Exists struct {
	ID      uint64
	Address string
}

// ListKeys asks for the names of a worker's keys. The Reply's body has the first of them, in
// order, each followed by a line feed. Its count is the number that did not fit.
type ListKeys struct {
	ID     uint64
	Prefix string
	After  string // the last name of the previous answer
}

package wire

// PeerHello opens the Unix connection between two workers, and accepts it. It
// comes with the write end of the sender's pipe.
type PeerHello struct {
	Version    int
	Name       string
	Generation uint64
	Link       uint64 // chosen at random by the worker that dialled
	Key        []byte // in a pool, the sender's public key
}

func (*PeerHello) kind() kind { return 29 }

func (f *PeerHello) fields(c *Codec) {
	unsigned(c, &f.Version)
	text(c, &f.Name)
	unsigned(c, &f.Generation)
	unsigned(c, &f.Link)
	blob(c, &f.Key)
}

// Envelope starts every ZeroMQ message. The frames that it carries follow it.
type Envelope struct {
	Version int
	Link    uint64
	From    uint64 // the sender's generation
	To      uint64 // the receiver's generation
	Seq     uint64 // from 1; zero if it only acknowledges
	Ack     uint64 // the last message received in order
}

func (*Envelope) kind() kind { return 30 }

func (f *Envelope) fields(c *Codec) {
	unsigned(c, &f.Version)
	unsigned(c, &f.Link)
	unsigned(c, &f.From)
	unsigned(c, &f.To)
	unsigned(c, &f.Seq)
	unsigned(c, &f.Ack)
}

// Ship puts a pass into a peer's channel.
type Ship struct {
	Channel string
	TTL     int64 // microseconds; zero for ever
	Pass    Delivery
	NoWait  bool    // another host must fail it, rather than wait for room
	Job     Attempt // if the pass is the input of one,
	Result  bool    // or its result
}

func (*Ship) kind() kind { return 31 }

func (f *Ship) fields(c *Codec) {
	text(c, &f.Channel)
	unsigned(c, &f.TTL)
	nested(c, &f.Pass)
	flag(c, &f.NoWait)
	nested(c, &f.Job)
	flag(c, &f.Result)
}

// Shipped reports that a shipment reached a step, or failed.
type Shipped struct {
	Shipment uint64
	Step     Step
	Error    Error
}

func (*Shipped) kind() kind { return 32 }

func (f *Shipped) fields(c *Codec) {
	unsigned(c, &f.Shipment)
	unsigned(c, &f.Step)
	failure(c, &f.Error)
}

// Revoke cancels a shipment, unless a consumer has it.
type Revoke struct {
	Shipment uint64
}

func (*Revoke) kind() kind { return 33 }

func (f *Revoke) fields(c *Codec) {
	unsigned(c, &f.Shipment)
}

package core

import "github.com/tensorferry/tensorferry/internal/wire"

// Feature is something that a worker does beyond passes, channels and keys. The core
// calls it under the lock. A feature embeds [Base], and overrides what it needs.
type Feature interface {
	// Handle is offered every frame of a peer, and a client's frames that the core does not
	// know, its Cancel, and a Drop of no key. An error means that the sender broke the protocol.
	Handle(from *Endpoint, f wire.Frame) (handled bool, err error)
	// Route is offered each pass that encloses a frame or has a key. It returns a Target
	// without a Destination for a pass that is not its own.
	Route(pass Outgoing) (Target, error)
	// Arrived is offered a peer's pass before it enters a channel. The caller keeps the hold.
	Arrived(from *Peer, f *wire.Ship, tensors Hold) (taken bool)
	// Step is the feature's turn in the main loop, and reports whether it did anything.
	// It runs after every change, so it must be cheap when there is nothing to do.
	Step() bool

	// ClientLeft ends what a client has begun. The client may still hold tensors.
	ClientLeft(s *Session)
	PeerUp(p *Peer)
	// PeerDown says that a link has ended, or could not be made.
	PeerDown(p *Peer, why wire.Error)

	// Drain says that the worker takes no new work. Fail follows it if the worker is about to stop.
	Drain()
	Fail(why wire.Error)
	// Unfinished counts the work of other workers that a drain must wait for.
	Unfinished() int
	// Describe fills in the feature's part of a status.
	Describe(status *wire.Status)
}

// Base is a Feature that does nothing.
type Base struct{}

func (Base) Handle(*Endpoint, wire.Frame) (bool, error) { return false, nil }
func (Base) Route(Outgoing) (Target, error)             { return Target{}, nil }
func (Base) Arrived(*Peer, *wire.Ship, Hold) bool       { return false }
func (Base) Step() bool                                 { return false }
func (Base) ClientLeft(*Session)                        {}
func (Base) PeerUp(*Peer)                               {}
func (Base) PeerDown(*Peer, wire.Error)                 {}
func (Base) Drain()                                     {}
func (Base) Fail(wire.Error)                            {}
func (Base) Unfinished() int                            { return 0 }
func (Base) Describe(*wire.Status)                      {}

// Add adds a feature, and returns it. Features are offered frames in this order.
func Add[F Feature](c *Core, feature F) F {
	c.Do(func() { c.features = append(c.features, feature) })
	return feature
}

// Outgoing is a pass that a client wants to send, before it has space.
type Outgoing struct {
	From     *Session
	Frame    *wire.Pass // Route may change its TTL, and give it a Traceparent if it has none
	Enclosed wire.Frame // nil if it encloses none
	Bytes    int64
}

// Destination takes a pass that has been staged, when it is its turn. It must see to it
// that the route is settled, now or later.
type Destination func(r *Route)

// Target says where a pass goes, and what it waits for on the way.
type Target struct {
	Lane        Lane
	Destination Destination
	// Share, if not empty, names a quarter of the arena that the lanes with this name divide evenly.
	Share string
	// Exempt is for the passes of work that has begun, and cannot end without them.
	// They pass no gate, and neither a limit nor a drain refuses them.
	Exempt bool
}

// Lane names an order. A client's passes to one lane are shipped in the order of its calls.
// If the address is on a peer, they wait for the link to it.
type Lane struct {
	wire.Address
	Kind string // empty for a channel
}

// KeyLane is the Kind of a key's lane.
const KeyLane = "key"

// EntryOwner is told what becomes of a pass in a channel.
type EntryOwner interface {
	Delivered(to *Endpoint)
	// Returned says that a consumer gave the pass back, or abandoned it. An error fails the pass.
	Returned(by *Endpoint, abandoned bool) wire.Error
	// Finished says that the pass has left the channel, for good or with a failure.
	Finished(e *Entry, failure wire.Error)
}

// offer gives a frame to the features, until one has handled it.
func (e *Endpoint) offer(f wire.Frame) (bool, error) {
	for _, feature := range e.c.features {
		if handled, err := feature.Handle(e, f); handled || err != nil {
			return true, err
		}
	}
	return false, nil
}

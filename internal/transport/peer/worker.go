package peer

import (
	"os"

	"github.com/tensorferry/tensorferry/internal/transport/bulk"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Worker is what a mesh makes its links for.
type Worker interface {
	// Awaits reports whether a link that was asked for is still wanted.
	Awaits(worker string) bool
	Unreachable(worker string, why error)
	// Up takes a link, and owns the pipe that came with its greeting.
	// One to another host has a puller in place of that.
	Up(hello *wire.PeerHello, out wire.Outbox, pipe *os.File, puller *bulk.Puller) Receiver
}

// Receiver is the worker's end of one link. Down and then Released are its last calls.
type Receiver interface {
	// Handle owns the frames' files. An error ends the link.
	Handle(frames []wire.Received) error
	// OpenShipment returns the bytes of a shipment to another host, which stay until done is called.
	OpenShipment(id uint64) (runs [][]byte, done func(), ok bool)
	Down(cause error)
	// Released says that neither the peer nor any of its consumers reads this worker's arena any more.
	Released()
}
